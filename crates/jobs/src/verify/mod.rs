//! The `verify`, `logits` and `reference` jobs. They open the models and the text, and `narrowcast-fidelity` measures.

mod audit;
mod base;
mod export;
mod input;
mod options;
mod rounding;
mod run;
mod session;

pub use export::{ExportReport, logits, reference};
pub use options::{LogitsOptions, ReferenceOptions, TextOptions, VerifyOptions};
pub use run::{check_verifiable, verify_reusing};
