//! The `batch` job: sources times recipes, each converted, verified and reported.
//!
//! `job_file` lists the jobs, `run` validates them all and then takes them in turn, `steps` does one, and `results`
//! writes down how each fared.

mod fingerprints;
mod job_file;
mod keys;
mod options;
mod references;
mod report;
mod results;
mod run;
mod steps;

pub use options::{BatchOptions, BatchStage};
pub use report::{BatchReport, JobReport, JobStatus};
pub(crate) use run::batch;
