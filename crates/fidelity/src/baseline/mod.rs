//! The models that a candidate is held against. Each is made as its weights are read, and none is ever stored.
//!
//! `rounding` gives the baseline: the source, plainly rounded. `simulated` stands in for it where the source is a
//! file. `base` gives the model that a fine-tune started from, and that model's own conversion.

mod base;
mod rounding;
mod simulated;

pub(crate) use base::{BaseWeights, RoundedBase};
pub(crate) use rounding::PlainRounding;
pub(crate) use simulated::SimulatedRounding;
