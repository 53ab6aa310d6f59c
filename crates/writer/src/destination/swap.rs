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
use std::path::{Path, PathBuf};
use std::{fs, io};

use narrowcast_checkpoint::sync_folder;
use serde::{Deserialize, Serialize};
use walkdir::{DirEntry, WalkDir};

use super::occupant::{Replacement, spare_name};
use super::stamps::FileStamps;
use crate::Error;
use crate::folder::names::{CONFIG_FILES, INNER_CANDIDATE, STATE};
use crate::folder::{Folder, unless_absent};

/// The journal of an exchange. It is written into the old folder just before, and moves with it.
const RETIRING: &str = ".narrowcast/retiring";
/// The journal in a folder whose files are being replaced one by one.
const INSTALLING: &str = ".narrowcast/installing";

#[derive(Serialize, Deserialize)]
struct Journal {
    old_files: BTreeSet<String>,
    new_files: BTreeSet<String>,
}

/// `stamps` are those of the candidate's own files. Its folder is gone afterwards.
pub(super) fn replace(
    output: &Folder,
    candidate: &Folder,
    stamps: &FileStamps,
    replacement: &Replacement,
) -> Result<(), Error> {
    for (name, spare) in &replacement.renamed {
        let path = output.inside(name)?;
        fs::rename(&path, output.path.join(spare)).map_err(Error::writing(&path))?;
    }
    let journal = Journal { old_files: replacement.removed.iter().cloned().collect(), new_files: stamps.names() };
    stamps.check(candidate)?;
    remove_other_files(candidate, &journal.new_files)?;
    if can_move(output, candidate) && link_staying_files(output, candidate, &journal.old_files).is_ok() {
        output.write_checked(RETIRING, &journal)?;
        stamps.check(candidate)?;
        if exchange(&output.path, &candidate.path).is_ok() {
            if let Err(error) = stamps.check_moved(output) {
                // It changed in the last instant, and the old checkpoint is still whole.
                exchange(&output.path, &candidate.path).map_err(Error::writing(&output.path))?;
                return Err(error);
            }
            let parent = output.path.parent().expect("a folder that has moved has a parent");
            sync_folder(parent).map_err(Error::writing(parent))?;
            return remove_old_folder(candidate, output, &journal);
        }
        output.remove_file(RETIRING)?;
    }
    output.write_checked(INSTALLING, &journal)?;
    install(output, candidate, &journal)?;
    stamps.check_moved(output)
}

/// Finishes a replacement that was past its point of no return, and forgets one that was not.
pub(super) fn recover(output: &Folder, candidate: &Folder) -> Result<(), Error> {
    if let Some(journal) = candidate.read_checked(RETIRING) {
        remove_old_folder(candidate, output, &journal)
    } else if let Some(journal) = output.read_checked(INSTALLING) {
        install(output, candidate, &journal)
    } else if candidate.has(RETIRING) {
        let problem = "holds the checkpoint that was replaced. Take what you need from it, and delete it";
        Err(Error::folder(&candidate.path, problem))
    } else if candidate.is_unused() {
        remove_folder(&candidate.path)
    } else if output.has(RETIRING) {
        output.remove_file(RETIRING)
    } else {
        Ok(())
    }
}

pub(super) fn remove_folder(path: &Path) -> Result<(), Error> {
    unless_absent(fs::remove_dir_all(path)).map_err(Error::writing(path))
}

/// Moving the working directory would leave the user's shell in a folder that is then deleted.
fn can_move(output: &Folder, candidate: &Folder) -> bool {
    let is_in_use = std::env::current_dir().is_ok_and(|current| current.starts_with(&output.path));
    !is_in_use && !candidate.path.starts_with(&output.path)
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

/// When a walk visits a folder, relative to what the folder holds.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    FoldersFirst,
    FoldersLast,
}

/// Everything in a folder but its working state, with its name there. Links are not followed.
fn contents(folder: &Folder, order: Order) -> impl Iterator<Item = io::Result<(String, DirEntry)>> {
    let walk = WalkDir::new(&folder.path).min_depth(1).contents_first(order == Order::FoldersLast);
    walk.into_iter().filter_map(|visited| {
        let entry = match visited {
            Ok(entry) => entry,
            Err(error) => return Some(Err(error.into())),
        };
        let relative = entry.path().strip_prefix(&folder.path).expect("the walk stays inside");
        if relative.starts_with(STATE) || relative.starts_with(INNER_CANDIDATE) {
            return None;
        }
        Some(Ok((relative.display().to_string(), entry)))
    })
}

/// The same entry's path in another folder. Its name need not be UTF-8.
fn counterpart(entry: &DirEntry, from: &Folder, to: &Folder) -> PathBuf {
    to.path.join(entry.path().strip_prefix(&from.path).expect("the walk stays inside"))
}

fn is_same_file(first: &Path, second: &Path) -> bool {
    let identity = |path: &Path| path.symlink_metadata().ok().map(|file| (file.dev(), file.ino()));
    identity(first).is_some() && identity(first) == identity(second)
}

/// A killed replacement leaves links to the user's files in the candidate, and those may be out of date.
fn remove_other_files(candidate: &Folder, own_files: &BTreeSet<String>) -> Result<(), Error> {
    let unwritable = Error::writing(&candidate.path);
    for visited in contents(candidate, Order::FoldersLast) {
        let (name, entry) = visited.map_err(&unwritable)?;
        if entry.file_type().is_dir() {
            // This fails for a folder that holds some of the candidate's own files, which is to stay.
            fs::remove_dir(entry.path()).ok();
        } else if !own_files.contains(&name) {
            fs::remove_file(entry.path()).map_err(&unwritable)?;
        }
    }
    candidate.clear_state()
}

/// Gives `copy` the owner and permissions of `original`, which must be on `device` for hard links to work.
fn mirror_folder(original: &Path, copy: &Path, device: u64) -> io::Result<()> {
    let metadata = original.metadata()?;
    if metadata.dev() != device {
        return Err(io::ErrorKind::CrossesDevices.into());
    }
    fs::create_dir_all(copy)?;
    // Only root may give a folder away.
    std::os::unix::fs::chown(copy, Some(metadata.uid()), Some(metadata.gid())).ok();
    fs::set_permissions(copy, metadata.permissions())
}

/// Gives the candidate a hard link to every file of the output folder that is no part of the old checkpoint.
fn link_staying_files(output: &Folder, candidate: &Folder, old_files: &BTreeSet<String>) -> io::Result<()> {
    let device = output.path.metadata()?.dev();
    mirror_folder(&output.path, &candidate.path, device)?;
    let mut subfolders = Vec::new();
    for visited in contents(output, Order::FoldersFirst) {
        let (name, entry) = visited?;
        let copy = counterpart(&entry, output, candidate);
        if entry.file_type().is_dir() {
            mirror_folder(entry.path(), &copy, device)?;
            subfolders.push((name, copy));
        } else if !old_files.contains(&name) {
            fs::hard_link(entry.path(), copy)?;
        }
    }
    for (name, copy) in subfolders.into_iter().rev() {
        // A folder that held only files of the old checkpoint goes with them.
        let held_old_files = old_files.iter().any(|file| Path::new(file).starts_with(&name));
        let is_removed = held_old_files && fs::remove_dir(&copy).is_ok();
        if !is_removed {
            sync_folder(&copy)?;
        }
    }
    sync_folder(&candidate.path)
}

/// Empties the old folder after the exchange. It deletes only the old checkpoint, and links to files that `output` has.
fn remove_old_folder(old: &Folder, output: &Folder, journal: &Journal) -> Result<(), Error> {
    for name in &journal.old_files {
        old.remove_file(name)?;
    }
    let unwritable = Error::writing(&old.path);
    for visited in contents(old, Order::FoldersLast) {
        let (name, entry) = visited.map_err(&unwritable)?;
        remove_or_move_over(&name, &entry, old, output).map_err(&unwritable)?;
    }
    remove_folder(&old.path)
}

/// Takes an entry out of the old folder, without losing a file that the output folder lacks.
fn remove_or_move_over(name: &str, entry: &DirEntry, old: &Folder, output: &Folder) -> io::Result<()> {
    if entry.file_type().is_dir() {
        return fs::remove_dir(entry.path());
    }
    let mut kept = counterpart(entry, old, output);
    if is_same_file(entry.path(), &kept) {
        return fs::remove_file(entry.path());
    }
    // It was written while the links were being made.
    if kept.symlink_metadata().is_ok() {
        kept = output.path.join(spare_name(output, name));
    }
    fs::create_dir_all(kept.parent().expect("a joined path has a parent"))?;
    fs::rename(entry.path(), kept)
}

/// Replaces the files one by one, the config last. Every step can be repeated.
fn install(output: &Folder, candidate: &Folder, journal: &Journal) -> Result<(), Error> {
    let is_waiting =
        |name: &str| candidate.has(name) && !is_same_file(&candidate.path.join(name), &output.path.join(name));
    let sync = || sync_folder(&output.path).map_err(Error::writing(&output.path));
    let (configs, others): (Vec<_>, Vec<_>) =
        journal.new_files.iter().map(String::as_str).partition(|name| CONFIG_FILES.contains(name));
    if configs.iter().any(|name| is_waiting(name)) {
        for name in CONFIG_FILES {
            output.remove_file(name)?;
        }
        sync()?;
        for name in journal.old_files.difference(&journal.new_files) {
            output.remove_file(name)?;
        }
        for name in others {
            if is_waiting(name) {
                install_file(output, candidate, name)?;
            }
        }
        sync()?;
        for name in configs {
            install_file(output, candidate, name)?;
        }
        sync()?;
    }
    remove_folder(&candidate.path)?;
    output.clear_state()
}

/// Links a file in, which leaves the candidate whole. If it cannot be linked, it is moved.
fn install_file(output: &Folder, candidate: &Folder, name: &str) -> Result<(), Error> {
    output.remove_file(name)?;
    let target = output.inside(name)?;
    let original = candidate.path.join(name);
    fs::create_dir_all(target.parent().expect("a joined path has a parent")).map_err(Error::writing(&target))?;
    if fs::hard_link(&original, &target).is_err() {
        fs::rename(&original, &target).map_err(Error::writing(&target))?;
    }
    Ok(())
}
