//! PEFT's LoRA adapters, merged into a weight as its rows are read.
//!
//! `config` reads `adapter_config.json`, and `entries` tells from each tensor's name what it is. `target` finds the
//! weights that they belong to, and `attach` gives each a [`Merge`]. That computes the merged rows from
//! `view`s of the adapter's tensors.

mod attach;
mod config;
mod entries;
mod merge;
mod target;
mod view;

pub use merge::Merge;
