//! The records by which manifests and reports say which files were read.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The files of a model that a job has read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct SourceHashes {
    /// Its own, if they were hashed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileHash>,
    /// Those of each of its adapters, in their order.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub adapter_files: Vec<Vec<FileHash>>,
}

/// A file that was read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct FileHash {
    /// Its path within its folder or repository.
    pub name: String,
    /// Its SHA-256, as `sha256sum` prints it.
    pub sha256: String,
}

impl FileHash {
    #[doc(hidden)]
    pub fn new(name: impl Into<String>, sha256: String) -> Self {
        Self { name: name.into(), sha256 }
    }
}
