//! A file as the Hub lists it, and the check of a local copy against that.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::hash::Hasher;

/// How much of a file is read and hashed at a time.
pub(crate) const CHUNK_BYTES: usize = 1 << 20;

/// A file as the Hub lists it.
#[derive(Clone, Debug)]
pub struct RemoteFile {
    /// In bytes.
    pub size: u64,
    /// In hex: the SHA-256 of a large file, or git's SHA-1 of a small one.
    pub hash: String,
}

/// A local file that had its listed hash.
#[derive(Clone, Debug)]
pub struct Verified {
    /// Where it is.
    pub path: PathBuf,
    /// What it was like when it was hashed, so that a reader can tell that it is still that file.
    pub metadata: Metadata,
}

impl RemoteFile {
    /// Reads the file at `path`. `None` if that is not this file.
    pub fn verify(&self, path: &Path) -> io::Result<Option<Verified>> {
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        if metadata.len() != self.size {
            return Ok(None);
        }
        let mut hasher = self.hasher();
        let mut chunk = vec![0; CHUNK_BYTES];
        while let read @ 1.. = file.read(&mut chunk)? {
            hasher.update(&chunk[..read]);
        }
        Ok(hasher.matches(&self.hash).then(|| Verified { path: path.to_owned(), metadata }))
    }

    pub(crate) fn hasher(&self) -> Hasher {
        Hasher::new(&self.hash, self.size)
    }
}
