//! Decides what, in a folder, belongs to this conversion and can stay. Whatever stays has been hashed by this run.

use std::collections::HashMap;
use std::fs::File;

use narrowcast_checkpoint::{CONFIG, Checkpoint, FAILED, MANIFEST, Stamp, TensorFile, read_range};
use narrowcast_plan::{OutputShard, Plan};
use rayon::prelude::*;
use serde_json::Value;

use crate::card::edits::files_with_edited_card;
use crate::closing::{ConfigFile, planned_files};
use crate::destination::Occupant;
use crate::folder::Folder;
use crate::folder::names::receipt_name;
use crate::identity::Identity;
use crate::probe::{holds_codes, read_json};
use crate::receipt::Receipt;
use crate::shard::source_digest;
use crate::{Error, FileRecord, Manifest};

/// What a folder holds of a conversion.
pub(crate) struct Found {
    /// Why the rest of its content cannot be replaced unasked.
    pub objection: Option<String>,
    /// For each shard of this run, its receipt if the shard is sound.
    pub receipts: Vec<Option<Receipt>>,
    /// Whether the folder's working state is this conversion's.
    pub continues: bool,
    /// Set if it holds this very conversion, whole.
    pub finished: Option<Box<Manifest>>,
}

impl Found {
    pub fn nothing(shards: usize) -> Self {
        Self { objection: None, receipts: vec![None; shards], continues: false, finished: None }
    }

    /// The first objection is the one that is reported.
    fn object(&mut self, objection: String) {
        self.objection.get_or_insert(objection);
    }
}

/// A file that a manifest lists.
struct HashedFile<'a> {
    file: &'a FileRecord,
    /// `None` if the file is missing or has another hash.
    stamp: Option<Stamp>,
}

/// Compares a folder's content with the conversion that is to be written.
pub(crate) struct Survey<'a> {
    pub plan: &'a Plan<'a>,
    /// The shards that this run is to write.
    pub shards: &'a [OutputShard],
    pub is_part: bool,
    pub identity: &'a Identity,
}

impl Survey<'_> {
    /// Finds what the folder holds of this conversion. It changes nothing.
    pub fn run(&self, folder: &Folder, occupant: &Occupant) -> Result<Found, Error> {
        let mut found = Found::nothing(self.shards.len());
        let Some(earlier) = occupant.started.clone().or(occupant.manifest.as_ref().map(Identity::of)) else {
            found.objection = folder.entries()?.first().map(|first| format!("is not empty (it holds {first})"));
            return Ok(found);
        };
        if let Some(difference) = earlier.difference(self.identity, occupant.started.is_none()) {
            found.objection = Some(format!("holds another conversion: {difference}"));
            return Ok(found);
        }
        let planned = planned_files(self.plan);
        // Parts that were copied together may have written files that the record of one does not name.
        let stray = occupant.strays.iter().find(|name| occupant.started.is_none() || !planned.contains(*name));
        if let Some(stray) = stray {
            found.object(format!("holds {stray}, which this conversion did not write and a loader would read"));
        }
        match &occupant.manifest {
            Some(manifest) => self.check_finished(folder, manifest, &mut found)?,
            None => self.check_unfinished(folder, &mut found)?,
        }
        Ok(found)
    }

    fn check_stop(&self) -> Result<(), Error> {
        Ok(self.plan.model.checkpoint.store.check_stop()?)
    }

    fn check_unfinished(&self, folder: &Folder, found: &mut Found) -> Result<(), Error> {
        let receipt_of = |shard| self.check_stop().map(|()| self.stored_receipt(folder, shard));
        found.receipts = self.shards.par_iter().map(receipt_of).collect::<Result<_, _>>()?;
        found.continues = true;
        if let Some(shard) = self.shards.iter().find(|shard| is_foreign(folder, shard)) {
            found.object(format!("holds a {} that this conversion did not write", shard.file));
        }
        self.check_source(found)
    }

    /// The receipt that an earlier run of this conversion left, if the shard still has the hash in it.
    fn stored_receipt(&self, folder: &Folder, shard: &OutputShard) -> Option<Receipt> {
        let mut receipt: Receipt = folder.read_checked(&receipt_name(&shard.file))?;
        if receipt.conversion != self.identity.digest() {
            return None;
        }
        receipt.stamp = Some(folder.stamp_if_sound(&receipt.file)?);
        Some(receipt)
    }

    /// The fingerprint only samples the source, so each shard is checked against every byte that it came from.
    fn check_source(&self, found: &mut Found) -> Result<(), Error> {
        let checkpoint = &self.plan.model.checkpoint;
        let has_hash = |source: usize| checkpoint.store.known_hash(&checkpoint.shards[source].file).is_some();
        for (index, shard) in self.shards.iter().enumerate() {
            let Some(Receipt { file, .. }) = &found.receipts[index] else { continue };
            let is_pinned = self.plan.sources_of(shard).into_iter().all(has_hash);
            if !is_pinned && file.source_digest != Some(source_digest(self.plan, shard)?) {
                found.receipts[index] = None;
                found.object(format!("holds another conversion: the source differs in the tensors of {}", shard.file));
            }
        }
        Ok(())
    }

    fn check_finished(&self, folder: &Folder, manifest: &Manifest, found: &mut Found) -> Result<(), Error> {
        let is_own = |file: &&FileRecord| !self.is_part || self.shards.iter().any(|shard| shard.file == file.name);
        let files = files_with_edited_card(folder, manifest);
        let hash = |file| self.check_stop().map(|()| HashedFile { file, stamp: folder.stamp_if_sound(file) });
        let hashed = files.par_iter().filter(is_own).map(hash).collect::<Result<Vec<_>, _>>()?;
        let broken: Vec<_> = hashed.iter().filter(|each| each.stamp.is_none()).map(|each| &each.file.name).collect();
        if let Some(name) = broken.iter().find(|name| folder.has(name)) {
            found.object(format!("{name} has changed since it was written"));
        }
        // Restoring would write a manifest without the verdict.
        let has_failed = manifest.verification.as_ref().is_some_and(|verification| !verification.passed);
        if has_failed && let Some(name) = broken.first() {
            found.object(format!("FAILED verification, and has since lost {name}"));
        }
        if let Some(name) = self.outdated_file(manifest) {
            found.object(format!("was written by {}, and this release would not write its {name}", manifest.program));
        }

        found.receipts = self.receipts_from_manifest(manifest, &hashed);
        self.check_source(found)?;
        if found.objection.is_none() && broken.is_empty() && found.receipts.iter().all(Option::is_some) {
            found.finished = Some(Box::new(Manifest { files, ..manifest.clone() }));
        } else if manifest.program != self.identity.program {
            // Two versions may lay out the same recipe differently, so their shards are never mixed.
            found.receipts.fill(None);
        }
        Ok(())
    }

    /// A finished folder keeps no receipts, so those of its sound shards are rebuilt.
    fn receipts_from_manifest(&self, manifest: &Manifest, hashed: &[HashedFile]) -> Vec<Option<Receipt>> {
        let mut tensors_by_file: HashMap<_, Vec<_>> = HashMap::new();
        for tensor in &manifest.tensors {
            tensors_by_file.entry(&tensor.file).or_default().push(tensor.clone());
        }
        let mut receipts = Vec::new();
        for shard in self.shards {
            let tensors = tensors_by_file.remove(&shard.file).unwrap_or_default();
            let sound = hashed.iter().find(|each| each.file.name == shard.file && each.stamp.is_some());
            receipts.push(sound.map(|&HashedFile { file, stamp }| Receipt {
                file: file.clone(),
                tensors,
                stamp,
                conversion: self.identity.digest(),
            }));
        }
        receipts
    }

    /// A file that an earlier release wrote otherwise, or should not have written: a config that lets a loader misread
    /// the weights, say, or a file with a local path.
    fn outdated_file<'m>(&self, manifest: &'m Manifest) -> Option<&'m str> {
        if manifest.program == self.identity.program {
            return None;
        }
        let planned = planned_files(self.plan);
        let mut expected = vec![ConfigFile::of(self.plan).record()];
        for companion in &self.plan.companions.copied {
            if let Some(text) = &companion.rewritten {
                expected.push(FileRecord::of_text(&companion.name_in_output, text));
            }
        }
        let is_outdated = |file: &&FileRecord| {
            let is_unplanned = !planned.contains(&file.name) && file.name != FAILED;
            is_unplanned || expected.iter().any(|record| record.name == file.name && record.sha256 != file.sha256)
        };
        manifest.files.iter().find(is_outdated).map(|file| file.name.as_str())
    }

    /// Refuses to replace what may be the only copy of a model, whatever the flags.
    pub fn check_replaceable(&self, folder: &Folder, occupant: &Occupant) -> Result<(), Error> {
        occupant.check_replaceable(folder)?;
        // Some models are published quantized, so that does not make a checkpoint a copy.
        let Checkpoint { store, config, .. } = &self.plan.model.checkpoint;
        let may_be_swapped = occupant.manifest.is_none() && store.files().contains_key(MANIFEST);
        let is_same_model = |theirs: Value| {
            let mut sizes = config.iter().filter(|(key, value)| value.is_number() && theirs.get(key).is_some());
            config.get("model_type") == theirs.get("model_type") && sizes.all(|(key, value)| theirs[key] == *value)
        };
        if may_be_swapped && read_json(&folder.path.join(CONFIG)).is_some_and(is_same_model) {
            let problem = format!(
                "holds the model that {} was made from, and narrowcast did not write it, so it is never replaced. If \
                 SOURCE and OUT are not swapped, choose another folder",
                store.name()
            );
            return Err(Error::folder(&folder.path, problem));
        }
        Ok(())
    }
}

/// Whether someone has saved unquantized weights under a shard's name.
fn is_foreign(folder: &Folder, shard: &OutputShard) -> bool {
    let path = folder.path.join(&shard.file);
    let has_other_header = || {
        let header = shard.header();
        File::open(&path).and_then(|file| read_range(&file, 0..header.len() as u64)).is_ok_and(|start| start != header)
    };
    path.is_file() && has_other_header() && TensorFile::open(&path).is_ok() && !holds_codes(&path)
}
