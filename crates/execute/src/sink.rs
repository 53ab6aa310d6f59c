//! Writes a file so that it appears under its name only when it is whole and on disk.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use crate::{Error, FileRecord};

const CHUNK: usize = 1 << 20;
/// How much is written before the kernel is asked to start sending it to the disk.
const WRITEBACK_BYTES: u64 = 16 << 20;

/// A file being written and hashed. Dropping it unfinished deletes it.
pub(crate) struct Sink {
    name: String,
    target: PathBuf,
    temporary: PathBuf,
    file: File,
    hasher: Sha256,
    written: u64,
    sent_to_disk: u64,
}

impl Sink {
    pub fn create(name: &str, target: PathBuf, temporary: PathBuf) -> Result<Self, Error> {
        let file = File::create(&temporary).map_err(Error::writing(&target))?;
        Ok(Self { name: name.to_owned(), target, temporary, file, hasher: Sha256::new(), written: 0, sent_to_disk: 0 })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.hasher.update(bytes);
        self.file.write_all(bytes).map_err(Error::writing(&self.target))?;
        self.written += bytes.len() as u64;
        if self.written - self.sent_to_disk >= WRITEBACK_BYTES {
            self.start_writeback();
        }
        Ok(())
    }

    /// Keeps the disk busy while the rest is encoded, so that the final fsync has little left to wait for.
    fn start_writeback(&mut self) {
        #[cfg(target_os = "linux")]
        {
            let len = std::num::NonZeroU64::new(self.written - self.sent_to_disk);
            // Only a hint: fsync reports any real failure.
            rustix::fs::fadvise(&self.file, self.sent_to_disk, len, rustix::fs::Advice::DontNeed).ok();
        }
        self.sent_to_disk = self.written;
    }

    pub fn finish(mut self) -> Result<FileRecord, Error> {
        let publish = || {
            self.file.sync_all()?;
            fs::rename(&self.temporary, &self.target)?;
            sync_folder(self.target.parent().expect("a file has a folder"))
        };
        publish().map_err(Error::writing(&self.target))?;
        let sha256 = hex::encode(self.hasher.finalize_reset());
        Ok(FileRecord { name: std::mem::take(&mut self.name), bytes: self.written, sha256, source_digest: None })
    }
}

impl Drop for Sink {
    fn drop(&mut self) {
        fs::remove_file(&self.temporary).ok();
    }
}

/// Makes a rename or a removal durable, on the file systems that can.
pub(crate) fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        Err(error) if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => Ok(()),
        result => result,
    }
}

/// Passes a file's content on, a chunk at a time.
pub(crate) fn read_chunks<E>(
    path: &Path,
    on_error: impl Fn(io::Error) -> E,
    mut each: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let (mut file, mut chunk) = (File::open(path).map_err(&on_error)?, vec![0; CHUNK]);
    while let read @ 1.. = file.read(&mut chunk).map_err(&on_error)? {
        each(&chunk[..read])?;
    }
    Ok(())
}

pub(crate) fn hash_file(path: &Path) -> io::Result<String> {
    let mut hasher = Sha256::new();
    let update = |chunk: &[u8]| {
        hasher.update(chunk);
        Ok(())
    };
    read_chunks(path, |error| error, update)?;
    Ok(hex::encode(hasher.finalize()))
}
