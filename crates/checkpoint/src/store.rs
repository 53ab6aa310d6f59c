//! Where a checkpoint's files are.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use walkdir::WalkDir;

use crate::{CONFIG, Error, GROUPED, json};

const MAX_FILES: usize = 100_000;
const MAX_WHOLE_BYTES: u64 = 256 << 20;

/// A model's files, by their `/`-separated names. They must not change while in use.
pub trait Store: Sync {
    /// The folder or repository, as messages should name it.
    fn name(&self) -> &str;

    /// Every file and its size.
    fn files(&self) -> &BTreeMap<String, u64>;

    /// The file on this machine. A remote store blocks until it has arrived.
    fn path(&self, file: &str) -> Result<PathBuf, Error>;

    /// Up to `len` bytes from the start of a file. A remote store need not fetch the rest.
    fn read_start(&self, file: &str, len: usize) -> Result<Vec<u8>, Error>;

    /// A hash of the file's content, where the store knows one without reading it.
    fn known_hash(&self, file: &str) -> Option<&str>;

    /// A file, as messages should name it.
    fn describe(&self, file: &str) -> String {
        format!("{}/{file}", self.name().trim_end_matches('/'))
    }
}

/// One of a model's small files, which the store must have.
pub fn read_whole(store: &dyn Store, file: &str) -> Result<Vec<u8>, Error> {
    if store.files()[file] > MAX_WHOLE_BYTES {
        let problem = format!("is over the limit of {MAX_WHOLE_BYTES} bytes. Restore the original");
        return Err(Error::invalid(store.describe(file), problem));
    }
    let path = store.path(file)?;
    let bytes = std::fs::read(&path).map_err(Error::reading(&path))?;
    refuse_lfs_pointer(store, file, &bytes)?;
    Ok(bytes)
}

/// [`read_whole`], parsed.
pub fn read_json<T: DeserializeOwned>(store: &dyn Store, file: &str) -> Result<T, Error> {
    json::parse(&read_whole(store, file)?).map_err(|error| {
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

/// Up to `len` bytes from the start of a file on this machine.
pub fn read_start(path: &Path, len: usize) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(len as u64).read_to_end(&mut bytes)).map_err(Error::reading(path))?;
    Ok(bytes)
}

/// The files of a folder and their sizes. Links are followed, and hidden folders are not entered.
pub fn list_folder(root: &Path) -> Result<BTreeMap<String, u64>, Error> {
    let name = root.display().to_string();
    if !root.metadata().map_err(Error::reading(root))?.is_dir() {
        let advice = match root.extension().and_then(|ending| ending.to_str()) {
            Some("gguf") => "GGUF cannot be converted: pass the folder of the original safetensors model",
            _ => "Pass the folder that holds config.json and the safetensors shards",
        };
        return Err(Error::invalid(name, format!("is a file, not a folder. {advice}")));
    }
    // Without a config this is no checkpoint, and its top level is enough to say what it is.
    let depth = if [CONFIG, GROUPED].iter().any(|file| root.join(file).exists()) { usize::MAX } else { 1 };
    let walk = WalkDir::new(root).min_depth(1).max_depth(depth).follow_links(true).into_iter();
    let hidden = |entry: &walkdir::DirEntry| entry.file_name().as_encoded_bytes().starts_with(b".");
    let mut files = BTreeMap::new();
    for entry in walk.filter_entry(|entry| !(entry.file_type().is_dir() && hidden(entry))) {
        let (path, size) = match entry {
            Ok(entry) if entry.file_type().is_file() => {
                let size = entry.path().metadata().map_err(Error::reading(entry.path()))?.len();
                (entry.into_path(), size)
            }
            Ok(_) => continue,
            Err(error) if error.loop_ancestor().is_some() => continue,
            // A broken link is an error only if its file turns out to be needed.
            Err(error) => match error.path() {
                Some(path) if path.is_symlink() => (path.to_owned(), 0),
                path => {
                    let file = path.unwrap_or(root).display().to_string();
                    return Err(Error::Read { file, cause: error.into() });
                }
            },
        };
        let Some(file) = path.strip_prefix(root).ok().and_then(Path::to_str) else {
            return Err(Error::invalid(path.display().to_string(), "has a name that is not UTF-8. Rename it"));
        };
        files.insert(file.to_owned(), size);
        if files.len() > MAX_FILES {
            return Err(Error::invalid(name, format!("holds over {MAX_FILES} files. Give the model its own folder")));
        }
    }
    Ok(files)
}
