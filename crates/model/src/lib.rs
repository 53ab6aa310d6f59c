//! One decoder for every family, made of shared parts on a [`Backend`](narrowcast_compute::Backend).
//!
//! A [`Decoder`] takes a batch of sequences through one layer at a time, reading each weight in bands
//! as it is needed and keeping none. A [`Schedule`] cuts the tokens into batches that fit a memory
//! bound, and [`Streams`] holds their activations between layers, in memory or in a scratch file. A
//! [`Layer`] runs the stages of one layer apart, and a [`Spool`] holds activations between those.

mod activations;
mod decoder;
mod error;
mod parts;
mod schedule;
mod spool;
mod staging;
mod streams;
mod tensors;

pub use activations::Activations;
pub use decoder::{Decoder, Description};
pub use error::Error;
pub use parts::{CachePeaks, DENSE, Layer, ROUTED, SHARED};
pub use schedule::{Batch, Demand, HEAD_TILE, Pieces, Schedule, Widths, pack};
pub use spool::Spool;
pub use staging::STAGED_BYTES;
pub use streams::Streams;
