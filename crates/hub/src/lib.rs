//! Models on the Hugging Face Hub: listings pinned to one commit, and checked downloads.
//!
//! [`Repo::open`] resolves a [`RepoId`] under the [`Settings`] of the `HF_*` variables. Files land in
//! the cache that `huggingface_hub` uses, and only after their size and hash have matched the listing.
//! A file that is already there is hashed before it is used.
//! A [`Prefetcher`] downloads ahead of a reader.

mod cache;
mod client;
mod download;
mod error;
mod hash;
mod id;
mod prefetch;
mod repo;
mod settings;

pub use cache::{Blob, cached_snapshot};
pub use error::Error;
pub use hash::{SHA256_DIGITS, Verified};
pub use id::RepoId;
pub use prefetch::{LOOKAHEAD, Prefetcher};
pub use repo::{RemoteFile, Repo};
pub use settings::HubSettings;

const UNPOISONED: &str = "nothing panics under this lock";
