//! The output folder: its lock, its working state, and the files that may be replaced in it.

mod place;

use std::fs::{self, File, TryLockError};
use std::io::{BufReader, ErrorKind};
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{CONFIG, GROUPED, MANIFEST, UNVERIFIED, is_read_by_loaders};
pub use place::{Space, check_apart};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sink::{Sink, hash_file, sync_folder};
use crate::{Error, FileRecord, Part};

/// Holds receipts and partial files until the conversion has finished.
const STATE: &str = ".narrowcast";
pub(crate) const IDENTITY: &str = ".narrowcast/run.json";
/// What a file system or a file manager puts in any folder, and what a run keeps there meanwhile.
const LITTER: [&str; 4] = [STATE, UNVERIFIED, "lost+found", ".DS_Store"];

pub(crate) fn state_name(name: &str) -> String {
    format!("{STATE}/{name}")
}

pub(crate) fn receipt_name(shard: &str) -> String {
    state_name(&format!("{shard}.receipt"))
}

fn names_in(folder: &Path) -> std::io::Result<Vec<String>> {
    let name = |entry: std::io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
    let mut names = fs::read_dir(folder)?.map(name).collect::<std::io::Result<Vec<_>>>()?;
    names.retain(|name| !LITTER.contains(&name.as_str()));
    names.sort();
    Ok(names)
}

/// JSON that an earlier run wrote. `None` if the file is absent or is not such a document.
pub fn read_document<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_reader(BufReader::new(File::open(path).ok()?)).ok()
}

/// Something in a folder that no conversion has begun.
pub fn foreign_entry(folder: &Path) -> Option<String> {
    let is_ours = [IDENTITY, MANIFEST].iter().any(|name| folder.join(name).exists());
    names_in(folder).ok().filter(|_| !is_ours)?.into_iter().next()
}

/// An output folder that no other conversion is using. The parts of one share it.
pub(crate) struct Folder {
    pub path: PathBuf,
    created: bool,
    /// Sets this run's partial files apart.
    tag: String,
    locks: Vec<File>,
}

impl Folder {
    pub fn claim(path: &Path, part: Option<Part>) -> Result<Self, Error> {
        let created = !path.exists();
        if !created && !path.is_dir() {
            return Err(Error::folder(path, "is a file. Name a folder for the output"));
        }
        let lock = fs::create_dir_all(path).and_then(|()| File::open(path)).map_err(Error::writing(path))?;
        check_lock(path, if part.is_some() { lock.try_lock_shared() } else { lock.try_lock() })?;
        let tag = part.map(Part::tag).unwrap_or_default();
        Ok(Self { path: path.to_owned(), created: created && part.is_none(), tag, locks: vec![lock] })
    }

    /// Keeps a second run of the same part out.
    pub fn lock_part(&mut self) -> Result<(), Error> {
        let file = self.inside(&state_name(&format!("{}.lock", self.tag)))?;
        let lock = fs::create_dir_all(self.path.join(STATE))
            .and_then(|()| File::create(&file))
            .map_err(Error::writing(&file))?;
        check_lock(&self.path, lock.try_lock())?;
        self.locks.push(lock);
        Ok(())
    }

    /// The names at the top of the folder, sorted.
    pub fn entries(&self) -> Result<Vec<String>, Error> {
        names_in(&self.path).map_err(Error::writing(&self.path))
    }

    pub fn is_for_loaders(&self, name: &str) -> bool {
        is_read_by_loaders(name) && !self.path.join(name).is_dir()
    }

    pub fn state_entries(&self) -> Vec<String> {
        names_in(&self.path.join(STATE)).unwrap_or_default()
    }

    /// Whether a file is as it was written.
    pub fn holds(&self, file: &FileRecord) -> bool {
        self.size_of(&file.name) == Some(file.bytes)
            && hash_file(&self.path.join(&file.name)).is_ok_and(|hash| hash == file.sha256)
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        read_document(&self.path.join(name))
    }

    pub fn size_of(&self, name: &str) -> Option<u64> {
        self.path.join(name).symlink_metadata().ok().map(|file| file.len())
    }

    /// The path of a file, provided that no link or `..` leads it out of the folder.
    fn inside(&self, name: &str) -> Result<PathBuf, Error> {
        let path = self.path.join(name);
        let parent = place::resolve(path.parent().expect("a joined path has a parent"))?;
        if !parent.starts_with(place::resolve(&self.path)?) {
            return Err(Error::folder(
                &path,
                "leads out of the output folder. Remove the link, or choose another folder",
            ));
        }
        Ok(path)
    }

    pub fn create(&self, name: &str) -> Result<Sink, Error> {
        let (target, temporary) =
            (self.inside(name)?, self.inside(&format!("{STATE}/{}{}.partial", name.replace('/', "%"), self.tag))?);
        for folder in [&target, &temporary].into_iter().filter_map(|file| file.parent()) {
            fs::create_dir_all(folder).map_err(Error::writing(folder))?;
        }
        Sink::create(name, target, temporary)
    }

    pub fn write(&self, name: &str, text: &str) -> Result<FileRecord, Error> {
        let mut sink = self.create(name)?;
        sink.write(text.as_bytes())?;
        sink.finish()
    }

    pub fn write_json(&self, name: &str, document: &impl Serialize) -> Result<FileRecord, Error> {
        self.write(name, &(serde_json::to_string_pretty(document).expect("our documents have string keys") + "\n"))
    }

    /// Removes files, the config first, so that the folder stops loading before it stops being whole.
    pub fn remove<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<(), Error> {
        [CONFIG, GROUPED].into_iter().chain(names).chain([MANIFEST]).try_for_each(|name| self.remove_file(name))?;
        sync_folder(&self.path).map_err(Error::writing(&self.path))
    }

    pub fn remove_file(&self, name: &str) -> Result<(), Error> {
        let path = self.inside(name)?;
        match fs::remove_file(&path) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(Error::writing(&path)(error)),
            // A subfolder goes with its last file, unless other parts may be about to use it.
            _ => _ = path.parent().filter(|_| name.contains('/') && self.tag.is_empty()).map(fs::remove_dir),
        }
        Ok(())
    }

    /// Has a rerun write a shard again.
    pub fn forget_receipt(&self, shard: &str) {
        self.remove_file(&receipt_name(shard)).ok();
    }

    pub fn clear_state(&self) -> Result<(), Error> {
        let state = self.path.join(STATE);
        match fs::remove_dir_all(&state) {
            Err(error) if error.kind() != ErrorKind::NotFound => Err(Error::writing(&state)(error)),
            _ => Ok(()),
        }
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        if self.created {
            // Succeeds only if nothing came of the run.
            fs::remove_dir(&self.path).ok();
        }
    }
}

/// Some network file systems have no locks; that is no reason to stop.
fn check_lock(folder: &Path, attempt: Result<(), TryLockError>) -> Result<(), Error> {
    match attempt {
        Err(TryLockError::WouldBlock) => {
            Err(Error::folder(folder, "another conversion is writing here. Wait for it, or choose another folder"))
        }
        _ => Ok(()),
    }
}
