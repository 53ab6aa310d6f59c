//! A folder that is written to: its lock, its working state, and files that appear whole or not at all.

pub(crate) mod names;
pub(crate) mod place;

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{MANIFEST, Stamp, is_read_by_loaders, sync_folder};
use serde::Serialize;
use serde::de::DeserializeOwned;
use twox_hash::XxHash3_64;

use self::names::{CONFIG_FILES, IDENTITY, IGNORED, STATE, state_name};
pub use self::place::{Sources, Space, check_apart};
use crate::sink::{PARTIAL, Sink, hash_file, read_chunks};
use crate::{Error, FileRecord, Part};

/// The names at the top of a folder, sorted, apart from those that are [`IGNORED`].
fn names_in(folder: &Path) -> io::Result<Vec<String>> {
    let mut names = Vec::new();
    for entry in fs::read_dir(folder)? {
        let name = entry?.file_name().to_string_lossy().into_owned();
        if !IGNORED.contains(&name.as_str()) {
            names.push(name);
        }
    }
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
    let first = names_in(folder).ok()?.into_iter().next();
    if is_ours { None } else { first }
}

/// An output folder that no other conversion is using. The parts of one share it.
pub(crate) struct Folder {
    pub path: PathBuf,
    /// Whether this run made the folder, and so removes it again if it stays empty.
    created: bool,
    /// Sets a part's partial files apart from those of other parts. It is empty for a whole run.
    tag: String,
    locks: Vec<File>,
}

impl Folder {
    /// Creates the folder if need be, and locks it. Parts share the lock.
    pub fn claim(path: &Path, part: Option<Part>) -> Result<Self, Error> {
        let created = !path.exists();
        if !created && !path.is_dir() {
            return Err(Error::folder(path, "is a file. Name a folder for the output"));
        }
        let lock = fs::create_dir_all(path).and_then(|()| File::open(path)).map_err(Error::writing(path))?;
        let attempt = if part.is_some() { lock.try_lock_shared() } else { lock.try_lock() };
        check_lock(path, attempt)?;
        // The run that held the lock may have put another folder at this path before it let go.
        let locked_inode = lock.metadata().ok().map(|folder| folder.ino());
        let current_inode = path.metadata().ok().map(|folder| folder.ino());
        if locked_inode != current_inode {
            return Err(Error::busy(path));
        }
        let tag = part.map(Part::tag).unwrap_or_default();
        Ok(Self { path: path.to_owned(), created: created && part.is_none(), tag, locks: vec![lock] })
    }

    /// A folder to look at, without a claim on it.
    pub fn view(path: &Path) -> Self {
        Self { path: path.to_owned(), created: false, tag: String::new(), locks: Vec::new() }
    }

    pub fn keep_locks_of(&mut self, mut other: Self) {
        self.locks.append(&mut other.locks);
    }

    /// Whether it holds no file, and no conversion has begun in it.
    pub fn is_unused(&self) -> bool {
        !self.has(IDENTITY) && self.entries().is_ok_and(|entries| entries.is_empty())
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

    /// The files here that a loader would take for parts of the checkpoint.
    pub fn loader_files(&self) -> Result<Vec<String>, Error> {
        let mut names = self.entries()?;
        for folder in names.clone().into_iter().filter(|name| self.path.join(name).is_dir()) {
            let inner = names_in(&self.path.join(&folder)).unwrap_or_default();
            names.extend(inner.into_iter().map(|name| format!("{folder}/{name}")));
        }
        names.retain(|name| is_read_by_loaders(name) && !self.path.join(name).is_dir());
        Ok(names)
    }

    /// Whether it opens as a checkpoint.
    pub fn has_config_file(&self) -> bool {
        CONFIG_FILES.iter().any(|name| self.has(name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.size_of(name).is_some()
    }

    pub fn state_entries(&self) -> Vec<String> {
        names_in(&self.path.join(STATE)).unwrap_or_default()
    }

    /// Whether a file is as it was written.
    pub fn holds(&self, file: &FileRecord) -> bool {
        self.stamp_if_sound(file).is_some()
    }

    /// The stamp that a file had when it was found to be as it was written.
    pub fn stamp_if_sound(&self, file: &FileRecord) -> Option<Stamp> {
        let path = self.path.join(&file.name);
        if self.size_of(&file.name) != Some(file.bytes) || !path.is_file() {
            return None;
        }
        let opened = File::open(path).ok()?;
        let stamp = Stamp::of(&opened.metadata().ok()?);
        (hash_file(opened).ok()? == file.sha256).then_some(stamp)
    }

    pub fn stamp(&self, name: &str) -> Option<Stamp> {
        Stamp::at(&self.path.join(name))
    }

    pub fn read<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        read_document(&self.path.join(name))
    }

    /// What [`Self::write_checked`] wrote. `None` if it is absent or damaged.
    pub fn read_checked<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        let text = fs::read_to_string(self.path.join(name)).ok()?;
        let (digest, document) = text.split_once('\n')?;
        serde_json::from_str(document).ok().filter(|_| digest == digest_of(document))
    }

    pub fn size_of(&self, name: &str) -> Option<u64> {
        self.path.join(name).symlink_metadata().ok().map(|file| file.len())
    }

    /// The path of a file, provided that no link or `..` leads it out of the folder.
    pub fn inside(&self, name: &str) -> Result<PathBuf, Error> {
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

    /// Starts a file. It waits in the working state, and gets its name only when the sink is finished.
    pub fn create(&self, name: &str) -> Result<Sink, Error> {
        let target = self.inside(name)?;
        let state = self.path.join(STATE);
        // The working state must not lead out of the folder either.
        self.inside(&state_name(PARTIAL))?;
        for folder in [target.parent().expect("a joined path has a parent"), &state] {
            fs::create_dir_all(folder).map_err(Error::writing(folder))?;
        }
        Sink::create(name, target, &state, &self.partial_prefix())
    }

    fn partial_prefix(&self) -> String {
        format!("{}.", self.tag)
    }

    fn is_shared_by_parts(&self) -> bool {
        !self.tag.is_empty()
    }

    /// Removes what killed runs had half written. A part leaves that of other parts.
    pub fn remove_partial_files(&self) -> Result<(), Error> {
        for name in self.state_entries() {
            let is_own = !self.is_shared_by_parts() || name.starts_with(&self.partial_prefix());
            if is_own && name.ends_with(PARTIAL) {
                self.remove_file(&state_name(&name))?;
            }
        }
        Ok(())
    }

    /// Gives this folder a file of another one. Shards are linked, which takes no disk space. The rest is copied, since
    /// people edit it in place.
    pub fn adopt(&self, from: &Self, name: &str) -> Result<(), Error> {
        let original = from.inside(name)?;
        self.remove_file(name)?;
        let mut sink = self.create(name)?;
        if name.ends_with(".safetensors") && fs::hard_link(&original, self.path.join(name)).is_ok() {
            return Ok(());
        }
        let unreadable = |cause| narrowcast_checkpoint::Error::reading(&original)(cause).into();
        read_chunks(File::open(&original).map_err(unreadable)?, unreadable, |chunk| sink.write(chunk))?;
        sink.finish().map(drop)
    }

    pub fn write(&self, name: &str, text: &str) -> Result<FileRecord, Error> {
        let mut sink = self.create(name)?;
        sink.write(text.as_bytes())?;
        sink.finish()
    }

    pub fn write_json(&self, name: &str, document: &impl Serialize) -> Result<FileRecord, Error> {
        let mut sink = self.create(name)?;
        sink.write_json(document)?;
        sink.finish()
    }

    /// Writes working state that a later run will trust, after a line with its digest.
    pub fn write_checked(&self, name: &str, document: &impl Serialize) -> Result<(), Error> {
        let text = serde_json::to_string(document).expect("our documents have string keys");
        let mut sink = self.create(name)?;
        sink.write(format!("{}\n", digest_of(&text)).as_bytes())?;
        sink.write(text.as_bytes())?;
        sink.finish().map(drop)
    }

    /// Removes files, the config first, so that the folder stops loading before it stops being whole.
    pub fn remove<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<(), Error> {
        for name in CONFIG_FILES {
            self.remove_file(name)?;
        }
        for name in names.into_iter().filter(|name| *name != MANIFEST) {
            self.remove_file(name)?;
        }
        // The manifest goes last, since it says whose the other files are.
        self.remove_file(MANIFEST)?;
        sync_folder(&self.path).map_err(Error::writing(&self.path))
    }

    pub fn remove_file(&self, name: &str) -> Result<(), Error> {
        let path = self.inside(name)?;
        unless_absent(fs::remove_file(&path)).map_err(Error::writing(&path))?;
        // A subfolder goes with its last file, unless other parts may be about to use it.
        if !self.is_shared_by_parts() {
            let depth = name.matches('/').count();
            for subfolder in path.ancestors().skip(1).take(depth) {
                if fs::remove_dir(subfolder).is_err() {
                    break;
                }
            }
        }
        Ok(())
    }

    pub fn clear_state(&self) -> Result<(), Error> {
        let state = self.path.join(STATE);
        unless_absent(fs::remove_dir_all(&state)).map_err(Error::writing(&state))
    }
}

/// To remove what is not there is no error.
pub(crate) fn unless_absent(removal: io::Result<()>) -> io::Result<()> {
    removal.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

fn digest_of(text: &str) -> String {
    format!("{:016x}", XxHash3_64::oneshot(text.as_bytes()))
}

impl Drop for Folder {
    fn drop(&mut self) {
        if self.created {
            // Succeeds only if nothing came of the run.
            fs::remove_dir(&self.path).ok();
        }
    }
}

/// Some network file systems have no locks. A job also checks, before it finishes, that its files are still its own.
fn check_lock(folder: &Path, attempt: Result<(), TryLockError>) -> Result<(), Error> {
    match attempt {
        Err(TryLockError::WouldBlock) => Err(Error::busy(folder)),
        _ => Ok(()),
    }
}
