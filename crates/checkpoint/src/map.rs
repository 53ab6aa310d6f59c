//! Maps one span at a time. Mapped pages count as resident memory, and dropping the map releases them.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::path::Path;

use memmap2::MmapOptions;

/// Bytes of a file, in memory until dropped.
pub struct Mapped(Box<dyn AsRef<[u8]> + Send + Sync>);

impl Mapped {
    pub(crate) fn new(path: &Path, offset: u64, len: usize) -> io::Result<Self> {
        let file = File::open(path)?;
        if file.metadata()?.len() < offset + len as u64 {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the file has shrunk since its header was read"));
        }
        // SAFETY: the span lies inside the file, and `Store` requires that files do not change while in use.
        unsafe { MmapOptions::new().offset(offset).len(len).populate().map(&file) }.map(|pages| Self(Box::new(pages)))
    }

    pub(crate) fn assembled(bytes: Vec<u8>) -> Self {
        Self(Box::new(bytes))
    }
}

impl Deref for Mapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}
