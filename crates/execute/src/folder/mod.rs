//! The output folder: its lock, its working state, and the files that may be replaced in it.

mod place;

use std::fs::{self, File, TryLockError};
use std::io::{BufReader, ErrorKind};
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{CONFIG, GROUPED, MANIFEST};
pub use place::{Space, check_apart};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sink::{Sink, sync_folder};
use crate::{Error, FileRecord};

/// Holds receipts and partial files until the conversion has finished.
const STATE: &str = ".narrowcast";
pub(crate) const IDENTITY: &str = ".narrowcast/run.json";
/// What a file system or a file manager puts in any folder.
const LITTER: [&str; 3] = [STATE, "lost+found", ".DS_Store"];

pub(crate) fn state_name(name: &str) -> String {
    format!("{STATE}/{name}")
}

pub(crate) fn receipt_name(shard: &str) -> String {
    state_name(&format!("{shard}.receipt"))
}

/// An output folder that no other conversion is using.
pub(crate) struct Folder {
    pub path: PathBuf,
    created: bool,
    _lock: File,
}

impl Folder {
    pub fn claim(path: &Path) -> Result<Self, Error> {
        let created = !path.exists();
        if !created && !path.is_dir() {
            return Err(Error::folder(path, "is a file. Name a folder for the output"));
        }
        let lock = fs::create_dir_all(path).and_then(|()| File::open(path)).map_err(Error::writing(path))?;
        // Some network file systems have no locks; that is no reason to stop.
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(Error::folder(
                path,
                "another conversion is writing here. Wait for it, or choose another folder",
            ));
        }
        Ok(Self { path: path.to_owned(), created, _lock: lock })
    }

    /// The names at the top of the folder, sorted.
    pub fn entries(&self) -> Result<Vec<String>, Error> {
        let name = |entry: std::io::Result<fs::DirEntry>| Ok(entry?.file_name().to_string_lossy().into_owned());
        let names: std::io::Result<Vec<_>> = fs::read_dir(&self.path).and_then(|entries| entries.map(name).collect());
        let mut names = names.map_err(Error::writing(&self.path))?;
        names.retain(|name| !LITTER.contains(&name.as_str()));
        names.sort();
        Ok(names)
    }

    /// `None` if the file is absent or is not such a document.
    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_reader(BufReader::new(File::open(self.path.join(name)).ok()?)).ok()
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
            (self.inside(name)?, self.inside(&format!("{STATE}/{}.partial", name.replace('/', "%")))?);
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
        for name in [CONFIG, GROUPED].into_iter().chain(names).chain([MANIFEST]) {
            let path = self.inside(name)?;
            match fs::remove_file(&path) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(Error::writing(&path)(error)),
                // A subfolder goes with its last file.
                _ => _ = path.parent().filter(|_| name.contains('/')).map(fs::remove_dir),
            }
        }
        sync_folder(&self.path).map_err(Error::writing(&self.path))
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
