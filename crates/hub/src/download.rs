//! Downloads one file: continued after any break, and named only once its size and hash are right.
//!
//! The lock only saves work, since some file systems have none. Each download writes a file of its own, so the bytes
//! that it hashes are the bytes on disk whoever else is downloading.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use narrowcast_checkpoint::AtomicFile;
use ureq::http::StatusCode;

use crate::cache::create_parent;
use crate::client::{Client, with_retries};
use crate::hash::Hasher;
use crate::remote_file::CHUNK_BYTES;
use crate::{Error, RemoteFile, Verified, lock};

const INCOMPLETE: &str = ".incomplete";
/// Longer than a live download pauses, even when the Hub asks it to.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);
/// The Hub's storage refuses to send over 50 GB in one answer.
const MAX_REQUEST_BYTES: u64 = 20_000_000_000;

pub(crate) struct Download<'a> {
    pub client: &'a Client,
    /// Names the file in messages.
    pub what: String,
    pub url: String,
    pub listed: &'a RemoteFile,
    pub stop: &'a AtomicBool,
}

/// The part of a file that has arrived, and its hash so far. It stays on disk for the next run to continue from.
struct Partial<'a> {
    listed: &'a RemoteFile,
    file: AtomicFile,
    len: u64,
    hasher: Hasher,
}

impl<'a> Partial<'a> {
    /// Starts with a copy of the longest partial file that another download has left, or is still writing.
    fn create(target: &Path, listed: &'a RemoteFile) -> io::Result<Self> {
        let earlier = partial_files(target, listed);
        let folder = target.parent().expect("a blob has a folder");
        let file = AtomicFile::create_in(folder, &format!("{}.", listed.hash), INCOMPLETE)?.kept_if_unfinished();
        let mut partial = Self { listed, file, len: 0, hasher: listed.hasher() };
        let longest = earlier.iter().max_by_key(|path| path.metadata().map_or(0, |file| file.len()));
        if let Some(mut longest) = longest.and_then(|path| File::open(path).ok()) {
            let mut chunk = vec![0; CHUNK_BYTES];
            while let Ok(read @ 1..) = longest.read(&mut chunk) {
                partial.append(&chunk[..read])?;
            }
        }
        for path in earlier {
            if is_abandoned(&path) {
                fs::remove_file(path).ok();
            }
        }
        Ok(partial)
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.file().write_all(bytes)?;
        self.len += bytes.len() as u64;
        self.hasher.update(bytes);
        Ok(())
    }

    fn restart(&mut self) -> Result<(), Error> {
        self.len = 0;
        self.hasher = self.listed.hasher();
        self.file.file().set_len(0).and_then(|()| self.file.file().rewind()).map_err(Error::disk(self.file.path()))
    }

    fn is_whole(&self) -> bool {
        self.len == self.listed.size && self.hasher.clone().matches(&self.listed.hash)
    }

    /// Fails if the name is taken, since another run may be reading the file that has it.
    fn publish(self, path: &Path) -> io::Result<Verified> {
        self.file.commit_as_new(path)?;
        Ok(Verified { path: path.to_owned(), metadata: path.metadata()? })
    }
}

fn is_abandoned(partial_file: &Path) -> bool {
    let Ok(modified) = partial_file.metadata().and_then(|file| file.modified()) else { return false };
    modified.elapsed().is_ok_and(|idle| idle > ABANDONED_AFTER)
}

fn partial_files(target: &Path, listed: &RemoteFile) -> Vec<PathBuf> {
    let Some(folder) = target.parent() else { return Vec::new() };
    let Ok(siblings) = fs::read_dir(folder) else { return Vec::new() };
    let is_partial = |name: &str| name.starts_with(&listed.hash) && name.ends_with(INCOMPLETE);
    let partial = siblings.flatten().filter(|entry| entry.file_name().to_str().is_some_and(is_partial));
    partial.map(|entry| entry.path()).collect()
}

impl Download<'_> {
    /// Keeps a file that is already there if it has the right hash, and otherwise replaces it.
    pub fn to(&self, path: &Path, lock_path: &Path) -> Result<Verified, Error> {
        create_parent(path)?;
        create_parent(lock_path).ok();
        let _lock = lock::take(lock_path);
        match self.listed.verify(path) {
            Ok(Some(verified)) => return Ok(verified),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            _ => fs::remove_file(path).map_err(Error::disk(path))?,
        }
        let verified = match self.transfer(path) {
            Ok(verified) => verified,
            // Where locks do nothing, another download may finish first, take the name and clear our file away.
            Err(error) => self.listed.verify(path).ok().flatten().ok_or(error)?,
        };
        for leftover in partial_files(path, self.listed) {
            fs::remove_file(leftover).ok();
        }
        Ok(verified)
    }

    fn transfer(&self, path: &Path) -> Result<Verified, Error> {
        let mut partial = Partial::create(path, self.listed).map_err(Error::disk(path))?;
        with_retries(|| self.attempt(&mut partial))?;
        partial.publish(path).map_err(Error::disk(path))
    }

    /// Receives the rest of the file. A break that follows progress costs no attempt, since large files see many.
    fn attempt(&self, partial: &mut Partial) -> Result<(), Error> {
        let mut furthest = partial.len;
        while partial.len < self.listed.size {
            match self.receive(partial) {
                Ok(()) => {}
                Err(Error::Transfer { .. }) if partial.len > furthest => {}
                Err(error) => return Err(error),
            }
            furthest = partial.len;
        }
        if !partial.is_whole() {
            partial.restart()?;
            let problem = "what arrived does not match the size and hash that the Hub lists";
            return Err(Error::transfer(&self.what, problem));
        }
        Ok(())
    }

    /// Makes one request, and appends what it brings.
    fn receive(&self, partial: &mut Partial) -> Result<(), Error> {
        let size = self.listed.size;
        let range = next_range(partial.len, size);
        let mut end = range.as_ref().map_or(size, |range| range.end);
        let response = self.client.get(&self.what, &self.url, range)?;
        // A server that ignores the range sends the whole file.
        if response.status() == StatusCode::OK {
            partial.restart()?;
            end = size;
        }
        let mut body = response.into_body().into_reader();
        let mut chunk = vec![0; CHUNK_BYTES];
        while partial.len <= size {
            if self.stop.load(Ordering::Relaxed) || self.client.stop.is_requested() {
                return Err(Error::Stopped);
            }
            match body.read(&mut chunk).map_err(|error| Error::transfer(&self.what, error))? {
                0 if partial.len < end => {
                    return Err(Error::transfer(&self.what, format!("only {} of {size} bytes arrived", partial.len)));
                }
                0 => break,
                read => partial.append(&chunk[..read]).map_err(Error::disk(partial.file.path()))?,
            }
        }
        Ok(())
    }
}

/// What to ask for after so many bytes. `None` is the whole file.
fn next_range(received: u64, size: u64) -> Option<Range<u64>> {
    Some(received..size.min(received + MAX_REQUEST_BYTES)).filter(|range| *range != (0..size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_over_50_gb_is_asked_for_in_ranges() {
        const GB: u64 = 1_000_000_000;
        assert_eq!(next_range(0, 5 * GB), None);
        assert_eq!(next_range(0, 51 * GB), Some(0..20 * GB));
        assert_eq!(next_range(40 * GB, 51 * GB), Some(40 * GB..51 * GB));
    }
}
