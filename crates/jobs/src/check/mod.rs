//! The `check` job. `integrity` checks a folder against its manifest, and `run` any checkpoint against an engine.

mod integrity;
mod report;
mod run;

pub use report::{CheckReport, Problem, ProblemKind};
pub use run::CheckOptions;
pub(crate) use run::{check, check_opened, engine_problems};
