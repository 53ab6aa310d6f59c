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
    /// A memory bound is too low.
    #[error(transparent)]
    Memory(#[from] narrowcast_compute::MemoryShortage),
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
