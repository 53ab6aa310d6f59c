//! How each job fared.

use std::collections::BTreeMap;

use narrowcast_writer::Verification;
use schemars::JsonSchema;
use serde::Serialize;

use crate::ErrorReport;

/// How a batch fared.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct BatchReport {
    /// The version of this report's format: 1.
    pub version: u32,
    /// The folder that holds the checkpoints and the results.
    pub output: String,
    /// Whether every job has passed.
    pub passed: bool,
    /// Every job, source by source.
    pub jobs: Vec<JobReport>,
    /// The first error of a job that waiting would not cure, or else the first of any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<ErrorReport>,
    /// Wall-clock time.
    pub seconds: f64,
}

/// How one job fared.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct JobReport {
    /// The source's name and the recipe's.
    pub name: String,
    /// The folder, or the Hub id with its commit.
    pub source: String,
    /// The recipe's name.
    pub recipe: String,
    /// The checkpoint's folder. If it missed its gate, that is not the job's own, which keeps any earlier release.
    pub output: String,
    /// How it ended.
    pub status: JobStatus,
    /// Whether an earlier run had done all of it.
    pub up_to_date: bool,
    /// Why it failed, or could not be done.
    pub message: Option<String>,
    /// The latter, with its kind.
    pub error: Option<ErrorReport>,
    /// The size of the checkpoint's tensors.
    pub weight_bytes: u64,
    /// Its figures.
    pub verification: Option<Verification>,
    /// Fallbacks, and anything else that the user should know.
    pub warnings: Vec<String>,
    /// The files of the checkpoint that the job's folder held, which were removed or replaced.
    pub removed_files: Vec<String>,
    /// Other files there that could not keep their names, each with its new one.
    pub renamed_files: BTreeMap<String, String>,
    /// Wall-clock time.
    pub seconds: f64,
}

/// How a job ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum JobStatus {
    /// It is valid, and has not run.
    Pending,
    /// It is converted, and met its gate.
    Passed,
    /// It is converted, and missed its gate.
    Failed,
    /// It could not be converted or verified.
    Error,
}

impl JobStatus {
    /// The word for it in a table.
    pub fn label(self) -> &'static str {
        match self {
            Self::Pending => "not run",
            Self::Passed => "passed",
            Self::Failed => "FAILED",
            Self::Error => "ERROR",
        }
    }
}
