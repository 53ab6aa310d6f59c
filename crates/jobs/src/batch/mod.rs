//! The `batch` job: sources times recipes, each converted, verified and reported.
//!
//! `job_file` lists the jobs, `batch` validates them all and then takes them in turn, `steps` does one, and `results`
//! writes down how each fared.

mod job_file;
mod references;
mod report;
mod results;
mod run;
mod steps;

pub use report::{BatchReport, JobReport, JobStatus};
pub use run::{BatchOptions, BatchStage, batch};
