//! How close a candidate is to its source: KL divergence, tensor errors and the gate.
//!
//! [`choose_tokens`] picks the texts, and a [`Session`] holds those tokens and their schedule. Each side of a
//! [`Comparison`] is a checkpoint, or a [`Saved`] file or a server's [`TopLogprobs`] that stand in for one.
//! [`compare`] takes the checkpoints
//! through their layers side by side, and compares their `tensors` on the way. Beside them runs a `baseline`: the
//! source, plainly rounded. The [`gate`] holds the `figures` against the baseline's, adds what differs in the files that
//! are `served`, and says in a [`VerifyReport`] whether the candidate is sound and what it has lost. [`export`] writes
//! one model's side to a file, and [`compare_candidates`] scores several candidates without a gate.
//!
//! ```no_run
//! use narrowcast_compute::Backend;
//! use narrowcast_fidelity::{Comparison, Error, Session, compare, gate};
//!
//! fn passes(backend: &impl Backend, session: &Session, comparison: &Comparison) -> Result<bool, Error> {
//!     let mut report = compare(comparison, backend, session)?;
//!     gate::decide(&mut report);
//!     Ok(report.passed)
//! }
//! ```

mod baseline;
mod candidates;
mod compare;
mod error;
pub mod export;
mod figures;
mod files;
pub mod gate;
mod measure;
mod measurement_cache;
mod report;
mod run;
mod served;
mod session;
mod side;
mod tensors;
mod tokens;
mod top_logprobs;

pub use candidates::compare_candidates;
pub use compare::{Comparison, compare};
pub use error::Error;
pub use files::Saved;
pub use measurement_cache::MeasurementCache;
pub use report::{
    AssistantReport, AssistantScore, BaseReport, BaselineKind, BaselineReport, CandidateReport, Check, CompareReport,
    Difference, Failure, Histogram, JudgedModel, LayerReport, Limits, LossLevel, LossReport, Percentiles,
    RoundedInputs, ServerReport, TensorReport, TensorsReport, TextFigures, TextReport, TokenReport, UnusedTensors,
    VerifyReport,
};
pub use session::{Session, SessionInputs, Stage};
pub use tokens::choose_tokens;
pub use top_logprobs::TopLogprobs;
