//! Writes a file so that it appears under its name only when it is whole and on disk.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use tempfile::NamedTempFile;

/// Starts the name of a temporary file beside its target.
const HIDDEN_PREFIX: &str = ".narrowcast-";
/// So much of the target's name follows. With four bytes for each, the whole stays within a file system's limit.
const NAME_CHARACTERS: usize = 56;
/// Far longer than lies between creating a file and locking it.
const TIME_TO_LOCK: Duration = Duration::from_secs(1);
/// Longer than a live run leaves its file untouched, while it takes a large model through its layers.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);
/// As `File::create` has them, before the umask. A temporary file would otherwise be its owner's alone.
const USUAL_PERMISSIONS: u32 = 0o666;

/// A file under a temporary name of its own, which no other run can write to. Dropping it unfinished deletes it.
pub struct AtomicFile(NamedTempFile);

impl AtomicFile {
    /// Creates the file in `folder`, which must be on the file system of its final place.
    pub fn create_in(folder: &Path, prefix: &str, suffix: &str) -> io::Result<Self> {
        let permissions = Permissions::from_mode(USUAL_PERMISSIONS);
        tempfile::Builder::new().prefix(prefix).suffix(suffix).permissions(permissions).tempfile_in(folder).map(Self)
    }

    /// Creates a hidden file in the folder of `target`, which is made if need be. Those that killed runs left for the
    /// same target are removed.
    pub fn create_beside(target: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder_of(target))?;
        let name = target.file_name().unwrap_or_default().to_string_lossy();
        let prefix = format!("{HIDDEN_PREFIX}{}.", String::from_iter(name.chars().take(NAME_CHARACTERS)));
        let file = Self::create_in(folder_of(target), &prefix, "")?;
        // The lock tells other runs that the file is alive. Where locks do nothing, only a file's age tells.
        let locks_work = file.file().try_lock().is_ok() && !is_unlocked(file.path());
        remove_abandoned(folder_of(target), &prefix, locks_work);
        Ok(file)
    }

    /// Replaces `target` with these bytes, whole or not at all.
    pub fn write(target: &Path, bytes: &[u8]) -> io::Result<()> {
        let file = Self::create_beside(target)?;
        file.file().write_all(bytes)?;
        file.commit(target).map(drop)
    }

    /// Leaves the file in place if it is dropped unfinished, so that a later run can continue it.
    pub fn kept_if_unfinished(mut self) -> Self {
        self.0.disable_cleanup(true);
        self
    }

    /// The open file.
    pub fn file(&self) -> &File {
        self.0.as_file()
    }

    /// Its temporary name.
    pub fn path(&self) -> &Path {
        self.0.path()
    }

    /// Renames the file to `target`, and replaces any file of that name.
    pub fn commit(self, target: &Path) -> io::Result<File> {
        self.file().sync_all()?;
        let file = self.0.persist(target)?;
        sync_folder(folder_of(target))?;
        Ok(file)
    }

    /// [`Self::commit`], except that it fails if the name is taken.
    pub fn commit_as_new(self, target: &Path) -> io::Result<File> {
        self.file().sync_all()?;
        match self.0.persist_noclobber(target) {
            // Object stores can neither link nor rename without replacing.
            Err(refusal) if refusal.error.kind() != ErrorKind::AlreadyExists && !target.exists() => {
                Self(refusal.file).commit(target)
            }
            persisted => Ok(persisted?),
        }
    }
}

fn remove_abandoned(folder: &Path, prefix: &str, locks_work: bool) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_ours = entry.file_name().to_string_lossy().strip_prefix(prefix).is_some_and(|rest| !rest.contains('.'));
        let Some(found) = is_ours.then(|| entry.metadata().ok()).flatten().filter(fs::Metadata::is_file) else {
            continue;
        };
        let idle = found.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default();
        // An empty file may be about to be locked.
        let is_dead = locks_work && (found.len() > 0 || idle > TIME_TO_LOCK) && is_unlocked(&entry.path());
        if is_dead || idle > ABANDONED_AFTER {
            fs::remove_file(entry.path()).ok();
        }
    }
}

fn is_unlocked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| file.try_lock().is_ok())
}

/// The free space of the file system that holds a path. `None` if it reports no size, as object stores do.
pub fn free_bytes(path: &Path) -> Option<u64> {
    let disk = rustix::fs::statvfs(path).ok()?;
    (disk.f_blocks > 0).then(|| disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// The folder that holds a file, which is `.` for a bare name.
pub fn folder_of(file: &Path) -> &Path {
    file.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."))
}

/// Makes a rename or a removal durable, on the file systems that can.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    match File::open(folder)?.sync_all() {
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        result => result,
    }
}
