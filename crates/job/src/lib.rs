//! What every job starts from: a [`Source`] of files, the [`Resources`] that it may use, and its [`Compute`].

mod device;
mod resources;
mod source;
mod url;

pub use device::{Chosen, Compute, DeviceReport};
pub use resources::{Device, Resources};
pub use source::Source;
pub use url::{is_url, refuse_url};

/// A job cannot start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An option is wrong.
    #[error("{0}")]
    Options(String),
    /// The GPU that was asked for cannot be used.
    #[error("--device cuda: {0}")]
    Device(String),
    /// The Hub could not deliver.
    #[error(transparent)]
    Hub(#[from] narrowcast_hub::Error),
    /// The folder cannot be read.
    #[error(transparent)]
    Folder(#[from] narrowcast_checkpoint::Error),
}
