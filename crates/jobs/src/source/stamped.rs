//! Notices a file that has changed since it was listed or hashed.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;

use narrowcast_checkpoint::{Error, Stamp};

/// Opens a file, provided that it still has this stamp.
pub(super) fn open_version(path: &Path, stamp: Stamp) -> Result<File, Error> {
    let changed = || Error::Changed { file: path.display().to_string() };
    let file = match File::open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound && stamp != Stamp::default() => return Err(changed()),
        opened => opened.map_err(Error::reading(path))?,
    };
    let found = Stamp::of(&file.metadata().map_err(Error::reading(path))?);
    if found == stamp { Ok(file) } else { Err(changed()) }
}
