//! Writes a file of the output, and hashes it on the way.

use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{AtomicFile, Stamp};
use serde::Serialize;
use sha2::{Digest, Sha256};

use crate::{Error, FileRecord};

/// Ends the name of a file that is being written.
pub(crate) const PARTIAL: &str = ".partial";
/// How much of a file is read at a time, to copy or hash it.
const CHUNK_BYTES: usize = 1 << 20;
/// How much is written before the kernel is asked to start sending it to the disk.
const WRITEBACK_BYTES: u64 = 16 << 20;
/// How far back pages may still have been on their way to the disk the last time.
#[cfg(target_os = "linux")]
const WRITEBACK_LAG: u64 = 1 << 30;

/// A file being written and hashed. Dropping it unfinished deletes it.
pub(crate) struct Sink {
    name: String,
    hasher: Sha256,
    writer: Writer,
}

/// The half of a [`Sink`] that writes.
pub(crate) struct Writer {
    target: PathBuf,
    file: AtomicFile,
    written: u64,
    sent_to_disk: u64,
}

impl Writer {
    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.file.file().write_all(bytes).map_err(Error::writing(&self.target))?;
        self.written += bytes.len() as u64;
        if self.written - self.sent_to_disk >= WRITEBACK_BYTES {
            self.start_writeback();
        }
        Ok(())
    }

    /// Keeps the disk busy while the rest is encoded, so that the final fsync has little left to wait for.
    fn start_writeback(&mut self) {
        // This starts writing what is dirty and drops what is clean, so that an output larger than memory
        // does not push the source out of the page cache. Only a hint: fsync reports any real failure.
        #[cfg(target_os = "linux")]
        {
            let from = self.sent_to_disk.saturating_sub(WRITEBACK_LAG);
            rustix::fs::fadvise(self.file.file(), from, None, rustix::fs::Advice::DontNeed).ok();
        }
        self.sent_to_disk = self.written;
    }
}

impl Sink {
    /// The file waits in `folder` under a name of its own, which starts with `prefix`, so no other run can write to it.
    pub fn create(name: &str, target: PathBuf, folder: &Path, prefix: &str) -> Result<Self, Error> {
        let file = AtomicFile::create_in(folder, prefix, PARTIAL).map_err(Error::writing(&target))?;
        let writer = Writer { target, file, written: 0, sent_to_disk: 0 };
        Ok(Self { name: name.to_owned(), hasher: Sha256::new(), writer })
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.hasher.update(bytes);
        self.writer.write(bytes)
    }

    /// Writes indented JSON as it is made, since a manifest's text would take as much memory as the plan.
    pub fn write_json(&mut self, document: &impl Serialize) -> Result<(), Error> {
        let mut text = BufWriter::with_capacity(CHUNK_BYTES, SinkStream(self));
        let written = serde_json::to_writer_pretty(&mut text, document).map_err(io::Error::from);
        let written = written.and_then(|()| text.write_all(b"\n")).and_then(|()| text.flush());
        // Dropping the buffer would try a failed write again.
        let (SinkStream(sink), _) = text.into_parts();
        written.map_err(|error| error.downcast().unwrap_or_else(Error::writing(&sink.writer.target)))
    }

    /// For hashing on one thread and writing on another. Both halves must be given the same bytes.
    pub fn halves(&mut self) -> (&mut Sha256, &mut Writer) {
        (&mut self.hasher, &mut self.writer)
    }

    /// Syncs the file and gives it its name.
    pub fn finish(self) -> Result<FileRecord, Error> {
        let (record, _) = self.finish_stamped()?;
        Ok(record)
    }

    /// [`Self::finish`], with the stamp that the file has for as long as it is the one that was hashed.
    pub fn finish_stamped(self) -> Result<(FileRecord, Stamp), Error> {
        let Writer { target, file, written, .. } = self.writer;
        let committed = file.commit(&target).map_err(Error::writing(&target))?;
        let metadata = committed.metadata().map_err(Error::writing(&target))?;
        let sha256 = hex::encode(self.hasher.finalize());
        let record = FileRecord { name: self.name, bytes: written, sha256, source_digest: None };
        Ok((record, Stamp::of(&metadata)))
    }
}

struct SinkStream<'a>(&'a mut Sink);

impl Write for SinkStream<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.write(bytes).map(|()| bytes.len()).map_err(io::Error::other)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Passes a file's content on, a chunk at a time.
pub(crate) fn read_chunks<E>(
    mut file: impl Read,
    on_error: impl Fn(io::Error) -> E,
    mut each: impl FnMut(&[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let mut chunk = vec![0; CHUNK_BYTES];
    while let read @ 1.. = file.read(&mut chunk).map_err(&on_error)? {
        each(&chunk[..read])?;
    }
    Ok(())
}

/// A file's SHA-256, as `sha256sum` prints it.
pub fn hash_file(file: impl Read) -> io::Result<String> {
    let mut hasher = Sha256::new();
    let update = |chunk: &[u8]| {
        hasher.update(chunk);
        Ok(())
    };
    read_chunks(file, |error| error, update)?;
    Ok(hex::encode(hasher.finalize()))
}
