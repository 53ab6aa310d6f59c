//! How close a candidate is to its source: KL divergence, tensor errors and the gate. It shares no arithmetic with the
//! encoders that it judges.
//!
//! [`choose_tokens`] picks the text, and a [`Session`] holds those tokens and their schedule. Each [`Side`] of a
//! [`Comparison`] is a checkpoint, or a [`Saved`] file that stands in for one. [`compare`] takes the checkpoints
//! through their layers side by side, compares their weights on the way, and sums up the two distributions in a
//! [`VerifyReport`]. The [`gate`] then decides whether that passes. [`export`] writes one model's side to a file.
//!
//! ```no_run
//! use narrowcast_compute::Backend;
//! use narrowcast_fidelity::{Comparison, Error, Session, Side, compare, gate};
//!
//! fn passes(backend: &impl Backend, session: &Session, comparison: &Comparison) -> Result<bool, Error> {
//!     let [Some(source), Some(candidate)] = comparison.models else { panic!("both sides are checkpoints here") };
//!     let sides = [
//!         Side::of_model(backend, session, source, false),
//!         Side::of_model(backend, session, candidate, comparison.rounds_inputs),
//!     ];
//!     let mut report = compare(comparison, backend, session, &sides)?;
//!     gate::compare_configs([source, candidate], &mut report);
//!     gate::decide(Some(candidate), &mut report);
//!     Ok(report.passed)
//! }
//! ```

mod compare;
mod error;
pub mod export;
mod figures;
mod files;
pub mod gate;
mod report;
mod run;
mod session;
mod side;
mod tensors;
mod tokens;

pub use compare::{Comparison, compare};
pub use error::Error;
pub use files::Saved;
pub use report::{
    Check, Failure, Histogram, LayerReport, Limits, Percentiles, RoundedInputs, TensorReport, TensorsReport,
    TextReport, TokenReport, UnusedTensors, VerifyReport,
};
pub use session::{Session, SessionInputs, Stage};
pub use side::Side;
pub use tokens::choose_tokens;
