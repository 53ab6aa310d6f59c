use std::io;
use std::path::{Path, PathBuf};

/// The model cannot be run.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Its files cannot be used.
    #[error(transparent)]
    Weights(#[from] narrowcast_weights::Error),
    /// The device failed.
    #[error(transparent)]
    Device(#[from] narrowcast_compute::Error),
    /// The memory bound is too low.
    #[error(
        "--memory is {} MiB, and sequences of {longest} tokens need {} MiB. Raise it, or lower --length or --threads",
        given >> 20,
        needed.div_ceil(1 << 20)
    )]
    Memory {
        /// The bound, in bytes.
        given: usize,
        /// The least that works.
        needed: usize,
        /// The longest sequence.
        longest: usize,
    },
    /// Activations cannot be kept on disk.
    #[error("cannot keep activations in {}: {cause}. Name another folder with --scratch, or raise --memory", folder.display())]
    Scratch {
        /// The scratch folder.
        folder: PathBuf,
        /// What the operating system said.
        cause: io::Error,
    },
}

impl Error {
    pub(crate) fn scratch(folder: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Scratch { folder: folder.to_owned(), cause }
    }
}
