//! One decoder for every family, made of shared parts on a [`Backend`](narrowcast_compute::Backend).
//!
//! A [`Decoder`] takes a batch of sequences through one layer at a time, reading each weight in bands
//! as it is needed and keeping none. A [`Schedule`] cuts the tokens into batches that fit a memory
//! bound, and [`Streams`] holds their activations between layers, in memory or in a scratch file.

mod activations;
mod decoder;
mod error;
mod parts;
mod schedule;
mod streams;
mod tensors;

pub use activations::Activations;
pub use decoder::{Decoder, Description};
pub use error::Error;
pub use schedule::{Batch, Demand, HEAD_TILE, Schedule};
pub use streams::Streams;
