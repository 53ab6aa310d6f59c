//! Chooses codes and scales by what they do to a model's activations, a layer at a time.
//!
//! A [`Calibration`] carries the same tokens through the source and through the model as quantized so far. In each
//! `layer`, a norm feeds one or more sublayers: attention, a feed-forward, each expert. The statistics of what a matrix
//! reads give `folds` their factors and `gptq` its Hessian. The results go to a [`Stash`](narrowcast_weights::Stash).
//! `proof` takes other tokens through the result and through plain rounding. `docs/calibrating.md` gives the method.

mod calibration;
mod findings;
mod gptq;
mod held_out;
mod layer;
mod memory;
mod rounded;
mod setup;
mod smoothing;
mod survey;

pub use calibration::Calibration;
pub use findings::{Findings, HeldOutResult};
pub use memory::MemoryPlan;
pub use narrowcast_decoder::Error;
pub use setup::{CalibrationSetup, Treatment};
