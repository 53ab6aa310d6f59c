//! Models and datasets on the Hugging Face Hub: listings pinned to one commit, and checked downloads.
//!
//! [`Repo::open`] resolves a [`RepoId`] to a commit, under the [`HubSettings`] of the `HF_*` variables, and lists each
//! file as a [`RemoteFile`]. A [`Prefetcher`] downloads the files ahead of a reader, and hands each over as
//! [`Verified`]. Files land in the cache that `huggingface_hub` uses, and only after their size and hash have matched
//! the listing. A file that is already there is hashed before it is used.
//!
//! ```no_run
//! use narrowcast_hub::{HubSettings, Prefetcher, Repo, RepoId};
//!
//! let id = RepoId::parse("org/name@main").expect("this is a well-formed id");
//! let repo = Repo::open(&HubSettings::from_env(), id)?;
//! let config = Prefetcher::new(repo).get("config.json")?;
//! println!("{}", config.path.display());
//! # Ok::<(), narrowcast_hub::Error>(())
//! ```

mod cache;
mod client;
mod download;
mod error;
mod hash;
mod id;
mod listing;
mod lock;
mod prefetch;
mod proxy;
mod remote_file;
mod repo;
mod response;
mod settings;
mod token;
mod tree;

pub use cache::{Blob, cached_snapshot};
pub use client::http_agent;
pub use error::Error;
pub use hash::SHA256_DIGITS;
pub use id::{RepoId, RepoKind};
pub use prefetch::{LOOKAHEAD, Prefetcher};
pub use remote_file::{RemoteFile, Verified};
pub use repo::Repo;
pub use settings::HubSettings;

const UNPOISONED: &str = "nothing panics under this lock";
