//! What every job starts from: a [`Source`] of files, and the [`Resources`] that it may use.

mod resources;
mod source;

pub use resources::{Device, Resources};
pub use source::Source;

/// A job cannot start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An option is wrong.
    #[error("{0}")]
    Options(String),
    /// The Hub could not deliver.
    #[error(transparent)]
    Hub(#[from] narrowcast_hub::Error),
    /// The folder cannot be read.
    #[error(transparent)]
    Folder(#[from] narrowcast_checkpoint::Error),
}
