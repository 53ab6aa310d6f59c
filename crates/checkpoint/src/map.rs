//! Maps one span at a time. Mapped pages count as resident memory, and dropping the map releases them.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Deref;

use memmap2::MmapOptions;

/// Bytes of a file, in memory until dropped.
pub struct Mapped(Box<dyn AsRef<[u8]> + Send + Sync>);

impl Mapped {
    pub(crate) fn new(file: &File, offset: u64, len: usize) -> io::Result<Self> {
        // SAFETY: the store opened the file at the size that its header describes, so the span lies inside it. Should
        // another process write to it, `Store::check_unchanged` fails before anything that was read is trusted.
        let pages = unsafe { MmapOptions::new().offset(offset).len(len).populate().map(file) }?;
        Ok(Self(Box::new(pages)))
    }

    /// Bytes that were downloaded or assembled, and so have no file to map.
    pub(crate) fn owned(bytes: Vec<u8>) -> Self {
        Self(Box::new(bytes))
    }
}

impl Deref for Mapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}
