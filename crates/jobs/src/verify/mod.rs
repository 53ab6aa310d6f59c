//! The `verify`, `logits` and `reference` jobs. They open the models and the text, and `narrowcast-fidelity` measures.

mod audit;
mod base;
mod export;
mod input;
mod options;
mod record;
mod rounding;
mod run;
mod server;
mod session;

pub use export::{ExportReport, logits, reference};
pub use options::{LogitsOptions, ReferenceOptions, TextOptions, VerifyOptions};
pub use record::summarize;
pub use run::{Reuse, check_verifiable, verify_reusing};
