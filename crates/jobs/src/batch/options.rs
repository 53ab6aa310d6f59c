//! What a batch is asked to do, and how it reports its progress.

use std::path::PathBuf;

use super::BatchReport;
use crate::Resources;

/// Which jobs to run, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchOptions {
    /// The TOML job file.
    pub jobs: PathBuf,
    /// Validate every job, but write nothing and download no weights.
    pub dry_run: bool,
    /// Also replace folders that no batch made, or that have changed since.
    pub overwrite: bool,
    /// Makes `results.html` of the results so far. The command line and the Python package have such a function.
    pub page: Option<fn(&BatchReport) -> String>,
    /// Limits on what each job uses.
    pub resources: Resources,
}

impl BatchOptions {
    /// Options with every other field at its default.
    pub fn new(jobs: impl Into<PathBuf>) -> Self {
        Self { jobs: jobs.into(), dry_run: false, overwrite: false, page: None, resources: Resources::default() }
    }
}

/// How far a batch has come.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchStage {
    /// The job's name.
    pub job: String,
    /// What it is doing, such as `converting`.
    pub step: &'static str,
    /// The work of that step that is done.
    pub done: u64,
    /// All of it, in the same unit.
    pub total: u64,
}
