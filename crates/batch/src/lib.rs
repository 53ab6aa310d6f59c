//! The `batch` job: sources times recipes, each converted, verified and reported.
//!
//! `job_file` lists the jobs, `batch` validates them all and then takes them in turn, `steps` does one, and `results`
//! writes down how each fared.

mod batch;
mod job_file;
mod references;
mod report;
mod results;
mod steps;

pub use batch::{BatchOptions, BatchStage, batch};
pub use report::{BatchReport, JobReport, JobStatus};

/// A job's error ends up as its message.
type Failure = Box<dyn std::error::Error + Send + Sync>;

/// Why a batch did not start, or could not record its results. A job's own failure is in the report.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The job file, an option or some jobs are wrong.
    #[error("{0}")]
    Invalid(String),
    /// The operating system refused a write.
    #[error(transparent)]
    Write(#[from] narrowcast_execute::Error),
}
