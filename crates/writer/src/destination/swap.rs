//! Puts a finished candidate in the place of a folder's checkpoint, so that a kill at any step loses neither.
//!
//! Where the file system can, the two folders change places in one step. The candidate first gets a hard link to every
//! file that is to stay, so the path always leads to one whole checkpoint with the user's files beside it.
//!
//! NFS cannot do that, and no mount point can move. There the files are linked in one by one, the config last. For that
//! moment the folder does not load, and the candidate is whole.
//!
//! Either way a journal is written first, and [`recover`] finishes what it describes.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use super::occupant::{Replacement, spare_name};
use super::versions::Versions;
use crate::Error;
use crate::folder::{Folder, INNER_CANDIDATE, KEY_FILES, STATE, unless_absent};
use narrowcast_checkpoint::sync_folder;

/// In the old folder, wherever that is, from just before the exchange.
const RETIRING: &str = ".narrowcast/retiring";
/// In a folder whose files are being replaced one by one.
const INSTALLING: &str = ".narrowcast/installing";

#[derive(Serialize, Deserialize)]
struct Journal {
    old_files: BTreeSet<String>,
    new_files: BTreeSet<String>,
}

/// `versions` are those of the candidate's own files. Its folder is gone afterwards.
pub(super) fn replace(
    home: &Folder,
    candidate: &Folder,
    versions: &Versions,
    replacement: &Replacement,
) -> Result<(), Error> {
    for (name, spare) in &replacement.renamed {
        let path = home.inside(name)?;
        fs::rename(&path, home.path.join(spare)).map_err(Error::writing(&path))?;
    }
    let journal = Journal { old_files: replacement.removed.iter().cloned().collect(), new_files: versions.names() };
    versions.check(candidate)?;
    remove_other_files(candidate, &journal.new_files)?;
    if can_move(home, candidate) && link_staying_files(home, candidate, &journal.old_files).is_ok() {
        home.write_checked(RETIRING, &journal)?;
        versions.check(candidate)?;
        if exchange(&home.path, &candidate.path).is_ok() {
            if let Err(error) = versions.check_moved(home) {
                // It changed in the last instant, and the old checkpoint is still whole.
                exchange(&home.path, &candidate.path).map_err(Error::writing(&home.path))?;
                return Err(error);
            }
            let parent = home.path.parent().expect("a folder that has moved has a parent");
            sync_folder(parent).map_err(Error::writing(parent))?;
            return dissolve(candidate, home, &journal);
        }
        home.remove_file(RETIRING)?;
    }
    home.write_checked(INSTALLING, &journal)?;
    install(home, candidate, &journal)?;
    versions.check_moved(home)
}

/// Finishes a replacement that was past its point of no return, and forgets one that was not.
pub(super) fn recover(home: &Folder, candidate: &Folder) -> Result<(), Error> {
    if let Some(journal) = candidate.read_checked(RETIRING) {
        dissolve(candidate, home, &journal)
    } else if let Some(journal) = home.read_checked(INSTALLING) {
        install(home, candidate, &journal)
    } else if candidate.has(RETIRING) {
        let problem = "holds the checkpoint that was replaced. Take what you need from it, and delete it";
        Err(Error::folder(&candidate.path, problem))
    } else if candidate.is_unused() {
        remove_folder(&candidate.path)
    } else if home.has(RETIRING) {
        home.remove_file(RETIRING)
    } else {
        Ok(())
    }
}

pub(super) fn remove_folder(path: &Path) -> Result<(), Error> {
    unless_absent(fs::remove_dir_all(path)).map_err(Error::writing(path))
}

/// Moving the working directory would leave the user's shell in a folder that is then deleted.
fn can_move(home: &Folder, candidate: &Folder) -> bool {
    let is_in_use = std::env::current_dir().is_ok_and(|current| current.starts_with(&home.path));
    !is_in_use && !candidate.path.starts_with(&home.path)
}

#[cfg(any(target_os = "linux", target_os = "macos"))]
fn exchange(first: &Path, second: &Path) -> io::Result<()> {
    use rustix::fs::{CWD, RenameFlags, renameat_with};
    Ok(renameat_with(CWD, first, CWD, second, RenameFlags::EXCHANGE)?)
}

#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn exchange(_: &Path, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

/// Everything in a folder but its working state, with its name there. Links are not followed.
fn contents(folder: &Folder, folders_last: bool) -> impl Iterator<Item = io::Result<(String, DirEntry)>> {
    let walk = WalkDir::new(&folder.path).min_depth(1).contents_first(folders_last).into_iter();
    let named = walk.map(|entry| {
        let entry = entry?;
        let name = entry.path().strip_prefix(&folder.path).expect("the walk stays inside").display().to_string();
        Ok((name, entry))
    });
    let is_state = |name: &str| [STATE, INNER_CANDIDATE].iter().any(|state| Path::new(name).starts_with(state));
    named.filter(move |entry| !entry.as_ref().is_ok_and(|(name, _)| is_state(name)))
}

/// The same entry's path in another folder. Its name need not be UTF-8.
fn counterpart(entry: &DirEntry, from: &Folder, to: &Folder) -> std::path::PathBuf {
    to.path.join(entry.path().strip_prefix(&from.path).expect("the walk stays inside"))
}

fn is_same_file(first: &Path, second: &Path) -> bool {
    let identity = |path: &Path| path.symlink_metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(first).is_some() && identity(first) == identity(second)
}

/// A killed replacement leaves links to the user's files in the candidate, and those may be out of date.
fn remove_other_files(candidate: &Folder, own_files: &BTreeSet<String>) -> Result<(), Error> {
    let mut entries = contents(candidate, true);
    let removal = entries.try_for_each(|entry| match entry? {
        (_, entry) if entry.file_type().is_dir() => fs::remove_dir(entry.path()).or(Ok(())),
        (name, _) if own_files.contains(&name) => Ok(()),
        (_, entry) => fs::remove_file(entry.path()),
    });
    removal.map_err(Error::writing(&candidate.path))?;
    candidate.clear_state()
}

fn link_staying_files(home: &Folder, candidate: &Folder, old_files: &BTreeSet<String>) -> io::Result<()> {
    let device = home.path.metadata()?.dev();
    let mirror_folder = |original: &Path, copy: &Path| {
        let original = original.metadata()?;
        if original.dev() != device {
            return Err(io::ErrorKind::CrossesDevices.into());
        }
        fs::create_dir_all(copy)?;
        // Only root may give a folder away.
        std::os::unix::fs::chown(copy, Some(original.uid()), Some(original.gid())).ok();
        fs::set_permissions(copy, original.permissions())
    };
    mirror_folder(&home.path, &candidate.path)?;
    let mut staying = Vec::new();
    for entry in contents(home, false) {
        let (name, entry) = entry?;
        let copy = counterpart(&entry, home, candidate);
        if entry.file_type().is_dir() {
            mirror_folder(entry.path(), &copy)?;
            staying.push((name, copy));
        } else if !old_files.contains(&name) {
            fs::hard_link(entry.path(), copy)?;
        }
    }
    for (name, copy) in staying.into_iter().rev() {
        // A folder that held only files of the old checkpoint goes with them.
        let held_old_files = old_files.iter().any(|file| Path::new(file).starts_with(&name));
        if !(held_old_files && fs::remove_dir(&copy).is_ok()) {
            sync_folder(&copy)?;
        }
    }
    sync_folder(&candidate.path)
}

/// Empties the old folder after the exchange. It deletes only the old checkpoint, and links to files that `home` has.
fn dissolve(old: &Folder, home: &Folder, journal: &Journal) -> Result<(), Error> {
    journal.old_files.iter().try_for_each(|name| old.remove_file(name))?;
    let mut entries = contents(old, true);
    let removal = entries.try_for_each(|entry| {
        let (name, entry) = entry?;
        let mut kept = counterpart(&entry, old, home);
        if entry.file_type().is_dir() {
            return fs::remove_dir(entry.path());
        } else if is_same_file(entry.path(), &kept) {
            return fs::remove_file(entry.path());
        }
        // It was written while the links were being made.
        if kept.symlink_metadata().is_ok() {
            kept = home.path.join(spare_name(home, &name));
        }
        fs::create_dir_all(kept.parent().expect("a joined path has a parent"))?;
        fs::rename(entry.path(), kept)
    });
    removal.map_err(Error::writing(&old.path))?;
    remove_folder(&old.path)
}

/// Every step can be repeated.
fn install(home: &Folder, candidate: &Folder, journal: &Journal) -> Result<(), Error> {
    let is_waiting =
        |name: &str| candidate.has(name) && !is_same_file(&candidate.path.join(name), &home.path.join(name));
    let (keys, others): (Vec<_>, Vec<_>) =
        journal.new_files.iter().map(String::as_str).partition(|name| KEY_FILES.contains(name));
    let put = |name: &str| {
        home.remove_file(name)?;
        let target = home.inside(name)?;
        let original = candidate.path.join(name);
        fs::create_dir_all(target.parent().expect("a joined path has a parent"))
            .and_then(|()| fs::hard_link(&original, &target).or_else(|_| fs::rename(&original, &target)))
            .map_err(Error::writing(&target))
    };
    let sync = || sync_folder(&home.path).map_err(Error::writing(&home.path));
    if keys.iter().any(|name| is_waiting(name)) {
        KEY_FILES.into_iter().try_for_each(|name| home.remove_file(name))?;
        sync()?;
        journal.old_files.difference(&journal.new_files).try_for_each(|name| home.remove_file(name))?;
        others.into_iter().filter(|name| is_waiting(name)).try_for_each(put)?;
        sync()?;
        keys.into_iter().try_for_each(put)?;
        sync()?;
    }
    remove_folder(&candidate.path)?;
    home.clear_state()
}
