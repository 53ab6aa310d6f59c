//! A folder or a Hub repository, as one kind of [`Store`].

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{CONFIG, Checkpoint, Error as StoreError, Store, list_folder};
use narrowcast_hub::{Prefetcher, Repo, RepoId, Settings, cached_snapshot};

use crate::Error;

/// A model's files.
pub struct Source {
    /// As the user gave it.
    given: String,
    /// As the manifest records it: no local path travels with a published model.
    pub recorded_name: String,
    /// The folder, or the cache.
    pub root: PathBuf,
    sizes: BTreeMap<String, u64>,
    hashes: BTreeMap<String, String>,
    /// The repository, unless the files are all on this machine.
    pub hub: Option<Prefetcher>,
}

impl Source {
    /// An existing path is a folder, even if it looks like a Hub id.
    pub fn open(source: &Path) -> Result<Self, Error> {
        let given = source.display().to_string();
        let Some(id) = source.to_str().filter(|_| source.symlink_metadata().is_err()).and_then(RepoId::parse) else {
            let resolved = source.canonicalize().unwrap_or_default();
            return Self::folder(source, given, resolved.file_name().unwrap_or_default().display().to_string());
        };
        let settings = Settings::from_env();
        if settings.offline {
            let snapshot = cached_snapshot(&settings.cache, &id)?;
            let pinned = format!("{}@{}", id.name, snapshot.file_name().unwrap_or_default().display());
            let mut cached = Self::folder(&snapshot, given, pinned)?;
            // A snapshot's files are links to blobs that are named by their hashes.
            let hash = |file: &String| {
                Some((file.clone(), snapshot.join(file).read_link().ok()?.file_name()?.to_str()?.to_owned()))
            };
            cached.hashes = cached.sizes.keys().filter_map(hash).collect();
            return Ok(cached);
        }
        let repo = Repo::open(&settings, id)?;
        Ok(Self {
            given,
            recorded_name: repo.pinned_name(),
            root: settings.cache,
            sizes: repo.files.iter().map(|(name, file)| (name.clone(), file.size)).collect(),
            hashes: repo.files.iter().map(|(name, file)| (name.clone(), file.hash.clone())).collect(),
            hub: Some(Prefetcher::new(repo)),
        })
    }

    /// A config file of any name, as a folder that holds nothing else.
    pub fn config(file: &Path) -> Result<Self, Error> {
        let size = file.metadata().map_err(|cause| StoreError::Read { file: file.display().to_string(), cause })?.len();
        let (given, sizes) = (file.display().to_string(), BTreeMap::from([(CONFIG.to_owned(), size)]));
        Ok(Self {
            given,
            recorded_name: String::new(),
            root: file.to_owned(),
            sizes,
            hashes: BTreeMap::new(),
            hub: None,
        })
    }

    fn is_config(&self) -> bool {
        self.hub.is_none() && self.sizes.len() == 1 && self.root.is_file()
    }

    fn folder(root: &Path, given: String, recorded_name: String) -> Result<Self, Error> {
        let sizes = list_folder(root)?;
        Ok(Self { given, recorded_name, root: root.to_owned(), sizes, hashes: BTreeMap::new(), hub: None })
    }

    /// The places that must not be written to. A folder's files may be links to elsewhere.
    pub fn protected_paths(&self, checkpoint: &Checkpoint) -> Vec<PathBuf> {
        let files = checkpoint.shards.iter().map(|shard| &shard.file).chain(&checkpoint.companions);
        let local = files.filter(|_| self.hub.is_none()).map(|file| self.root.join(file));
        [self.root.clone()].into_iter().chain(local).collect()
    }

    /// Runs `reader` while any of `files` that are missing download, in order.
    pub fn fetching<T>(&self, files: Vec<String>, reader: impl FnOnce() -> T) -> T {
        match &self.hub {
            Some(hub) => hub.run(files, None, reader),
            None => reader(),
        }
    }

    /// How much of a file has yet to be downloaded.
    pub fn missing_bytes(&self, file: &str) -> u64 {
        if self.hub.as_ref().is_some_and(|hub| hub.repo.cached(file).is_none()) { self.sizes[file] } else { 0 }
    }
}

fn fetch_error(error: narrowcast_hub::Error) -> StoreError {
    StoreError::Fetch(Box::new(error))
}

impl Store for Source {
    fn name(&self) -> &str {
        &self.given
    }

    fn files(&self) -> &BTreeMap<String, u64> {
        &self.sizes
    }

    fn path(&self, file: &str) -> Result<PathBuf, StoreError> {
        self.hub.as_ref().map_or_else(
            || Ok(if self.is_config() { self.root.clone() } else { self.root.join(file) }),
            |hub| hub.path(file).map_err(fetch_error),
        )
    }

    fn read_start(&self, file: &str, len: usize) -> Result<Vec<u8>, StoreError> {
        let Some(hub) = &self.hub else { return narrowcast_checkpoint::read_start(&self.root.join(file), len) };
        match hub.repo.cached(file) {
            Some(path) => narrowcast_checkpoint::read_start(&path, len),
            None => hub.repo.read_start(file, len).map_err(fetch_error),
        }
    }

    fn describe(&self, file: &str) -> String {
        if self.is_config() { self.given.clone() } else { format!("{}/{file}", self.given.trim_end_matches('/')) }
    }

    fn known_hash(&self, file: &str) -> Option<&str> {
        self.hashes.get(file).map(String::as_str)
    }
}
