//! A Hub repository, whose every byte that a job uses has been checked against the listed hash.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

use narrowcast_checkpoint::{Error, Stamp, read_range};
use narrowcast_hub::{Prefetcher, Repo, Verified};
use twox_hash::XxHash3_64;

use super::stamped::open_version;

pub(super) struct Remote {
    pub hub: Prefetcher,
    reads: Mutex<Reads>,
}

#[derive(Default)]
struct Reads {
    /// Each header that was read before its file could be hashed.
    headers: BTreeMap<String, PeekedHeader>,
    /// The files that have been opened, and not released since.
    opened: BTreeMap<String, Verified>,
    /// Those that had changed by the time that they were released.
    changed: BTreeSet<String>,
}

struct PeekedHeader {
    bytes: u64,
    digest: u64,
}

fn fetch_error(error: narrowcast_hub::Error) -> Error {
    Error::Fetch(Box::new(error))
}

fn open_verified(verified: &Verified) -> Result<File, Error> {
    open_version(&verified.path, Stamp::of(&verified.metadata))
}

impl Remote {
    pub fn new(repo: Repo) -> Self {
        Self { hub: Prefetcher::new(repo), reads: Mutex::default() }
    }

    pub fn open(&self, name: &str) -> Result<File, Error> {
        let verified = self.hub.get(name).map_err(fetch_error)?;
        let file = open_verified(&verified)?;
        let mut reads = self.reads();
        if let Some(header) = reads.headers.get(name) {
            let start = read_range(&file, 0..header.bytes).map_err(Error::reading(&verified.path))?;
            if XxHash3_64::oneshot(&start) != header.digest {
                let problem = "had a damaged header when the job was planned. Run the same command again";
                return Err(Error::Fetch(format!("{name}: {problem}").into()));
            }
            reads.headers.remove(name);
        }
        reads.opened.insert(name.to_owned(), verified);
        Ok(file)
    }

    pub fn peek(&self, name: &str, range: Range<u64>) -> Result<Vec<u8>, Error> {
        let bytes = match self.hub.repo.cached(name) {
            Some(path) => {
                File::open(&path).and_then(|file| read_range(&file, range.clone())).map_err(Error::reading(&path))?
            }
            None => self.hub.repo.read_range(name, range.clone()).map_err(fetch_error)?,
        };
        if range.start == 0 {
            let header = PeekedHeader { bytes: bytes.len() as u64, digest: XxHash3_64::oneshot(&bytes) };
            self.reads().headers.insert(name.to_owned(), header);
        }
        Ok(bytes)
    }

    pub fn repair(&self, name: &str) -> Result<bool, Error> {
        if self.hub.repo.cached(name).is_some() {
            self.hub.get(name).map_err(fetch_error)?;
        }
        Ok(self.hub.repo.damaged().contains(name))
    }

    /// Lets a private download be deleted.
    pub fn release(&self, name: &str) {
        let mut reads = self.reads();
        if reads.opened.remove(name).is_some_and(|verified| open_verified(&verified).is_err()) {
            reads.changed.insert(name.to_owned());
        }
        self.hub.release(name);
    }

    pub fn check_unchanged(&self) -> Result<(), Error> {
        let reads = self.reads();
        if let Some(name) = reads.changed.first() {
            return Err(Error::Changed { file: name.clone() });
        }
        for verified in reads.opened.values() {
            open_verified(verified)?;
        }
        Ok(())
    }

    fn reads(&self) -> MutexGuard<'_, Reads> {
        self.reads.lock().expect("nothing panics under this lock")
    }
}
