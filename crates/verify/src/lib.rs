//! The `verify`, `logits` and `reference` jobs.
//!
//! Each side of a comparison is a checkpoint, a saved reference or a logits file. `run` takes the
//! checkpoints through their layers side by side, `tensors` compares their weights on the way,
//! `figures` sums up the two distributions, and `gate` decides.

mod error;
mod export;
mod figures;
mod files;
mod gate;
mod options;
mod report;
mod run;
mod session;
mod side;
mod tensors;
mod verify;

pub use error::Error;
pub use export::{logits, reference};
pub use options::{LogitsOptions, ReferenceOptions, Stage, TextOptions, VerifyOptions};
pub use report::{
    Check, ExportReport, Failure, Histogram, LayerReport, Limits, Percentiles, RoundedInputs, TensorReport,
    TensorsReport, TextReport, TokenReport, UnusedTensors, VerifyReport,
};
pub use verify::{check_verifiable, verify, verify_reusing};
