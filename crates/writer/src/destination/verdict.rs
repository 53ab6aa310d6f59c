//! Writes a verdict into the checkpoint that it is about, provided that this has not changed while it was judged.

use std::path::Path;

use narrowcast_checkpoint::{CARD, FAILED, MANIFEST, UNVERIFIED};

use super::stamps::FileStamps;
use crate::card::edits::{files_with_edited_card, read_card};
use crate::folder::Folder;
use crate::{Card, Error, FileRecord, Manifest, Verification, statement};

/// Gives narrowcast's part of a card with a verdict's figures in it.
pub(super) type Revise = fn(&str, &Verification) -> String;

/// A checkpoint whose every file had the hash in its manifest when its verification began.
pub struct Submission {
    pub(super) manifest: Manifest,
    pub(super) stamps: FileStamps,
}

impl Submission {
    /// Its files.
    pub fn files(&self) -> &[FileRecord] {
        &self.manifest.files
    }

    /// The hash by which a verdict names them.
    pub fn checkpoint_sha256(&self) -> String {
        self.manifest.checkpoint_sha256()
    }

    /// Gives the manifest's file. The stamps are then those of the files as they are afterwards.
    pub(super) fn record(
        &mut self,
        folder: &Folder,
        verification: &mut Verification,
        mut card: Card,
        revise: Revise,
    ) -> Result<FileRecord, Error> {
        let Self { manifest, stamps } = self;
        stamps.check(folder)?;
        verification.checkpoint_sha256 = Some(manifest.checkpoint_sha256());
        // At every moment the manifest is true of the files that it lists, so a killed run only verifies again.
        manifest.files.retain(|file| file.name != CARD);
        folder.write_json(MANIFEST, manifest)?;
        if !verification.passed {
            let failures = verification.failures.join("\n");
            let notice = format!("This checkpoint FAILED verification. Do not release it.\n\n{failures}\n");
            manifest.set_file(folder.write(FAILED, &notice)?);
        }
        card.revise(|section| revise(section, verification));
        if let Some(record) = &mut manifest.card {
            record.section_digest = card.section_digest();
        }
        let card_file = folder.write(CARD, &card.render())?;
        manifest.set_file(card_file.clone());
        manifest.verification = Some(verification.clone());
        let manifest_file = folder.write_json(MANIFEST, manifest)?;
        stamps.add(folder, &[card_file, manifest_file.clone()])?;
        Ok(manifest_file)
    }
}

/// Takes a verdict out of a manifest, with the notice of a failure. One that came from the source stays.
pub(super) fn withdraw(manifest: &mut Manifest) {
    if manifest.verification.take().is_some_and(|verdict| !verdict.passed) {
        manifest.files.retain(|file| file.name != FAILED);
    }
}

/// A finished folder that is to get a verdict where it is. It stays locked meanwhile.
pub struct Recording {
    folder: Folder,
    /// Its checkpoint.
    pub submission: Submission,
}

impl Recording {
    /// Refuses a folder that narrowcast did not write, or whose files are not those of its manifest.
    pub fn begin(path: &Path) -> Result<Self, Error> {
        let refuse = |problem: &str| Err(Error::folder(path, format!("{problem}, or leave --record out")));
        // A link would be that of a snapshot in the Hub's cache.
        if !path.join(MANIFEST).symlink_metadata().is_ok_and(|file| file.is_file()) {
            return refuse("is not a folder that narrowcast has written. Name one as CANDIDATE");
        }
        let folder = Folder::claim(path, None)?;
        let Some(mut manifest) = folder.read::<Manifest>(MANIFEST).filter(|_| !folder.has(UNVERIFIED)) else {
            return refuse("has a damaged manifest, or waits for its batch. Write it again");
        };
        manifest.files = files_with_edited_card(&folder, &manifest);
        withdraw(&mut manifest);
        read_card(&folder)?;
        let mut stamps = FileStamps::without_hashing(&folder, [MANIFEST])?;
        if stamps.add(&folder, &manifest.files).and_then(|()| stamps.check(&folder)).is_err() {
            return refuse("is not as its manifest has it. See what `narrowcast check` finds, and restore that");
        }
        Ok(Self { folder, submission: Submission { manifest, stamps } })
    }

    /// Records the verdict in the manifest, in the card and in any statement. Says whether there was a statement.
    pub fn conclude(mut self, verification: &mut Verification, revise: Revise) -> Result<bool, Error> {
        let folder = &self.folder;
        self.submission.record(folder, verification, read_card(folder)?, revise)?;
        let manifest = &self.submission.manifest;
        if manifest.files.iter().all(|file| file.name != FAILED) {
            folder.remove_file(FAILED)?;
        }
        let has_new_statement = statement::refresh(folder, manifest)?;
        folder.clear_state()?;
        Ok(has_new_statement)
    }
}
