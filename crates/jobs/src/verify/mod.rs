//! The `verify`, `compare`, `logits` and `reference` jobs. They open the models and the text, and `narrowcast-fidelity` measures.

mod audit;
mod base;
mod compare;
mod export;
mod input;
mod options;
mod record;
mod rounding;
mod run;
mod server;
mod session;

pub use compare::CompareOptions;
pub(crate) use compare::compare;
pub use export::{ExportReport, logits, reference};
pub(crate) use input::shards_in_order;
pub use options::{LogitsOptions, ReferenceOptions, TextOptions, VerifyOptions};
pub use record::summarize;
pub use run::{Reuse, check_verifiable, verify_reusing};
