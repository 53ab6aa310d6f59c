//! The output folder, from the claim on it until it holds the new checkpoint.
//!
//! An empty folder is written in place. One that holds anything else keeps it until a *candidate*, a hidden folder
//! beside it, is whole. `occupant` says what may then be removed, and `swap` does it. `gated` adds what a batch needs,
//! whose checkpoints must also pass their gate first, and `verdict` writes the outcome of that into a checkpoint.

mod gated;
mod occupant;
mod stamps;
mod swap;
mod verdict;

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{CARD, MANIFEST, UNVERIFIED};

pub(crate) use self::occupant::Occupant;
pub use self::occupant::Replacement;
use self::stamps::FileStamps;
pub use self::verdict::{Recording, Submission};
use crate::card::edits::{carry_over, read_card};
use crate::folder::Folder;
use crate::folder::names::INNER_CANDIDATE;
use crate::folder::place::resolve;
use crate::{Card, Error, Manifest, Part, statement};

/// Where a conversion goes. Its locks last as long as it does.
pub struct Destination {
    /// As the user gave it.
    path: PathBuf,
    /// Whether the folder takes only a checkpoint that has passed its gate.
    pub(crate) is_gated: bool,
    /// The output folder, once it is locked.
    output: Option<Folder>,
    /// What `output` held when it was found fit to replace.
    occupant: Option<Occupant>,
    working: Working,
}

/// Where the job's checkpoint is.
enum Working {
    Output,
    Candidate(Folder),
    /// A candidate that missed its gate.
    Failed(Folder),
}

impl Destination {
    /// Touches nothing until a job is prepared for it.
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), is_gated: false, output: None, occupant: None, working: Working::Output }
    }

    /// The output folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The folder in which the job's checkpoint is, or is being built.
    pub fn working_path(&self) -> &Path {
        match &self.working {
            Working::Output => &self.path,
            Working::Candidate(folder) | Working::Failed(folder) => &folder.path,
        }
    }

    /// Where a candidate is built, unless the folder's parent is on another file system or cannot be written to.
    pub fn candidate_path(&self) -> Result<PathBuf, Error> {
        let output = resolve(&self.path)?;
        let mut name = OsString::from(".");
        name.push(output.file_name().unwrap_or_default());
        name.push(".narrowcast");
        Ok(output.with_file_name(name))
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
        let output = Folder::claim(&self.path, part)?;
        if part.is_none() {
            let candidate = match self.leftover() {
                Some(path) => path,
                None => self.candidate_path()?,
            };
            swap::recover(&Folder::view(&resolve(&self.path)?), &Folder::view(&candidate))?;
        }
        Ok(self.output.insert(output))
    }

    pub(crate) fn output(&self) -> &Folder {
        self.output.as_ref().expect("the folder is claimed before it is used")
    }

    pub(crate) fn working(&self) -> &Folder {
        match &self.working {
            Working::Output => self.output(),
            Working::Candidate(folder) | Working::Failed(folder) => folder,
        }
    }

    pub(crate) fn lock_part(&mut self) -> Result<(), Error> {
        self.output.as_mut().expect("the folder is claimed before it is used").lock_part()
    }

    /// Records what the folder holds, which the caller has found fit to replace.
    pub(crate) fn accept(&mut self, occupant: Occupant) {
        self.occupant = Some(occupant);
    }

    /// Makes the candidate the working folder, with whatever an earlier run left in it.
    pub(crate) fn open_candidate(&mut self) -> Result<&Folder, Error> {
        let path = match self.leftover() {
            Some(path) => path,
            None => self.create_candidate()?,
        };
        self.working = Working::Candidate(Folder::claim(&path, None)?);
        Ok(self.working())
    }

    /// Makes the candidate inside the output folder, so that it inherits the group and ACLs, and then tries to move it
    /// out. If it can be moved there, it can also be swapped in from there.
    fn create_candidate(&self) -> Result<PathBuf, Error> {
        let inside = resolve(&self.path)?.join(INNER_CANDIDATE);
        fs::create_dir(&inside).map_err(Error::writing(&inside))?;
        let beside = self.candidate_path()?;
        let has_moved = fs::rename(&inside, &beside).is_ok();
        Ok(if has_moved { beside } else { inside })
    }

    /// Starts again with an empty candidate.
    pub(crate) fn clear_candidate(&mut self) -> Result<&Folder, Error> {
        self.discard_candidate()?;
        self.open_candidate()?;
        self.mark_unverified()?;
        Ok(self.working())
    }

    fn discard_candidate(&mut self) -> Result<(), Error> {
        if let Some(path) = self.leftover() {
            swap::remove_folder(&path)?;
        }
        self.working = Working::Output;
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

    /// Records what a rerun has learnt of a finished checkpoint: edits to its card, and its source's hashes. Says
    /// whether its statement has changed with that.
    pub fn amend(&mut self, manifest: &Manifest) -> Result<bool, Error> {
        // A failed candidate must still look edited, or a batch would delete it with the edits.
        if matches!(self.working, Working::Failed(_)) {
            return Ok(false);
        }
        let folder = self.working();
        let is_current = |written: Manifest| written.files == manifest.files && written.source == manifest.source;
        let has_changed = !folder.read(MANIFEST).is_some_and(is_current);
        if has_changed {
            folder.write_json(MANIFEST, manifest)?;
        }
        let has_new_statement = statement::refresh(folder, manifest)?;
        if has_changed || has_new_statement {
            folder.clear_state()?;
            if !self.is_in_candidate() {
                self.occupant = Some(Occupant::of(self.output())?);
            }
        }
        Ok(has_new_statement)
    }

    /// Gives a candidate's card the publisher's edits to the one that it replaces, and says whether it has changed.
    fn carry_edits_over(&self, card: &mut Card) -> Result<bool, Error> {
        carry_over(self.output(), self.occupant.as_ref().and_then(|occupant| occupant.manifest.as_ref()), card)
    }

    /// Puts the finished checkpoint of this manifest in the folder, unless it was written there.
    pub fn commit(&mut self, manifest: &mut Manifest) -> Result<Replacement, Error> {
        if !self.is_in_candidate() {
            return Ok(Replacement::default());
        }
        let candidate = self.working();
        let mut card = read_card(candidate)?;
        if self.carry_edits_over(&mut card)? {
            manifest.set_file(candidate.write(CARD, &card.render())?);
            candidate.write_json(MANIFEST, manifest)?;
        }
        let names = manifest.files.iter().map(|file| file.name.as_str()).chain([MANIFEST]);
        let stamps = FileStamps::without_hashing(self.working(), names)?;
        self.swap_in(&stamps)
    }

    fn swap_in(&mut self, stamps: &FileStamps) -> Result<Replacement, Error> {
        let output = Folder::view(&resolve(&self.path)?);
        let occupant = Occupant::of(&output)?;
        if !self.occupant.as_ref().is_some_and(|earlier| occupant.is_same_as(earlier)) {
            let problem =
                "was written to while its replacement was being built. Look at it, then run the command again";
            return Err(Error::folder(&self.path, problem));
        }
        let replacement = occupant.replacement(&output, &stamps.names());
        swap::replace(&output, self.working(), stamps, &replacement)?;
        if let Working::Candidate(candidate) = std::mem::replace(&mut self.working, Working::Output) {
            // After an exchange, the candidate's lock is the one on the output folder.
            self.output.as_mut().expect("the folder is claimed").keep_locks_of(candidate);
        }
        Ok(replacement)
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        // An unused candidate is removed, so that the folder around it can go too.
        if self.is_in_candidate() && self.working().is_unused() {
            self.discard_candidate().ok();
        }
    }
}
