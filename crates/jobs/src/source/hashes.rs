//! The SHA-256 of a source's files, each computed once.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use narrowcast_checkpoint::{
    AdapterFolder, CONFIG, Checkpoint, Error, FileHash, GROUPED, INDEX, SHARDED, SourceHashes, Stamp, Stop, Store,
};
use narrowcast_hub::SHA256_DIGITS;
use narrowcast_writer::{FileRecord, hash_file};
use rayon::prelude::*;

use super::ahead::working_ahead;
use super::{Files, Source};

/// Local files that have been hashed, each with the stamp that it had. Its clones share them.
#[derive(Clone, Debug, Default)]
pub(crate) struct KnownHashes(Arc<Mutex<HashesByPath>>);

type HashesByPath = HashMap<PathBuf, (Stamp, String)>;

impl KnownHashes {
    /// Takes over the hashes that a folder's files have just been found to have.
    pub fn add_folder(&self, folder: &Path, files: &[FileRecord]) {
        for file in files {
            let path = folder.join(&file.name);
            if let Some(stamp) = Stamp::at(&path) {
                self.entries().insert(path, (stamp, file.sha256.clone()));
            }
        }
    }

    fn entries(&self) -> MutexGuard<'_, HashesByPath> {
        self.0.lock().expect("nothing panics under this lock")
    }
}

impl Source {
    /// A file's hash, as `sha256sum` prints it.
    pub fn sha256(&self, file: &str) -> Result<String, Error> {
        let (owner, name) = self.owner(file);
        let Files::Local(local) = &owner.files else { return sha256_in(owner, name, &self.stop) };
        let path = owner.root.join(name);
        let stamp = local.stamp(name);
        if let Some((_, hash)) = self.known_hashes.entries().get(&path).filter(|(hashed, _)| *hashed == stamp) {
            return Ok(hash.clone());
        }
        local.verify(name)?;
        let hash = sha256_in(owner, name, &self.stop)?;
        self.known_hashes.entries().insert(path, (stamp, hash.clone()));
        Ok(hash)
    }

    /// Whether the Hub, or the names in its cache, give the hash of every shard.
    pub fn knows_hashes_of(&self, checkpoint: &Checkpoint) -> bool {
        checkpoint.shards.iter().all(|shard| self.known_hash(&shard.file).is_some())
    }

    /// The hashes of a checkpoint's files and of some `others`. Those of the base are left out unless `has_base`.
    pub fn hashes<'a>(
        &'a self,
        checkpoint: &'a Checkpoint,
        others: impl IntoIterator<Item = &'a String>,
        has_base: bool,
    ) -> Result<SourceHashes, Error> {
        let shards = checkpoint.shards.iter().map(|shard| &shard.file);
        let adapters = self.adapters().iter().flat_map(AdapterFolder::files);
        let mut files: BTreeSet<_> = shards.chain(adapters).chain(others).map(String::as_str).collect();
        files.extend([CONFIG, INDEX, GROUPED, SHARDED].into_iter().filter(|file| self.sizes.contains_key(*file)));

        let hash_of = |file: &&str| {
            // Whoever reads a file of the Hub's holds it to its stated hash.
            let hash = stated_sha256(self, file).map_or_else(|| self.sha256(file), Ok)?;
            Ok(FileHash::new(self.owner(file).1, hash))
        };
        let of_owner = |wanted: &Self| {
            let owned = files.par_iter().filter(|file| std::ptr::eq(self.owner(file).0, wanted));
            owned.map(hash_of).collect::<Result<_, Error>>()
        };
        let mut hashes = SourceHashes::default();
        if has_base {
            hashes.files = of_owner(self)?;
        }
        hashes.adapter_files = self.adapters.sources.iter().map(of_owner).collect::<Result<_, _>>()?;
        Ok(hashes)
    }

    /// Runs `reader` while the shards among `files` are hashed in order, so that the two share the page cache.
    pub fn hashing<T>(&self, files: &[String], reader: impl FnOnce() -> T) -> T {
        let unknown: Vec<_> = files.iter().filter(|file| self.known_hash(file).is_none()).collect();
        // Whoever needs the hash meets any error again.
        working_ahead(&unknown, |file| drop(self.sha256(file)), reader)
    }
}

/// The Hub states the SHA-256 of each large file, so those need no download.
fn stated_sha256(store: &dyn Store, file: &str) -> Option<String> {
    store.known_hash(file).filter(|hash| hash.len() == SHA256_DIGITS).map(str::to_owned)
}

pub(crate) fn sha256_in(store: &dyn Store, file: &str, stop: &Stop) -> Result<String, Error> {
    stated_sha256(store, file).map_or_else(|| hash_until(stop, store.open(file)?, store.reading(file)), Ok)
}

pub(crate) fn hash_until(stop: &Stop, file: impl Read, on_error: impl Fn(io::Error) -> Error) -> Result<String, Error> {
    let hash = hash_file(EndedOnStop { file, stop }).map_err(on_error)?;
    stop.check()?;
    Ok(hash)
}

struct EndedOnStop<'a, R> {
    file: R,
    stop: &'a Stop,
}

impl<R: Read> Read for EndedOnStop<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.stop.is_requested() { Ok(0) } else { self.file.read(buffer) }
    }
}
