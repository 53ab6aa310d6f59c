//! The output folder, from the claim on it until it holds the new checkpoint.
//!
//! An empty folder is written in place. One that holds anything else keeps it until a *candidate*, a hidden folder
//! beside it, is whole. `occupant` says what may then be removed, and `swap` does it. `gated` adds what a batch needs,
//! whose checkpoints must also pass their gate first.

mod gated;
mod occupant;
mod swap;
mod versions;

use std::fs;
use std::path::{Path, PathBuf};

pub use gated::Judged;
use narrowcast_checkpoint::{MANIFEST, UNVERIFIED};
pub use occupant::Replacement;
pub(crate) use occupant::{Occupant, holds_codes, read_json};

use self::versions::Versions;
use crate::folder::place::resolve;
use crate::folder::{Folder, INNER_CANDIDATE};
use crate::{Error, Manifest, Part};

/// Where a conversion goes. Its locks last as long as it does.
pub struct Destination {
    /// As the user gave it.
    path: PathBuf,
    /// Whether the folder takes only a checkpoint that has passed its gate.
    pub(crate) is_gated: bool,
    home: Option<Folder>,
    /// What `home` held when it was found fit to replace.
    occupant: Option<Occupant>,
    working: Working,
}

/// Where the job's checkpoint is.
enum Working {
    Home,
    Candidate(Folder),
    /// A candidate that missed its gate.
    Failed(Folder),
}

impl Destination {
    /// Touches nothing until a job is prepared for it.
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), is_gated: false, home: None, occupant: None, working: Working::Home }
    }

    /// The output folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder in which the job's checkpoint is, or is being built.
    pub fn working_path(&self) -> &Path {
        match &self.working {
            Working::Home => &self.path,
            Working::Candidate(folder) | Working::Failed(folder) => &folder.path,
        }
    }

    /// Where a candidate is built, unless the folder's parent is on another file system or cannot be written to.
    pub fn candidate_path(&self) -> Result<PathBuf, Error> {
        let home = resolve(&self.path)?;
        let mut name = std::ffi::OsString::from(".");
        name.extend([home.file_name().unwrap_or_default(), ".narrowcast".as_ref()]);
        Ok(home.with_file_name(name))
    }

    /// Names a candidate that has not taken the folder, since it is hidden and may be large.
    pub fn leftover_warning(&self) -> Option<String> {
        let leftover = self.leftover()?;
        Some(format!(
            "{} holds a replacement that did not finish. Run its command again, or delete it",
            leftover.display()
        ))
    }

    /// The candidate that an earlier run has left, if there is one.
    fn leftover(&self) -> Option<PathBuf> {
        let places = [resolve(&self.path).ok()?.join(INNER_CANDIDATE), self.candidate_path().ok()?];
        places.into_iter().find(|path| path.symlink_metadata().is_ok_and(|folder| folder.is_dir()))
    }

    /// Locks the folder, and finishes a replacement that was interrupted.
    pub(crate) fn claim(&mut self, part: Option<Part>) -> Result<&Folder, Error> {
        let home = Folder::claim(&self.path, part)?;
        if part.is_none() {
            let candidate = self.leftover().map_or_else(|| self.candidate_path(), Ok)?;
            swap::recover(&Folder::view(&resolve(&self.path)?), &Folder::view(&candidate))?;
        }
        Ok(self.home.insert(home))
    }

    pub(crate) fn home(&self) -> &Folder {
        self.home.as_ref().expect("the folder is claimed before it is used")
    }

    pub(crate) fn working(&self) -> &Folder {
        match &self.working {
            Working::Home => self.home(),
            Working::Candidate(folder) | Working::Failed(folder) => folder,
        }
    }

    pub(crate) fn lock_part(&mut self) -> Result<(), Error> {
        self.home.as_mut().expect("the folder is claimed before it is used").lock_part()
    }

    /// Records what the folder holds, which the caller has found fit to replace.
    pub(crate) fn accept(&mut self, occupant: Occupant) {
        self.occupant = Some(occupant);
    }

    /// Makes the candidate the working folder, with whatever an earlier run left in it.
    pub(crate) fn open_candidate(&mut self) -> Result<&Folder, Error> {
        let path = match self.leftover() {
            Some(path) => path,
            None => {
                // It can be swapped in from wherever it can be moved to. Made inside, it also inherits the group and ACLs.
                let inside = resolve(&self.path)?.join(INNER_CANDIDATE);
                fs::create_dir(&inside).map_err(Error::writing(&inside))?;
                let beside = self.candidate_path()?;
                if fs::rename(&inside, &beside).is_ok() { beside } else { inside }
            }
        };
        self.working = Working::Candidate(Folder::claim(&path, None)?);
        Ok(self.working())
    }

    /// Starts again with an empty candidate.
    pub(crate) fn clear_candidate(&mut self) -> Result<&Folder, Error> {
        self.discard_candidate()?;
        self.open_candidate()?;
        self.mark_unverified()?;
        Ok(self.working())
    }

    fn discard_candidate(&mut self) -> Result<(), Error> {
        self.leftover().map_or(Ok(()), |path| swap::remove_folder(&path))?;
        self.working = Working::Home;
        Ok(())
    }

    fn mark_unverified(&self) -> Result<(), Error> {
        if self.is_gated {
            self.working().write(UNVERIFIED, "A batch has not yet verified this checkpoint. Do not release it.\n")?;
        }
        Ok(())
    }

    fn is_in_candidate(&self) -> bool {
        matches!(self.working, Working::Candidate(_))
    }

    /// Puts the finished checkpoint of this manifest in the folder, unless it was written there.
    pub fn commit(&mut self, manifest: &Manifest) -> Result<Replacement, Error> {
        if !self.is_in_candidate() {
            return Ok(Replacement::default());
        }
        let names = manifest.files.iter().map(|file| file.name.as_str()).chain([MANIFEST]);
        self.swap_in(&Versions::as_they_are(self.working(), names)?)
    }

    fn swap_in(&mut self, versions: &Versions) -> Result<Replacement, Error> {
        let home = Folder::view(&resolve(&self.path)?);
        let occupant = Occupant::of(&home)?;
        if !self.occupant.as_ref().is_some_and(|earlier| occupant.is_same_as(earlier)) {
            let problem =
                "was written to while its replacement was being built. Look at it, then run the command again";
            return Err(Error::folder(&self.path, problem));
        }
        let replacement = occupant.replacement(&home, &versions.names());
        swap::replace(&home, self.working(), versions, &replacement)?;
        if let Working::Candidate(candidate) = std::mem::replace(&mut self.working, Working::Home) {
            // After an exchange, the candidate's lock is the one on the output folder.
            self.home.as_mut().expect("the folder is claimed").keep_locks_of(candidate);
        }
        Ok(replacement)
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        // A candidate that nothing came of, so that the folder around it can go too.
        if self.is_in_candidate() && self.working().is_unused() {
            self.discard_candidate().ok();
        }
    }
}
