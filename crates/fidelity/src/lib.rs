//! How close a candidate is to its source: KL divergence, tensor errors and the gate. It shares no arithmetic with the
//! encoders that it judges.
//!
//! A [`Session`] holds the tokens and their schedule. Each [`Side`] of a comparison is a checkpoint, or a [`Saved`] file
//! that stands in for one. [`compare`] takes the checkpoints through their layers side by side (`run`), compares their
//! weights on the way (`tensors`), and sums up the two distributions (`figures`). The [`gate`] then decides. [`export`]
//! writes one model's side to a file.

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

pub use compare::{Comparison, compare};
pub use error::Error;
pub use files::Saved;
pub use report::{
    Check, Failure, Histogram, LayerReport, Limits, Percentiles, RoundedInputs, TensorReport, TensorsReport,
    TextReport, TokenReport, UnusedTensors, VerifyReport,
};
pub use session::{Session, SessionInputs, Stage};
pub use side::{Side, choose_tokens};
