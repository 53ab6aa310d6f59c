//! The `check` job. `integrity` checks a folder against its manifest, and `run` any checkpoint against an engine.

pub(crate) mod integrity;
mod report;
mod run;

pub use report::{CheckReport, Problem, ProblemKind};
pub use run::CheckOptions;
pub(crate) use run::{FALSELY_TIED, check, check_opened, engine_problems};
