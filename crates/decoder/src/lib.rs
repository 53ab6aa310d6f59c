//! One decoder for every family, made of shared parts on a [`Backend`](narrowcast_compute::Backend).
//!
//! A [`RunnableModel`] is a checkpoint whose every setting can be honoured. A [`Decoder`] takes a batch of sequences
//! through it one layer at a time, reading each weight in bands as it is needed and keeping none. A [`LayerRunner`] walks
//! the branches of one layer, and can also run their steps apart, as calibration needs. A [`Schedule`] cuts the tokens
//! into batches that fit a memory budget, and an [`ActivationStore`] holds them between layers, on the device,
//! on the host or in a file.
//!
//! ```no_run
//! # use narrowcast_compute::{Cpu, Matrix};
//! # fn logits(decoder: &narrowcast_decoder::Decoder<Cpu>, ids: &[u32]) -> Result<Matrix<Cpu>, narrowcast_decoder::Error> {
//! let architecture = decoder.runnable.architecture;
//! let mut state = decoder.start(ids, &decoder.runnable.state_widths(ids.len()))?;
//! for layer in 0..architecture.layers.len() {
//!     decoder.layer(layer).advance(&mut state, ids, &[ids.len()])?;
//! }
//! decoder.head_tile(0..architecture.vocab)?.logits(decoder.finish(state[0].view())?.view())
//! # }
//! ```

mod activations;
mod costs;
mod decoder;
mod error;
mod head;
mod layer;
mod readout;
mod runnable;
mod schedule;
mod staging;
mod tensors;

pub use activations::{ActivationPool, ActivationStore, BlockSize, Tiers};
pub use costs::{HEAD_TILE, LayerCosts};
pub use decoder::Decoder;
pub use error::Error;
pub use head::HeadTile;
pub use layer::peaks::{CachePeaks, InputPeaks};
pub use layer::project::TokenGroup;
pub use layer::runner::LayerRunner;
pub use layer::walk::Mixed;
pub use readout::Readout;
pub use runnable::{InputRounding, RunnableModel};
pub use schedule::{Batch, DEVICE_MAPPED_BYTES, Schedule, StageLimits, Workload, pack};
