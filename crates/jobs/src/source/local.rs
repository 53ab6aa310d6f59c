//! A folder on this machine, held to the version that it had when it was listed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use narrowcast_checkpoint::{CONFIG, Error, Listing, Skipped, Stamp};
use narrowcast_hub::{Blob, RemoteFile};

use super::ahead::working_ahead;
use super::stamped::open_version;

/// Files up to this size are hashed to learn whether a cache names its blobs by their hashes.
const SMALL_FILE_BYTES: u64 = 1 << 20;

pub(super) struct Local {
    root: PathBuf,
    files: BTreeMap<String, LocalFile>,
    pub unlisted: Vec<Skipped>,
}

struct LocalFile {
    path: PathBuf,
    stamp: Stamp,
    /// What it must hash to, if it is a blob of a Hub cache.
    listed: Option<RemoteFile>,
    has_its_hash: OnceLock<bool>,
    was_read: AtomicBool,
}

impl LocalFile {
    fn new(path: PathBuf, stamp: Stamp) -> Self {
        // A snapshot's files are links. Asking that first spares the lookups for a folder of ordinary files.
        let blob = path.is_symlink().then(|| Blob::behind(&path)).flatten();
        let listed = blob.and_then(|blob| blob.hash).map(|hash| RemoteFile { size: stamp.bytes, hash });
        Self { path, stamp, listed, has_its_hash: OnceLock::new(), was_read: AtomicBool::new(false) }
    }

    /// Hashes a blob on the first call. Any other file has no hash to miss.
    fn is_intact(&self) -> bool {
        let verify = |listed: &RemoteFile| matches!(listed.verify(&self.path), Ok(Some(_)));
        self.listed.as_ref().is_none_or(|listed| *self.has_its_hash.get_or_init(|| verify(listed)))
    }
}

impl Local {
    /// A snapshot of the Hub's cache, whose every blob must have the hash that it is named by.
    pub fn snapshot(root: &Path) -> Result<Self, Error> {
        let Listing { files, unlisted } = Listing::of(root)?;
        let file = |(name, stamp): (String, Stamp)| (name.clone(), LocalFile::new(root.join(name), stamp));
        Ok(Self { root: root.to_owned(), files: files.into_iter().map(file).collect(), unlisted })
    }

    /// Any folder. Its links may lead into a cache that a mirror filled, and mirrors name blobs in their own ways.
    pub fn folder(root: &Path) -> Result<Self, Error> {
        let mut folder = Self::snapshot(root)?;
        let is_small_blob = |file: &&LocalFile| file.listed.is_some() && file.stamp.bytes <= SMALL_FILE_BYTES;
        let mut small_blobs = folder.files.values().filter(is_small_blob).peekable();
        if small_blobs.peek().is_some() && !small_blobs.any(LocalFile::is_intact) {
            for file in folder.files.values_mut() {
                file.listed = None;
            }
        }
        Ok(folder)
    }

    /// A config file of any name, as a folder that holds nothing else.
    pub fn config(path: &Path) -> Result<Self, Error> {
        let stamp = Stamp::of(&path.metadata().map_err(Error::reading(path))?);
        let file = LocalFile { listed: None, ..LocalFile::new(path.to_owned(), stamp) };
        Ok(Self { root: path.to_owned(), files: BTreeMap::from([(CONFIG.to_owned(), file)]), unlisted: Vec::new() })
    }

    pub fn sizes(&self) -> BTreeMap<String, u64> {
        self.files.iter().map(|(name, file)| (name.clone(), file.stamp.bytes)).collect()
    }

    pub fn stamp(&self, file: &str) -> Stamp {
        self.files[file].stamp
    }

    pub fn known_hash(&self, file: &str) -> Option<&str> {
        Some(&self.files.get(file)?.listed.as_ref()?.hash)
    }

    /// Opens the version that was listed, and does not hash it.
    pub fn open_unverified(&self, name: &str) -> Result<File, Error> {
        let file = &self.files[name];
        if !file.was_read.load(Ordering::Acquire) {
            file.stamp.wait_until_distinct();
            file.was_read.store(true, Ordering::Release);
        }
        open_version(&file.path, file.stamp)
    }

    pub fn open(&self, name: &str) -> Result<File, Error> {
        let opened = self.open_unverified(name)?;
        self.verify(name)?;
        Ok(opened)
    }

    pub fn verify(&self, name: &str) -> Result<(), Error> {
        let file = &self.files[name];
        if file.is_intact() {
            return Ok(());
        }
        let problem = "is damaged: it does not have the hash that the Hub's cache names it by. Download it again, as a \
                       run on its Hub id does without HF_HUB_OFFLINE. If it was edited on purpose, replace the link \
                       with a copy";
        Err(Error::invalid(file.path.display().to_string(), problem))
    }

    pub fn check_unchanged(&self) -> Result<(), Error> {
        for file in self.files.values().filter(|file| file.was_read.load(Ordering::Acquire)) {
            open_version(&file.path, file.stamp)?;
        }
        Ok(())
    }

    /// Runs `reader` while the blobs among `files` are hashed, in order.
    pub fn hashing_ahead<T>(&self, files: &[String], reader: impl FnOnce() -> T) -> T {
        let blobs: Vec<_> = files.iter().map(|name| &self.files[name]).filter(|file| file.listed.is_some()).collect();
        working_ahead(&blobs, |blob| _ = blob.is_intact(), reader)
    }

    /// A link stays within the model if it leads into the folder, into a Hub cache or, in a folder that mirrors another
    /// with links, to the file of its own name beside the weights.
    pub fn leads_outside(&self, name: &str) -> bool {
        let path = &self.files[name].path;
        // Reading a broken link gives the better message.
        let Ok(target) = path.canonicalize() else { return false };
        let is_inside = self.root.canonicalize().is_ok_and(|root| target.starts_with(root));
        !is_inside
            && Blob::behind(path).is_none()
            && !self.folders_of_weights().iter().any(|folder| folder.join(name) == target)
    }

    fn folders_of_weights(&self) -> BTreeSet<PathBuf> {
        let is_shard =
            |name: &str, file: &LocalFile| name.ends_with(".safetensors") && file.was_read.load(Ordering::Acquire);
        let shards = self.files.iter().filter(|(name, file)| is_shard(name, file));
        shards.filter_map(|(_, file)| Some(file.path.canonicalize().ok()?.parent()?.to_owned())).collect()
    }
}
