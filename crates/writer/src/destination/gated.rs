//! A batch's folder, which only ever takes a checkpoint that has passed its gate.

use std::fs;
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{FAILED, MANIFEST, STATEMENT, UNVERIFIED};

use super::stamps::FileStamps;
use super::verdict::{Revise, withdraw};
use super::{Destination, Occupant, Replacement, Submission, Working};
use crate::card::edits::read_card;
use crate::folder::Folder;
use crate::{Error, Manifest, Verification, statement};

impl Destination {
    /// [`Self::new`], for a folder that [`Self::conclude`] fills.
    pub fn gated(path: &Path) -> Self {
        let mut destination = Self::new(path);
        destination.is_gated = true;
        destination
    }

    /// The names that failed candidates get. A later one is used only if someone has changed the earlier.
    fn failed_paths(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let name = self.path.file_name().unwrap_or_default().display().to_string();
        let path = self.path.clone();
        let suffixes = [String::new()].into_iter().chain((2..).map(|number| format!("-{number}")));
        suffixes.map(move |suffix| path.with_file_name(format!("{name}.failed{suffix}")))
    }

    /// The folders of failed candidates.
    pub(crate) fn failed_folders(&self) -> Vec<Folder> {
        let paths = self.failed_paths().take_while(|path| path.symlink_metadata().is_ok());
        paths.map(|path| Folder::view(&path)).filter(|folder| folder.has(FAILED)).collect()
    }

    /// Takes a failed candidate for the job's checkpoint.
    pub(crate) fn reuse(&mut self, failed: Folder) {
        self.working = Working::Failed(failed);
    }

    /// Whether the checkpoint's verdict is on record where that verdict says it should be.
    pub fn is_concluded(&self, verification: &Verification) -> bool {
        match &self.working {
            Working::Output => verification.passed && !self.output().has(UNVERIFIED) && self.output().has(STATEMENT),
            Working::Failed(_) => !verification.passed,
            Working::Candidate(_) => false,
        }
    }

    /// Readies the job's checkpoint for verification, in [`Self::working_path`]. A release stays as it is meanwhile.
    pub fn submit(&mut self, mut manifest: Manifest) -> Result<Submission, Error> {
        if !self.is_in_candidate() {
            let original = Folder::view(self.working_path());
            let candidate = self.clear_candidate()?;
            for file in &manifest.files {
                candidate.adopt(&original, &file.name)?;
            }
        }
        self.mark_unverified()?;
        let candidate = self.working();
        withdraw(&mut manifest);
        let mut files = manifest.files.clone();
        files.push(candidate.write_json(MANIFEST, &manifest)?);
        let mut stamps = FileStamps::default();
        stamps.add(candidate, &files)?;
        Ok(Submission { manifest, stamps })
    }

    /// Records a verdict in the manifest, in the card as `revise` has it and, for a failure, in a file of its own. A
    /// checkpoint that passed gets a statement, and takes the folder. One that failed is kept beside it, in
    /// [`Self::working_path`].
    pub fn conclude(
        &mut self,
        mut submission: Submission,
        verification: &mut Verification,
        revise: Revise,
    ) -> Result<Replacement, Error> {
        let candidate = self.working();
        let mut card = read_card(candidate)?;
        if verification.passed {
            self.carry_edits_over(&mut card)?;
        }
        let manifest_file = submission.record(candidate, verification, card, revise)?;
        let Submission { manifest, mut stamps } = submission;
        if verification.passed {
            stamps.add(candidate, &[statement::write(candidate, &manifest, &manifest_file.sha256)?])?;
        } else {
            // A run may have been killed after it had passed at another gate.
            candidate.remove_file(STATEMENT)?;
        }
        candidate.clear_state()?;
        candidate.remove_file(UNVERIFIED)?;
        if verification.passed {
            let replacement = self.swap_in(&stamps)?;
            self.remove_failed()?;
            return Ok(replacement);
        }
        self.remove_failed()?;
        let free_path =
            self.failed_paths().find(|path| path.symlink_metadata().is_err()).expect("the names have no end");
        // Within a mount point it cannot move, and stays where it is.
        if fs::rename(self.working_path(), &free_path).is_ok() {
            self.working = Working::Failed(Folder::view(&free_path));
        }
        Ok(Replacement::default())
    }

    /// Removes the candidates that failed earlier, unless someone has changed them.
    fn remove_failed(&self) -> Result<(), Error> {
        for folder in self.failed_folders() {
            let occupant = Occupant::of(&folder)?;
            if occupant.is_as_a_batch_left_it(&folder) {
                folder.remove(occupant.own_files())?;
                fs::remove_dir(&folder.path).ok();
            }
        }
        Ok(())
    }
}
