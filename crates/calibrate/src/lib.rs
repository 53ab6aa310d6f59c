//! Chooses codes and scales by what they do to a model's activations, a layer at a time.
//!
//! A [`CalibrationSetup`] holds the source model, the tokens, a [`Treatment`] for each weight and a [`MemoryPlan`]. A
//! [`Calibration`] carries those tokens through the source and through the model as quantized so far. Each step does
//! one layer: it gathers the Hessian of each matrix's input, merges per-channel smoothing scales into whatever produces
//! that input, and rounds the matrix with GPTQ. The new weights go to a [`Stash`](narrowcast_weights::Stash), and
//! everything else that was learned goes to the [`Findings`]. After the last layer, those have a [`HeldOutResult`],
//! which compares the result with plain rounding on other tokens. `docs/calibrating.md` gives the method.
//!
//! ```no_run
//! use narrowcast_calibrate::{Calibration, CalibrationSetup, Error, Findings};
//! use narrowcast_compute::Backend;
//!
//! fn calibrate<'a>(backend: &impl Backend, setup: &'a CalibrationSetup<'a>) -> Result<Findings, Error> {
//!     let mut calibration = Calibration::new(backend, setup, Findings::default())?;
//!     while !calibration.is_finished() {
//!         calibration.step()?;
//!     }
//!     Ok(calibration.findings)
//! }
//! ```

mod calibration;
mod findings;
mod gptq;
mod held_out;
mod input_scales;
mod layer;
mod memory;
mod phase;
mod setup;
mod sizes;
mod smoothing;
mod states;
mod survey;

pub use narrowcast_decoder::Error;

pub use calibration::Calibration;
pub use findings::{Findings, HeldOutResult};
pub use memory::{CalibrationSize, MemoryPlan};
pub use phase::Phase;
pub use setup::{CalibrationSetup, Treatment};
pub use survey::near_grid_error;
