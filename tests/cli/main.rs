//! End-to-end tests of the binary. They need no network, GPU or Python.

mod bad_input;
mod batch;
mod calibrate;
mod capacity;
mod card;
mod check;
mod engines;
mod examples;
mod families;
mod folds;
mod formats;
#[cfg(target_os = "linux")]
mod gpu;
mod hub;
mod logits;
mod messy_input;
mod output;
mod parts;
mod properties;
mod quantized_sources;
mod recipes;
mod repack;
mod support;
mod text;
mod verify;
