//! The hashes by which the Hub lists files, and by which the cache names them.

use std::fs::{File, Metadata};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use sha1::Sha1;
use sha2::{Digest, Sha256};

use crate::RemoteFile;

pub(crate) const CHUNK: usize = 1 << 20;
/// How many hex digits a large file's SHA-256 has.
pub const SHA256_DIGITS: usize = 64;
/// How many a small file's or a commit's SHA-1 has.
pub(crate) const SHA1_DIGITS: usize = 40;

#[derive(Clone)]
pub(crate) enum Hasher {
    Lfs(Sha256),
    Git(Sha1),
}

impl Hasher {
    pub fn new(listed: &RemoteFile) -> Self {
        match listed.hash.len() {
            SHA256_DIGITS => Self::Lfs(Sha256::new()),
            _ => Self::Git(Sha1::new_with_prefix(format!("blob {}\0", listed.size))),
        }
    }

    pub fn update(&mut self, bytes: &[u8]) {
        match self {
            Self::Lfs(hasher) => hasher.update(bytes),
            Self::Git(hasher) => hasher.update(bytes),
        }
    }

    pub fn matches(self, listed: &RemoteFile) -> bool {
        let hash = match self {
            Self::Lfs(hasher) => hex::encode(hasher.finalize()),
            Self::Git(hasher) => hex::encode(hasher.finalize()),
        };
        hash.eq_ignore_ascii_case(&listed.hash)
    }
}

/// A file on this machine that had its listed hash.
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
        let mut hasher = Hasher::new(self);
        let mut chunk = vec![0; CHUNK];
        while let read @ 1.. = file.read(&mut chunk)? {
            hasher.update(&chunk[..read]);
        }
        Ok(hasher.matches(self).then(|| Verified { path: path.to_owned(), metadata }))
    }
}
