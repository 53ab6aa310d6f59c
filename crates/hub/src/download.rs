//! Downloads one file: continued after any break, and named only once its size and hash are right.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::cache::create_parent;
use crate::client::{Client, with_retries};
use crate::{Error, RemoteFile};

const CHUNK: usize = 1 << 20;

pub(crate) struct Download<'a> {
    pub client: &'a Client,
    pub what: String,
    pub url: String,
    pub listed: &'a RemoteFile,
    pub stop: &'a AtomicBool,
}

enum Hasher {
    Lfs(Sha256),
    Git(Sha1),
}

/// The part of a file that has arrived, and its hash so far.
struct Partial<'a> {
    path: &'a Path,
    listed: &'a RemoteFile,
    file: File,
    len: u64,
    hasher: Hasher,
}

impl Hasher {
    fn new(listed: &RemoteFile) -> Self {
        match listed.hash.len() {
            64 => Self::Lfs(Sha256::new()),
            _ => Self::Git(Sha1::new_with_prefix(format!("blob {}\0", listed.size))),
        }
    }
}

impl<'a> Partial<'a> {
    fn open(path: &'a Path, listed: &'a RemoteFile) -> std::io::Result<Self> {
        let file = File::options().create(true).read(true).append(true).open(path)?;
        let mut partial = Self { path, listed, file, len: 0, hasher: Hasher::new(listed) };
        let mut chunk = vec![0; CHUNK];
        while let read @ 1.. = partial.file.read(&mut chunk)? {
            partial.count(&chunk[..read]);
        }
        Ok(partial)
    }

    fn count(&mut self, bytes: &[u8]) {
        self.len += bytes.len() as u64;
        match &mut self.hasher {
            Hasher::Lfs(hasher) => hasher.update(bytes),
            Hasher::Git(hasher) => hasher.update(bytes),
        }
    }

    fn restart(&mut self) -> Result<(), Error> {
        (self.len, self.hasher) = (0, Hasher::new(self.listed));
        self.file.set_len(0).map_err(Error::disk(self.path))
    }

    fn is_whole(&self) -> bool {
        let hash = match &self.hasher {
            Hasher::Lfs(hasher) => hex::encode(hasher.clone().finalize()),
            Hasher::Git(hasher) => hex::encode(hasher.clone().finalize()),
        };
        self.len == self.listed.size && hash.eq_ignore_ascii_case(&self.listed.hash)
    }
}

impl Download<'_> {
    pub fn to(&self, path: &Path, lock: &Path) -> Result<(), Error> {
        create_parent(path)?;
        create_parent(lock)?;
        let _held = File::create(lock).and_then(|file| file.lock().map(|()| file)).map_err(Error::disk(lock))?;
        if path.metadata().is_ok_and(|found| found.len() == self.listed.size) {
            return Ok(());
        }
        let incomplete = path.with_extension("incomplete");
        let mut partial = Partial::open(&incomplete, self.listed).map_err(Error::disk(&incomplete))?;
        with_retries(|| {
            // A break that follows progress costs no attempt: large files see many.
            let mut furthest = partial.len;
            while let Err(error) = self.receive(&mut partial) {
                if partial.len <= furthest || !matches!(error, Error::Transfer { .. }) {
                    return Err(error);
                }
                furthest = partial.len;
            }
            if !partial.is_whole() {
                partial.restart()?;
                return Err(Error::transfer(
                    &self.what,
                    "what arrived does not match the size and hash that the Hub lists",
                ));
            }
            Ok(())
        })?;
        partial.file.sync_data().and_then(|()| fs::rename(&incomplete, path)).map_err(Error::disk(path))
    }

    fn receive(&self, partial: &mut Partial) -> Result<(), Error> {
        let size = self.listed.size;
        if partial.len >= size {
            return Ok(());
        }
        let response = self.client.get(&self.what, &self.url, (partial.len > 0).then_some(partial.len..size))?;
        if response.status() == 200 {
            partial.restart()?;
        }
        let (mut body, mut chunk) = (response.into_body().into_reader(), vec![0; CHUNK]);
        while partial.len <= size {
            if self.stop.load(Ordering::Relaxed) {
                return Err(Error::Stopped);
            }
            match body.read(&mut chunk).map_err(|error| Error::transfer(&self.what, error))? {
                0 if partial.len < size => {
                    return Err(Error::transfer(&self.what, format!("only {} of {size} bytes arrived", partial.len)));
                }
                0 => break,
                read => {
                    partial.file.write_all(&chunk[..read]).map_err(Error::disk(partial.path))?;
                    partial.count(&chunk[..read]);
                }
            }
        }
        Ok(())
    }
}
