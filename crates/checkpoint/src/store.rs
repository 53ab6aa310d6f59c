//! Where a checkpoint's files are.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;

use serde::de::DeserializeOwned;

use crate::{Error, Skipped, json};

/// The largest file that [`read_whole`] brings into memory.
const MAX_WHOLE_BYTES: u64 = 256 << 20;
/// The largest config or other file of settings. One that lists each of Kimi K2's experts has 4 MiB.
const MAX_SETTINGS_BYTES: u64 = 16 << 20;
/// The most values in one. That config has 70,000.
const MAX_SETTINGS_VALUES: usize = 500_000;

/// A PEFT adapter that a store holds beside its model, to be merged into that.
#[derive(Clone, Debug)]
pub struct AdapterFolder {
    /// Its name, without any local path.
    pub name: String,
    /// The store's name for its config.
    pub config: String,
    /// The store's name for its tensors.
    pub weights: String,
}

impl AdapterFolder {
    /// Both of its files.
    pub fn files(&self) -> [&String; 2] {
        [&self.config, &self.weights]
    }
}

/// One version of a model's files, by their `/`-separated names.
pub trait Store: Sync {
    /// The folder or repository, as messages should name it.
    fn name(&self) -> &str;

    /// Every file and its size.
    fn files(&self) -> &BTreeMap<String, u64>;

    /// Opens a file, unless it has changed since the store was opened or lacks its [`Self::known_hash`]. A remote
    /// store blocks until it has arrived.
    fn open(&self, file: &str) -> Result<File, Error>;

    /// Some bytes of a file, or as many of them as it has, without the cost of downloading or hashing the rest.
    /// [`Self::open`] later fails if the file turns out to start with other bytes.
    fn peek(&self, file: &str, range: Range<u64>) -> Result<Vec<u8>, Error> {
        read_range(&self.open(file)?, range).map_err(self.reading(file))
    }

    /// Fails if any file that has been read has changed. Call it after reading, and before trusting the result.
    fn check_unchanged(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Fails if the job is to stop, as [`Self::open`] then does. It is for long work that reads nothing from here.
    fn check_stop(&self) -> Result<(), Error> {
        Ok(())
    }

    /// Downloads a file again if the cache's copy is damaged, and says whether it did.
    fn repair(&self, _file: &str) -> Result<bool, Error> {
        Ok(false)
    }

    /// A hash of the file's content, where the store knows one without reading it.
    fn known_hash(&self, _file: &str) -> Option<&str> {
        None
    }

    /// Whether opening a file would download it.
    fn is_remote(&self, _file: &str) -> bool {
        false
    }

    /// Whether a file is a link to something that is no part of the model.
    fn leads_outside(&self, _file: &str) -> bool {
        false
    }

    /// What the folder holds beside [`Self::files`].
    fn unlisted(&self) -> &[Skipped] {
        &[]
    }

    /// The adapters among its files, in the order in which they are merged.
    fn adapters(&self) -> &[AdapterFolder] {
        &[]
    }

    /// A file, as messages should name it.
    fn describe(&self, file: &str) -> String {
        format!("{}/{file}", self.name().trim_end_matches('/'))
    }

    /// Wraps an I/O error on a file.
    fn reading<'a>(&'a self, file: &'a str) -> Box<dyn Fn(io::Error) -> Error + 'a> {
        Box::new(move |cause| Error::Read { file: self.describe(file), cause })
    }
}

/// One of a model's small files, which the store must have.
pub fn read_whole(store: &dyn Store, file: &str) -> Result<Vec<u8>, Error> {
    read_up_to(store, file, MAX_WHOLE_BYTES)
}

fn read_up_to(store: &dyn Store, file: &str, limit: u64) -> Result<Vec<u8>, Error> {
    if store.files()[file] > limit {
        return Err(Error::invalid(
            store.describe(file),
            format!("is over the limit of {limit} bytes. Restore the original"),
        ));
    }
    let bytes = read_range(&store.open(file)?, 0..store.files()[file]).map_err(store.reading(file))?;
    refuse_lfs_pointer(store, file, &bytes)?;
    Ok(bytes)
}

/// A config or another file of settings, parsed.
pub fn read_json<T: DeserializeOwned>(store: &dyn Store, file: &str) -> Result<T, Error> {
    parse_file(store, file, &read_settings(store, file)?)
}

/// The text of such a file, if it is small enough to be parsed.
pub(crate) fn read_settings(store: &dyn Store, file: &str) -> Result<Vec<u8>, Error> {
    let bytes = read_up_to(store, file, MAX_SETTINGS_BYTES)?;
    if json::has_more_values_than(&bytes, MAX_SETTINGS_VALUES) {
        let problem = format!("is over the limit of {MAX_SETTINGS_VALUES} values. Restore the original");
        return Err(Error::invalid(store.describe(file), problem));
    }
    Ok(bytes)
}

/// [`read_json`], for a file that has an entry for each tensor or token.
pub fn read_large_json<T: DeserializeOwned>(store: &dyn Store, file: &str) -> Result<T, Error> {
    parse_file(store, file, &read_whole(store, file)?)
}

fn parse_file<T: DeserializeOwned>(store: &dyn Store, file: &str, bytes: &[u8]) -> Result<T, Error> {
    json::parse(bytes).map_err(|error| {
        Error::invalid(store.describe(file), format!("is not valid: {error}. Correct it, or restore the original"))
    })
}

pub(crate) fn refuse_lfs_pointer(store: &dyn Store, file: &str, start: &[u8]) -> Result<(), Error> {
    if start.starts_with(b"version https://git-lfs") {
        return Err(Error::invalid(
            store.describe(file),
            "is a git-lfs pointer, not the file. Run `git lfs pull` there",
        ));
    }
    Ok(())
}

/// Some bytes of a file, or as many of them as it has.
pub fn read_range(mut file: &File, range: Range<u64>) -> io::Result<Vec<u8>> {
    let available = file.metadata()?.len().min(range.end).saturating_sub(range.start);
    let mut bytes = Vec::with_capacity(available as usize);
    file.seek(SeekFrom::Start(range.start))?;
    file.take(available).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// A descriptor of narrowcast's own. Its version is checked first, since another version may have other fields.
pub(crate) fn read_versioned<T: DeserializeOwned>(store: &dyn Store, file: &str, known: u32) -> Result<T, Error> {
    let invalid = |problem: String| Error::invalid(store.describe(file), problem);
    let document: serde_json::Value = read_large_json(store, file)?;
    let version = &document["version"];
    if *version != known {
        return Err(invalid(format!("is of version {version}, and this release reads {known}. Upgrade narrowcast")));
    }
    serde_json::from_value(document).map_err(|error| invalid(format!("is not valid: {error}. Restore the original")))
}
