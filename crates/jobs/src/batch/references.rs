//! The source's side of a verification, saved once for each version of a source and each text.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use narrowcast_writer::hash_file;

use crate::Error;

/// Enough of a SHA-256 to tell damage.
const HASH_DIGITS: usize = 32;

/// The reference for a text. `folder` holds those of one source, and `save` writes a new one.
///
/// A file's name ends in its own hash, so that a damaged one is made again instead of judging a checkpoint.
pub(super) fn find_or_save(
    folder: &Path,
    source_version: &str,
    text_digest: &str,
    save: impl FnOnce(&Path) -> Result<(), Error>,
) -> Result<PathBuf, Error> {
    let current = folder.join(source_version);
    if !current.exists() {
        // Those of the source's earlier versions can never be used again.
        fs::remove_dir_all(folder).ok();
        fs::create_dir_all(&current).map_err(narrowcast_writer::Error::writing(&current))?;
    }
    let hashed_name = |file: &Path| {
        let hash = File::open(file).and_then(hash_file).map_err(narrowcast_checkpoint::Error::reading(file))?;
        Ok::<_, Error>(current.join(format!("{text_digest}-{}.safetensors", &hash[..HASH_DIGITS])))
    };
    let entries = fs::read_dir(&current).map_err(narrowcast_checkpoint::Error::reading(&current))?;
    for entry in entries.flatten().filter(|entry| entry.file_name().to_string_lossy().starts_with(text_digest)) {
        if hashed_name(&entry.path()).is_ok_and(|name| name == entry.path()) {
            return Ok(entry.path());
        }
        fs::remove_file(entry.path()).ok();
    }
    let fresh = current.join(format!("{text_digest}.safetensors"));
    save(&fresh)?;
    let named = hashed_name(&fresh)?;
    fs::rename(&fresh, &named).map_err(narrowcast_writer::Error::writing(&named))?;
    Ok(named)
}
