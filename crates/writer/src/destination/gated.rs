//! A batch's folder, which only ever takes a checkpoint that has passed its gate.

use std::fs;
use std::path::{Path, PathBuf};

use narrowcast_checkpoint::{CARD, FAILED, MANIFEST, UNVERIFIED};

use super::stamps::FileStamps;
use super::{Destination, Occupant, Replacement, Working};
use crate::folder::Folder;
use crate::{Error, Manifest, Verification};

/// A candidate whose every file had the hash in its manifest when its verification began.
pub struct Submission {
    manifest: Manifest,
    stamps: FileStamps,
}

impl Submission {
    /// Writes the verdict into the candidate, and returns the stamps of its files as they then are.
    fn record_verdict(
        self,
        candidate: &Folder,
        verification: &mut Verification,
        revise: impl FnOnce(&str, &Verification) -> String,
    ) -> Result<FileStamps, Error> {
        let card_path = candidate.path.join(CARD);
        let card = fs::read_to_string(&card_path).map_err(Error::writing(&card_path))?;
        let Self { mut manifest, mut stamps } = self;
        stamps.check(candidate)?;
        verification.checkpoint_sha256 = Some(manifest.checkpoint_sha256());
        // At every moment the manifest is true of the files that it lists, so a killed run only verifies again.
        manifest.files.retain(|file| file.name != CARD);
        candidate.write_json(MANIFEST, &manifest)?;
        if !verification.passed {
            let failures = verification.failures.join("\n");
            let notice = format!("This checkpoint FAILED verification. Do not release it.\n\n{failures}\n");
            manifest.files.retain(|file| file.name != FAILED);
            manifest.files.push(candidate.write(FAILED, &notice)?);
        }
        let card_file = candidate.write(CARD, &revise(&card, verification))?;
        manifest.files.push(card_file.clone());
        manifest.verification = Some(verification.clone());
        let manifest_file = candidate.write_json(MANIFEST, &manifest)?;
        stamps.add(candidate, &[card_file, manifest_file])?;
        candidate.clear_state()?;
        candidate.remove_file(UNVERIFIED)?;
        Ok(stamps)
    }
}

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
            Working::Output => verification.passed && !self.output().has(UNVERIFIED),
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
        let earlier_verdict = manifest.verification.take();
        if earlier_verdict.is_some_and(|verdict| !verdict.passed) {
            manifest.files.retain(|file| file.name != FAILED);
        }
        let mut files = manifest.files.clone();
        files.push(candidate.write_json(MANIFEST, &manifest)?);
        let mut stamps = FileStamps::default();
        stamps.add(candidate, &files)?;
        Ok(Submission { manifest, stamps })
    }

    /// Records a verdict in the manifest, in the card as `revise` has it and, for a failure, in a file of its own. A
    /// checkpoint that passed then takes the folder. One that failed is kept beside it, in [`Self::working_path`].
    pub fn conclude(
        &mut self,
        submission: Submission,
        verification: &mut Verification,
        revise: impl FnOnce(&str, &Verification) -> String,
    ) -> Result<Replacement, Error> {
        let stamps = submission.record_verdict(self.working(), verification, revise)?;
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
