//! A folder that is written to: its lock, its working state, and files that appear whole or not at all.

pub(crate) mod place;

use std::fs::{self, File, TryLockError};
use std::io::{self, BufReader, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{CONFIG, GROUPED, MANIFEST, Stamp, UNVERIFIED, is_read_by_loaders};
pub use place::{Space, check_apart};
use serde::Serialize;
use serde::de::DeserializeOwned;
use twox_hash::XxHash3_64;

use crate::sink::{PARTIAL, Sink, hash_file, read_chunks};
use crate::{Error, FileRecord, Part};
use narrowcast_checkpoint::sync_folder;

/// Holds receipts and partial files until the conversion has finished.
pub(crate) const STATE: &str = ".narrowcast";
/// Holds a folder's replacement, if that cannot be built beside it.
pub(crate) const INNER_CANDIDATE: &str = ".narrowcast-new";
pub(crate) const IDENTITY: &str = ".narrowcast/run.json";
/// The names of the files that an unfinished conversion may have written.
pub(crate) const PLANNED_FILES: &str = ".narrowcast/files.json";
/// A folder with one of these opens as a checkpoint, so they are written last and removed first.
pub(crate) const KEY_FILES: [&str; 2] = [CONFIG, GROUPED];
/// What a file system or a file manager puts in any folder, and what a run keeps there meanwhile.
const LITTER: [&str; 5] = [STATE, INNER_CANDIDATE, UNVERIFIED, "lost+found", ".DS_Store"];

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
        // The run that held the lock may have put another folder at this path before it let go.
        let inodes = [lock.metadata(), path.metadata()].map(|folder| folder.ok().map(|folder| folder.ino()));
        if inodes[0] != inodes[1] {
            check_lock(path, Err(TryLockError::WouldBlock))?;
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
    pub fn has_key_file(&self) -> bool {
        KEY_FILES.iter().any(|name| self.has(name))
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
        let opened =
            (self.size_of(&file.name) == Some(file.bytes) && path.is_file()).then(|| File::open(path).ok())??;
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

    pub fn create(&self, name: &str) -> Result<Sink, Error> {
        let target = self.inside(name)?;
        let state = self.path.join(STATE);
        self.inside(&state_name(PARTIAL))?;
        for folder in [target.parent().expect("a joined path has a parent"), &state] {
            fs::create_dir_all(folder).map_err(Error::writing(folder))?;
        }
        Sink::create(name, target, &state, &format!("{}.", self.tag))
    }

    /// Removes what killed runs had half written. A part leaves that of other parts.
    pub fn remove_partial_files(&self) -> Result<(), Error> {
        let is_own = |name: &String| self.tag.is_empty() || name.starts_with(&format!("{}.", self.tag));
        let mut partial = self.state_entries().into_iter().filter(|name| name.ends_with(PARTIAL) && is_own(name));
        partial.try_for_each(|name| self.remove_file(&state_name(&name)))
    }

    /// Gives this folder a file of another one. Shards are linked, which takes no room. The rest is copied, since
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
        self.write(name, &(serde_json::to_string_pretty(document).expect("our documents have string keys") + "\n"))
    }

    /// Writes working state that a later run will trust, after a line with its digest.
    pub fn write_checked(&self, name: &str, document: &impl Serialize) -> Result<(), Error> {
        let document = serde_json::to_string(document).expect("our documents have string keys");
        self.write(name, &format!("{}\n{document}", digest_of(&document))).map(drop)
    }

    /// Removes files, the config first, so that the folder stops loading before it stops being whole.
    pub fn remove<'a>(&self, names: impl IntoIterator<Item = &'a str>) -> Result<(), Error> {
        let others = names.into_iter().filter(|name| *name != MANIFEST);
        KEY_FILES.into_iter().chain(others).chain([MANIFEST]).try_for_each(|name| self.remove_file(name))?;
        sync_folder(&self.path).map_err(Error::writing(&self.path))
    }

    pub fn remove_file(&self, name: &str) -> Result<(), Error> {
        let path = self.inside(name)?;
        unless_absent(fs::remove_file(&path)).map_err(Error::writing(&path))?;
        // A subfolder goes with its last file, unless other parts may be about to use it.
        if self.tag.is_empty() {
            path.ancestors().skip(1).take(name.matches('/').count()).try_for_each(fs::remove_dir).ok();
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
        Err(TryLockError::WouldBlock) => {
            Err(Error::folder(folder, "another conversion is writing here. Wait for it, or choose another folder"))
        }
        _ => Ok(()),
    }
}
