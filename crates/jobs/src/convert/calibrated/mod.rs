//! A conversion that runs the model: it calibrates layer by layer, and writes each shard once its layers are done.
//!
//! `prepared` settles all that the headers and the `data` decide. `pass` runs the layers, from a `savepoint` if an
//! earlier run left one, and `outcome` turns what it found into the manifest's record.

mod clock;
mod data;
mod first_tokens;
mod outcome;
mod pass;
mod prepared;
mod savepoint;

pub(crate) use clock::PhaseClock;
pub(super) use outcome::held_out_warning;
pub(super) use pass::{Pass, Resumed};
pub(super) use prepared::Prepared;
