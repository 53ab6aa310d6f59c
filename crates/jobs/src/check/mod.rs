//! The `check` job. `integrity` holds a folder against its manifest, and `check` any checkpoint against an engine.

mod integrity;
mod report;
mod run;

pub use report::{CheckReport, Problem, ProblemKind};
pub use run::{CheckOptions, check};
