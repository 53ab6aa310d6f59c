//! The error of reading a checkpoint.

use std::io;
use std::path::Path;

/// A file of the checkpoint cannot be used. Each message names the file and the next step.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The operating system refused.
    #[error("cannot read {file}: {cause}. Check the path, its permissions and any links")]
    Read {
        /// The file or folder.
        file: String,
        /// What the operating system said.
        cause: io::Error,
    },
    /// The file is absent, or its content is not what it should be.
    #[error("{file}: {problem}")]
    Invalid {
        /// The file or folder.
        file: String,
        /// What is wrong and what to do.
        problem: String,
    },
    /// The file is no longer the one that the job began with.
    #[error("{file}: changed while it was being read. Wait until the model is saved, then run the command again")]
    Changed {
        /// The file.
        file: String,
    },
    /// The caller has asked the job to stop.
    #[error("stopped on request. Run the same job again to continue")]
    Stopped,
    /// A remote store could not deliver the file.
    #[error(transparent)]
    Fetch(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    /// A fault in a file's content.
    pub fn invalid(file: impl Into<String>, problem: impl Into<String>) -> Self {
        Self::Invalid { file: file.into(), problem: problem.into() }
    }

    /// Wraps an I/O error on `path`.
    pub fn reading(path: &Path) -> impl Fn(io::Error) -> Self + '_ {
        |cause| Self::Read { file: path.display().to_string(), cause }
    }
}
