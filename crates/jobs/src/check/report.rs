//! What a check found.

use narrowcast_engines::{Engine, Verdict};
use schemars::JsonSchema;
use serde::Serialize;

/// What a check found.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct CheckReport {
    /// The version of this report's format: 1.
    pub version: u32,
    /// The folder or Hub id.
    pub checkpoint: String,
    /// Whether there is no problem.
    pub passed: bool,
    /// Each thing that is wrong.
    pub problems: Vec<Problem>,
    /// How many files were held against the manifest. Null if there is none, or only the headers were read.
    pub hashed_files: Option<u64>,
    /// The engine that must load it. Null for a grouped layout, unless one was named.
    pub engine: Option<Engine>,
    /// What each engine makes of it. Empty if its tensors cannot be read.
    pub engines: Vec<Verdict>,
    /// Anything else that the user should know.
    pub warnings: Vec<String>,
}

impl CheckReport {
    /// One that has found nothing yet.
    pub(super) fn new(checkpoint: &str, engine: Option<Engine>) -> Self {
        Self {
            version: 1,
            checkpoint: checkpoint.to_owned(),
            passed: false,
            problems: Vec::new(),
            hashed_files: None,
            engine,
            engines: Vec::new(),
            warnings: Vec::new(),
        }
    }
}

/// One thing that is wrong.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct Problem {
    /// What was checked.
    pub kind: ProblemKind,
    /// The file at fault, if it is one that the manifest settles.
    pub file: Option<String>,
    /// What is wrong and what to do.
    pub message: String,
}

/// What a checkpoint was held against.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ProblemKind {
    /// The manifest: a file is missing, changed or stray.
    File,
    /// The gate of the batch that made it.
    Gate,
    /// Its own config: a tensor or a scale is missing, stray, or of a wrong shape or type.
    Tensor,
    /// The engine's rules.
    Engine,
}

impl Problem {
    pub(super) fn new(kind: ProblemKind, message: impl ToString) -> Self {
        Self { kind, file: None, message: message.to_string() }
    }
}
