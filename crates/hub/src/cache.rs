//! The layout of the standard cache: `blobs/<hash>`, `snapshots/<commit>/<file>` and `refs/<revision>`.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::hash::{is_commit_hash, is_file_hash};
use narrowcast_checkpoint::AtomicFile;

use crate::{Error, RepoId};

/// As many links in a row as Linux follows.
const MAX_LINKS: usize = 40;
/// How far `snapshots/<commit>` lies below a repository's folder.
const SNAPSHOT_DEPTH: usize = 2;

/// One repository's part of the cache.
#[derive(Debug)]
pub(crate) struct HubCache {
    root: PathBuf,
    folder: String,
}

impl HubCache {
    pub fn new(root: &Path, id: &RepoId) -> Self {
        Self { root: root.to_owned(), folder: format!("{}--{}", id.kind.plural(), id.name.replace('/', "--")) }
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

    pub fn tree(&self, commit: &str) -> PathBuf {
        self.root.join(&self.folder).join("trees").join(format!("{commit}.json"))
    }

    /// The commit that a revision named when it was last downloaded.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let commit = fs::read_to_string(self.reference(revision)).unwrap_or_else(|_| revision.to_owned());
        Some(commit.trim().to_owned()).filter(|commit| is_commit_hash(commit))
    }

    fn reference(&self, revision: &str) -> PathBuf {
        self.root.join(&self.folder).join("refs").join(revision)
    }

    /// Shows a blob in a snapshot, and records that the revision is at that commit.
    pub fn publish(&self, revision: &str, commit: &str, file: &str, hash: &str) -> Result<(), Error> {
        self.link_blob(commit, file, hash)?;
        self.record_revision(revision, commit)
    }

    fn link_blob(&self, commit: &str, file: &str, hash: &str) -> Result<(), Error> {
        let link = self.snapshot(commit).join(file);
        let depth = SNAPSHOT_DEPTH + file.matches('/').count();
        let target = format!("{}blobs/{hash}", "../".repeat(depth));
        create_parent(&link)?;
        if link.symlink_metadata().is_ok() && link.read_link().ok().as_deref() != Some(Path::new(&target)) {
            // What is here is not the blob, and was found to be damaged.
            fs::remove_file(&link).map_err(Error::disk(&link))?;
        }
        match std::os::unix::fs::symlink(target, &link) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(Error::disk(&link)(error)),
            _ => Ok(()),
        }
    }

    fn record_revision(&self, revision: &str, commit: &str) -> Result<(), Error> {
        let reference = self.reference(revision);
        if revision != commit && fs::read_to_string(&reference).ok().as_deref() != Some(commit) {
            AtomicFile::write(&reference, commit.as_bytes()).map_err(Error::disk(&reference))?;
        }
        Ok(())
    }
}

pub(crate) fn create_parent(path: &Path) -> Result<(), Error> {
    fs::create_dir_all(path.parent().expect("cache paths have parents")).map_err(Error::disk(path))
}

/// The cached folder of a revision, for use without a network.
pub fn cached_snapshot(root: &Path, id: &RepoId) -> Result<PathBuf, Error> {
    let cache = HubCache::new(root, id);
    let snapshot = cache.commit_of(&id.revision).map(|commit| cache.snapshot(&commit));
    if let Some(snapshot) = snapshot.filter(|snapshot| snapshot.is_dir()) {
        return Ok(snapshot);
    }
    let problem = format!(
        "is no folder here, and is not in the cache at {}. Unset HF_HUB_OFFLINE to download it",
        root.display()
    );
    Err(Error::refused(&id.to_string(), problem))
}

/// A file in the `blobs` folder of any Hub cache.
pub struct Blob {
    /// The hash that it is named by, unless a mirror gave it another kind of name.
    pub hash: Option<String>,
}

impl Blob {
    /// The blob that a path leads to, through any number of links.
    pub fn behind(path: &Path) -> Option<Self> {
        let mut path = path.to_owned();
        for _ in 0..MAX_LINKS {
            let folder = path.parent()?.canonicalize().ok()?;
            let repository = folder.parent().and_then(Path::file_name).unwrap_or_default();
            let is_repository = |prefix: &str| repository.as_encoded_bytes().starts_with(prefix.as_bytes());
            if folder.ends_with("blobs") && ["models--", "datasets--"].into_iter().any(is_repository) {
                let name = path.file_name()?.to_str();
                return Some(Self { hash: name.filter(|name| is_file_hash(name)).map(str::to_owned) });
            }
            path = folder.join(path.read_link().ok()?);
        }
        None
    }
}
