//! The ways in which a listing or a download fails.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The Hub could not deliver.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The Hub said no, and would say so again.
    #[error("{what}: {problem}")]
    Refused {
        /// The repository or file.
        what: String,
        /// What the answer means and what to do.
        problem: String,
    },
    /// The transfer failed in a way that may be temporary.
    #[error("{what}: {problem}. Check the network and HF_ENDPOINT, then run the same command to continue")]
    Transfer {
        /// The repository or file.
        what: String,
        /// The last failure.
        problem: String,
    },
    /// The cache cannot be written.
    #[error("cannot write {}: {cause}. Free some space, or point HF_HUB_CACHE elsewhere", path.display())]
    Disk {
        /// The file.
        path: PathBuf,
        /// What the operating system said.
        cause: Arc<io::Error>,
    },
    /// The reader has finished, or the job is to stop.
    #[error("the download was stopped")]
    Stopped,
}

impl Error {
    pub(crate) fn disk(path: &Path) -> impl Fn(io::Error) -> Self + '_ {
        |cause| Self::Disk { path: path.to_owned(), cause: Arc::new(cause) }
    }

    pub(crate) fn transfer(what: &str, problem: impl ToString) -> Self {
        Self::Transfer { what: what.to_owned(), problem: problem.to_string() }
    }

    pub(crate) fn refused(what: &str, problem: impl ToString) -> Self {
        Self::Refused { what: what.to_owned(), problem: problem.to_string() }
    }
}
