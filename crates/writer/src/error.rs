//! The ways in which writing fails.

use std::io;
use std::path::{Path, PathBuf};

/// A plan could not be carried out.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The source is at fault.
    #[error(transparent)]
    Source(#[from] narrowcast_weights::Error),
    /// The operating system refused a write.
    #[error("cannot write {}: {cause}. Free some space or fix the permissions, then run the same command to continue", path.display())]
    Write {
        /// The file or folder.
        path: PathBuf,
        /// What the operating system said.
        cause: io::Error,
    },
    /// The output folder is not fit for this conversion.
    #[error("{}: {problem}", path.display())]
    Folder {
        /// The folder, or a file in it.
        path: PathBuf,
        /// What is wrong and what to do.
        problem: String,
    },
    /// Another run has locked the folder.
    #[error("{}: another {job} is writing here. Wait for it, or choose another folder", path.display())]
    Busy {
        /// The folder.
        path: PathBuf,
        /// What that run is.
        job: &'static str,
    },
    /// A file system has too little room.
    #[error("{}: {problem}", path.display())]
    Full {
        /// A folder on it.
        path: PathBuf,
        /// What is missing and what to do.
        problem: String,
    },
    /// The memory limit is too low.
    #[error("--memory {} is too little for this model. Allow at least {}", .allowed.display().iec(), .needed.display().iec())]
    Memory {
        /// The limit.
        allowed: bytesize::ByteSize,
        /// The lowest limit that would do.
        needed: bytesize::ByteSize,
    },
}

impl Error {
    /// A write to `path` that the operating system refused.
    pub fn writing(path: &Path) -> impl Fn(io::Error) -> Self + '_ {
        |cause| Self::Write { path: path.to_owned(), cause }
    }

    pub(crate) fn folder(path: &Path, problem: impl Into<String>) -> Self {
        Self::Folder { path: path.to_owned(), problem: problem.into() }
    }

    pub(crate) fn busy(folder: &Path) -> Self {
        Self::Busy { path: folder.to_owned(), job: "conversion" }
    }
}

impl From<narrowcast_checkpoint::Error> for Error {
    fn from(error: narrowcast_checkpoint::Error) -> Self {
        Self::Source(error.into())
    }
}
