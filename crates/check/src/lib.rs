//! The `check` job. `integrity` holds a folder against its manifest, and `check` any checkpoint against an engine.

mod check;
mod integrity;
mod report;

pub use check::{CheckOptions, check};
pub use report::{CheckReport, Problem, ProblemKind};

/// Why a checkpoint could not be judged.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The job could not start.
    #[error(transparent)]
    Job(#[from] narrowcast_job::Error),
    /// It cannot be read, or is in a format that has no rules here.
    #[error(transparent)]
    Source(#[from] narrowcast_weights::Error),
    /// The parallel sizes are wrong.
    #[error(transparent)]
    Plan(#[from] narrowcast_plan::Error),
}

impl From<narrowcast_checkpoint::Error> for Error {
    fn from(error: narrowcast_checkpoint::Error) -> Self {
        Self::Source(error.into())
    }
}
