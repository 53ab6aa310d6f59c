//! End-to-end tests of the binary. They need no network, GPU or Python.

mod adapters;
mod bad_input;
mod batch;
mod calibrate;
mod capacity;
mod card;
mod check;
mod clusters;
mod companions;
mod contradictions;
mod data;
mod engines;
mod examples;
mod families;
mod formats;
#[cfg(target_os = "linux")]
mod gate;
mod gpu;
mod hub;
#[cfg(target_os = "linux")]
mod hub_protocol;
mod interruptions;
mod kernels;
mod kv_scales;
mod limits;
mod logits;
mod messy_input;
mod output;
mod parts;
mod properties;
mod quantized_sources;
mod rank_files;
mod recipes;
mod repack;
mod replacing;
mod served;
mod settings;
mod smoothing;
mod stops;
mod support;
mod text;
mod tied_heads;
mod trainers;
mod verify;
