//! A folder or a Hub repository, as one kind of [`Store`].
//!
//! A job sees one version of its source from the first read to the last, or fails. `local` holds a folder's files to
//! the stamps that they had when they were listed, and `remote` holds a repository's to the Hub's hashes.
//! `adapters` lays the files of PEFT adapters over those of their base, and `hashes` says which files they all are.

mod adapters;
mod ahead;
pub mod hashes;
mod local;
mod remote;
mod stamped;

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{AdapterFolder, Error as StoreError, Skipped, Stop, Store, read_range};
use narrowcast_hub::{Error as HubError, HubSettings, Repo, RepoId, RepoKind, cached_snapshot};

use self::adapters::Adapters;
use self::hashes::KnownHashes;
use self::local::Local;
use self::remote::Remote;
use crate::url::is_url;
use crate::{Error, Resources};

/// A model's files.
pub(crate) struct Source {
    /// As the user gave it.
    given: String,
    /// As the manifest records it: no local path travels with a published model.
    pub recorded_name: String,
    /// The folder, the cache, or a config file that stands alone.
    pub root: PathBuf,
    sizes: BTreeMap<String, u64>,
    files: Files,
    adapters: Adapters,
    /// The warning, if the cache stands in for a Hub that is down.
    outage: Option<String>,
    stop: Stop,
    pub known_hashes: KnownHashes,
}

enum Files {
    Local(Local),
    Remote(Box<Remote>),
}

impl Source {
    /// An existing path is a folder, even if it looks like a Hub id.
    pub fn open(source: &Path, resources: &Resources) -> Result<Self, Error> {
        let exists = source.symlink_metadata().is_ok();
        if !exists && is_url(source) {
            return Err(Error::options(format!(
                "{} is a URL. Give a folder, or a Hub id as org/name",
                source.display()
            )));
        }
        let hub_id = if exists { None } else { source.to_str().and_then(RepoId::parse) };
        match hub_id {
            Some(id) => Self::on_hub(source, id, resources),
            None => {
                let name = last_component(&source.canonicalize().unwrap_or_default());
                Ok(Self::local(source, name, source, Local::folder(source)?).within(resources))
            }
        }
    }

    /// A repository on the Hub. If that is down, it is taken as the cache last saw it.
    pub fn on_hub(given: &Path, id: RepoId, resources: &Resources) -> Result<Self, Error> {
        let mut settings = HubSettings::from_env();
        settings.stop = resources.stop.clone();
        Ok(Self::on_hub_or_in_cache(given, id, settings)?.within(resources))
    }

    fn within(self, resources: &Resources) -> Self {
        Self { stop: resources.stop.clone(), known_hashes: resources.known_hashes.clone().unwrap_or_default(), ..self }
    }

    fn on_hub_or_in_cache(given: &Path, id: RepoId, settings: HubSettings) -> Result<Self, Error> {
        // A snapshot has only the files that were read, so a dataset's splits can be told only from its listing.
        let is_model = id.kind == RepoKind::Model;
        if settings.offline && is_model {
            return Self::in_cache(given, &settings, &id);
        }
        if let Some(repo) = settings.offline.then(|| Repo::last_seen(&settings, id.clone())).flatten() {
            return Ok(Self::remote(given, settings, repo));
        }
        let failure = match Repo::open(&settings, id.clone()) {
            Ok(repo) => return Ok(Self::remote(given, settings, repo)),
            Err(failure) => failure,
        };
        let HubError::Transfer { problem, .. } = &failure else { return Err(failure.into()) };
        let mut source = match Repo::last_seen(&settings, id.clone()) {
            Some(repo) => Self::remote(given, settings, repo),
            None if is_model => Self::in_cache(given, &settings, &id).map_err(|_| failure.clone())?,
            None => return Err(failure.into()),
        };
        let pinned = &source.recorded_name;
        source.outage = Some(format!("the Hub cannot be reached ({problem}), so {pinned} is read from the cache"));
        Ok(source)
    }

    fn in_cache(given: &Path, settings: &HubSettings, id: &RepoId) -> Result<Self, Error> {
        let snapshot = cached_snapshot(&settings.cache, id)?;
        let pinned = format!("{}@{}", id.name, last_component(&snapshot));
        Ok(Self::local(given, pinned, &snapshot, Local::snapshot(&snapshot)?))
    }

    fn remote(given: &Path, settings: HubSettings, repo: Repo) -> Self {
        Self {
            given: given.display().to_string(),
            recorded_name: repo.pinned_name(),
            root: settings.cache,
            sizes: repo.files.iter().map(|(name, file)| (name.clone(), file.size)).collect(),
            files: Files::Remote(Box::new(Remote::new(repo))),
            adapters: Adapters::default(),
            outage: None,
            stop: Stop::default(),
            known_hashes: KnownHashes::default(),
        }
    }

    /// A config file of any name, as a folder that holds nothing else.
    pub fn config(file: &Path) -> Result<Self, Error> {
        Ok(Self::local(file, String::new(), file, Local::config(file)?))
    }

    fn local(given: &Path, recorded_name: String, root: &Path, files: Local) -> Self {
        Self {
            given: given.display().to_string(),
            recorded_name,
            root: root.to_owned(),
            sizes: files.sizes(),
            files: Files::Local(files),
            adapters: Adapters::default(),
            outage: None,
            stop: Stop::default(),
            known_hashes: KnownHashes::default(),
        }
    }

    /// Whether its files come from the Hub, rather than from a folder or from the cache alone.
    pub fn is_online(&self) -> bool {
        matches!(self.files, Files::Remote(_))
    }

    /// The places that must not be written to, for a job that reads `files`. Those may be links to elsewhere.
    pub fn protected_paths<'a>(&self, files: impl IntoIterator<Item = &'a String>) -> Vec<PathBuf> {
        let mut paths = vec![self.root.clone()];
        paths.extend(self.adapters.sources.iter().map(|adapter| adapter.root.clone()));
        let local_files = files.into_iter().map(|file| self.owner(file)).filter(|(owner, _)| !owner.is_online());
        paths.extend(local_files.map(|(owner, file)| owner.root.join(file)));
        paths
    }

    /// Tells this version of a file from any other, without reading it.
    pub fn version_of(&self, file: &str) -> String {
        let (owner, file) = self.owner(file);
        match (owner.known_hash(file), &owner.files) {
            (None, Files::Local(local)) => format!("{:?}", local.stamp(file)),
            (hash, _) => hash.unwrap_or_default().to_owned(),
        }
    }

    /// Runs `reader` while `files` are downloaded or hashed, in order. Downloads go to `private_folder`, if there is
    /// one, instead of into the cache, and last until [`Self::release`].
    pub fn fetching<T>(&self, files: Vec<String>, private_folder: Option<PathBuf>, reader: impl FnOnce() -> T) -> T {
        match &self.files {
            Files::Local(local) => local.hashing_ahead(&files, reader),
            Files::Remote(remote) => remote.hub.run(files, private_folder, reader),
        }
    }

    /// Says that the job has finished with a file.
    pub fn release(&self, file: &str) {
        if let Files::Remote(remote) = &self.files {
            remote.release(file);
        }
    }

    /// How much of a file has yet to be downloaded.
    pub fn missing_bytes(&self, file: &str) -> u64 {
        if self.is_remote(file) { self.sizes[file] } else { 0 }
    }

    /// Passes a job's outcome on, unless the source has changed under it. That also explains whatever else went wrong.
    pub fn vouch_for<T, E: From<StoreError>>(&self, outcome: Result<T, E>) -> Result<T, E> {
        self.check_unchanged()?;
        outcome
    }

    /// Names an outage of the Hub, the files that were damaged in the cache, and what an adapter's tokenizer lacks.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.adapters.warnings.clone();
        warnings.extend(self.outage.clone());
        warnings.extend(self.adapters.sources.iter().flat_map(Self::warnings));
        let Files::Remote(remote) = &self.files else { return warnings };
        let damaged = Vec::from_iter(remote.hub.repo.damaged());
        if !damaged.is_empty() {
            let names = damaged.join(", ");
            warnings
                .push(format!("{}: these were damaged in the cache, and were downloaded again: {names}", self.given));
        }
        warnings
    }
}

fn last_component(path: &Path) -> String {
    path.file_name().unwrap_or_default().display().to_string()
}

impl Store for Source {
    fn name(&self) -> &str {
        &self.given
    }

    fn files(&self) -> &BTreeMap<String, u64> {
        &self.sizes
    }

    fn open(&self, file: &str) -> Result<File, StoreError> {
        self.check_stop()?;
        let (owner, file) = self.owner(file);
        match &owner.files {
            Files::Local(local) => local.open(file),
            Files::Remote(remote) => remote.open(file),
        }
    }

    fn peek(&self, file: &str, range: Range<u64>) -> Result<Vec<u8>, StoreError> {
        let (owner, file) = self.owner(file);
        match &owner.files {
            Files::Local(local) => read_range(&local.open_unverified(file)?, range).map_err(owner.reading(file)),
            Files::Remote(remote) => remote.peek(file, range),
        }
    }

    fn check_unchanged(&self) -> Result<(), StoreError> {
        self.adapters.sources.iter().try_for_each(Self::check_unchanged)?;
        match &self.files {
            Files::Local(local) => local.check_unchanged(),
            Files::Remote(remote) => remote.check_unchanged(),
        }
    }

    fn check_stop(&self) -> Result<(), StoreError> {
        self.stop.check()
    }

    fn repair(&self, file: &str) -> Result<bool, StoreError> {
        let (owner, file) = self.owner(file);
        match &owner.files {
            Files::Local(local) => local.verify(file).map(|()| false),
            Files::Remote(remote) => remote.repair(file),
        }
    }

    fn known_hash(&self, file: &str) -> Option<&str> {
        let (owner, file) = self.owner(file);
        match &owner.files {
            Files::Local(local) => local.known_hash(file),
            Files::Remote(remote) => remote.hub.repo.files.get(file).map(|listed| listed.hash.as_str()),
        }
    }

    fn is_remote(&self, file: &str) -> bool {
        let (owner, file) = self.owner(file);
        matches!(&owner.files, Files::Remote(remote) if remote.hub.repo.cached(file).is_none())
    }

    fn leads_outside(&self, file: &str) -> bool {
        let (owner, file) = self.owner(file);
        matches!(&owner.files, Files::Local(local) if local.leads_outside(file))
    }

    fn unlisted(&self) -> &[Skipped] {
        match &self.files {
            Files::Local(local) => &local.unlisted,
            Files::Remote(_) => &[],
        }
    }

    fn adapters(&self) -> &[AdapterFolder] {
        &self.adapters.folders
    }

    fn describe(&self, file: &str) -> String {
        let (owner, file) = self.owner(file);
        if owner.root.is_file() { owner.given.clone() } else { format!("{}/{file}", owner.given.trim_end_matches('/')) }
    }
}
