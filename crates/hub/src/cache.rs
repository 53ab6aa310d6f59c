//! The layout of the standard cache: `blobs/<hash>`, `snapshots/<commit>/<file>` and `refs/<revision>`.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::id::is_hex;
use crate::{Error, RepoId};

/// One repository's part of the cache.
#[derive(Debug)]
pub(crate) struct Cache {
    root: PathBuf,
    folder: String,
}

impl Cache {
    pub fn new(root: &Path, id: &RepoId) -> Self {
        Self { root: root.to_owned(), folder: format!("models--{}", id.name.replace('/', "--")) }
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.root.join(&self.folder).join("blobs").join(hash)
    }

    /// The lock that `huggingface_hub` takes for the same blob.
    pub fn lock(&self, hash: &str) -> PathBuf {
        self.root.join(".locks").join(&self.folder).join(format!("{hash}.lock"))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join(&self.folder).join("snapshots").join(commit)
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.root.join(&self.folder).join("refs").join(revision)
    }

    /// Shows a blob in a snapshot, and records that the revision is at that commit.
    pub fn publish(&self, revision: &str, commit: &str, file: &str, hash: &str) -> Result<(), Error> {
        let link = self.snapshot(commit).join(file);
        let target = format!("{}blobs/{hash}", "../".repeat(2 + file.matches('/').count()));
        create_parent(&link)?;
        match std::os::unix::fs::symlink(target, &link) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(Error::disk(&link)(error)),
            _ => {}
        }
        let reference = self.reference(revision);
        if revision != commit && fs::read_to_string(&reference).ok().as_deref() != Some(commit) {
            create_parent(&reference)?;
            fs::write(&reference, commit).map_err(Error::disk(&reference))?;
        }
        Ok(())
    }
}

pub(crate) fn create_parent(path: &Path) -> Result<(), Error> {
    fs::create_dir_all(path.parent().expect("cache paths have parents")).map_err(Error::disk(path))
}

/// The cached folder of a revision, for use without a network.
pub fn cached_snapshot(root: &Path, id: &RepoId) -> Result<PathBuf, Error> {
    let cache = Cache::new(root, id);
    let commit = fs::read_to_string(cache.reference(&id.revision)).unwrap_or_else(|_| id.revision.clone());
    let snapshot = cache.snapshot(commit.trim());
    if is_hex(commit.trim(), 40) && snapshot.is_dir() {
        return Ok(snapshot);
    }
    let problem = format!(
        "is no folder here, and is not in the cache at {}. Unset HF_HUB_OFFLINE to download it",
        root.display()
    );
    Err(Error::refused(&id.to_string(), problem))
}
