//! Models on the Hugging Face Hub: listings pinned to one commit, and checked downloads.
//!
//! [`Repo::open`] resolves a [`RepoId`] under the [`Settings`] of the `HF_*` variables. Files land in
//! the cache that `huggingface_hub` uses, and only after their size and hash have matched the listing.
//! A [`Prefetcher`] downloads ahead of a reader.

mod cache;
mod client;
mod download;
mod error;
mod id;
mod prefetch;
mod repo;
mod settings;

pub use cache::cached_snapshot;
pub use error::Error;
pub use id::RepoId;
pub use prefetch::{LOOKAHEAD, Prefetcher};
pub use repo::{RemoteFile, Repo};
pub use settings::Settings;
