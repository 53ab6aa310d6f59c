//! The file that holds the blocks for which no memory is left.

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rayon::prelude::*;

use crate::Error;

/// It has no name, so no kill can leave it behind. The operating system writes it back and reads it ahead meanwhile.
pub(super) struct ScratchFile {
    file: File,
    folder: PathBuf,
}

impl ScratchFile {
    pub fn create(folder: &Path) -> Result<Self, Error> {
        let file = fs::create_dir_all(folder).and_then(|()| tempfile::tempfile_in(folder));
        Ok(Self { file: file.map_err(Error::scratch(folder))?, folder: folder.to_owned() })
    }

    /// The bytes of some spans, one after another. They are read side by side, which an SSD needs for its speed.
    pub fn read(&self, spans: &[Range<usize>]) -> Result<Vec<u8>, Error> {
        let mut bytes = vec![0; spans.iter().map(Range::len).sum()];
        let mut rest = bytes.as_mut_slice();
        let cut = |span: &Range<usize>| rest.split_off_mut(..span.len()).expect("the bytes are as long as the spans");
        let parts = Vec::from_iter(spans.iter().map(cut));
        let outcome = parts
            .into_par_iter()
            .zip(spans)
            .try_for_each(|(part, span)| self.file.read_exact_at(part, span.start as u64));
        outcome.map_err(Error::scratch(&self.folder))?;
        Ok(bytes)
    }

    /// The reverse of [`Self::read`].
    pub fn write(&self, spans: &[Range<usize>], mut bytes: &[u8]) -> Result<(), Error> {
        for span in spans {
            let (part, rest) = bytes.split_at(span.len());
            self.file.write_all_at(part, span.start as u64).map_err(Error::scratch(&self.folder))?;
            bytes = rest;
        }
        Ok(())
    }
}
