//! Decides what, in an output folder, belongs to this conversion and can stay.

use std::collections::{BTreeSet, HashMap};

use narrowcast_checkpoint::{CAPACITY, CARD, CONFIG, FAILED, GROUPED, INDEX, MANIFEST, PLACEMENT, STATISTICS};
use narrowcast_plan::{OutputShard, Plan};
use rayon::prelude::*;

use crate::fingerprint::stamp;
use crate::folder::{Folder, IDENTITY, receipt_name};
use crate::receipt::{Identity, Receipt};
use crate::shard::source_digest;
use crate::{Error, FileRecord, Manifest};

/// What was found in the folder.
pub(crate) enum Found {
    /// This very conversion, whole.
    Finished(Box<Manifest>),
    /// Work to do.
    Unfinished {
        /// For each shard of this run, its receipt if it can stay.
        receipts: Vec<Option<Receipt>>,
        /// Files that must go first.
        obsolete: BTreeSet<String>,
        /// Whether the working state is this conversion's.
        continues: bool,
    },
}

pub(crate) struct Survey<'a> {
    pub plan: &'a Plan<'a>,
    /// The shards that this run is to write.
    pub shards: &'a [OutputShard],
    pub is_part: bool,
    pub folder: &'a Folder,
    pub identity: &'a Identity,
    pub overwrite: bool,
}

impl Survey<'_> {
    pub fn run(&self) -> Result<Found, Error> {
        let entries = self.folder.entries()?;
        let started: Option<Identity> = self.folder.read(IDENTITY);
        let manifest: Option<Manifest> = self.folder.read(MANIFEST).filter(|_| started.is_none());
        let earlier = started.clone().or(manifest.as_ref().map(Identity::of));
        let difference = earlier.as_ref().map(|earlier| earlier.difference(self.identity, started.is_none()));

        let checkpoint = &self.plan.model.checkpoint;
        let companions = Vec::from_iter(checkpoint.companions.iter().map(|file| checkpoint.name_in_output(file)));
        let planned = self.plan.shards.iter().map(|shard| &shard.file).chain(&companions);
        let recorded = manifest.iter().flat_map(|manifest| &manifest.files).map(|file| &file.name);
        let ours: BTreeSet<&str> = planned
            .chain(recorded)
            .map(String::as_str)
            .chain([CAPACITY, CARD, CONFIG, FAILED, GROUPED, INDEX, MANIFEST, PLACEMENT])
            .chain(self.identity.calibration.as_ref().map(|_| STATISTICS))
            .collect();
        let strays: Vec<_> =
            entries.iter().filter(|name| self.folder.is_for_loaders(name) && !ours.contains(name.as_str())).collect();
        let objection = match &difference {
            None => entries.first().map(|first| format!("is not empty (it holds {first})")),
            Some(Some(difference)) => Some(format!("holds another conversion: {difference}")),
            Some(None) => strays
                .first()
                .map(|stray| format!("holds {stray}, which this conversion did not write and a loader would read")),
        };
        objection.map_or(Ok(()), |objection| self.object(&objection))?;

        let mut receipts = vec![None; self.shards.len()];
        match (&difference, &manifest) {
            (Some(None), Some(manifest)) => {
                let (sound, all_sound) = self.check_finished(manifest)?;
                if all_sound && strays.is_empty() {
                    return Ok(Found::Finished(Box::new(manifest.clone())));
                }
                if self.is_part {
                    return Err(Error::folder(
                        &self.folder.path,
                        "is finished, and has lost files. Run the command without --part to restore them",
                    ));
                }
                receipts = sound;
            }
            (Some(None), None) => {
                receipts = self.shards.par_iter().map(|shard| self.check_receipt(shard)).collect::<Result<_, _>>()?
            }
            _ => {}
        }
        let mut obsolete: BTreeSet<_> =
            ours.into_iter().map(str::to_owned).chain(strays.into_iter().cloned()).collect();
        obsolete.retain(|name| !self.is_part || self.shards.iter().any(|shard| shard.file == *name));
        receipts.iter().flatten().for_each(|receipt| _ = obsolete.remove(&receipt.file.name));
        Ok(Found::Unfinished { receipts, obsolete, continues: started.is_some() && difference == Some(None) })
    }

    fn object(&self, objection: &str) -> Result<(), Error> {
        let remedy = if self.is_part {
            "Give every part the same source, recipe and empty folder"
        } else {
            "Pass --overwrite to replace it, or choose another folder"
        };
        let problem = format!("{objection}. {remedy}");
        if self.overwrite { Ok(()) } else { Err(Error::folder(&self.folder.path, problem)) }
    }

    /// The fingerprint only samples the source, so a shard is held against every byte that it came from.
    fn source_is_unchanged(&self, shard: &OutputShard, file: &FileRecord) -> Result<bool, Error> {
        if source_stamp(self.plan, shard)?.is_empty() || file.source_digest == Some(source_digest(self.plan, shard)?) {
            return Ok(true);
        }
        self.object(&format!("holds another conversion: the source differs in the tensors of {}", shard.file))
            .map(|()| false)
    }

    fn check_receipt(&self, shard: &OutputShard) -> Result<Option<Receipt>, Error> {
        let receipt = self.folder.read::<Receipt>(&receipt_name(&shard.file));
        let Some(receipt) = receipt.filter(|receipt| receipt.conversion == self.identity.digest()) else {
            return Ok(None);
        };
        let untouched =
            receipt.stamp == Some(source_stamp(self.plan, shard)? + &stamp(&self.folder.path.join(&shard.file)));
        let sound = untouched || (self.source_is_unchanged(shard, &receipt.file)? && self.folder.holds(&receipt.file));
        Ok(sound.then_some(receipt))
    }

    /// Receipts for the shards that can stay, and whether every file can.
    fn check_finished(&self, manifest: &Manifest) -> Result<(Vec<Option<Receipt>>, bool), Error> {
        let is_own = |file: &&FileRecord| !self.is_part || self.shards.iter().any(|shard| shard.file == file.name);
        let (intact, broken): (Vec<_>, Vec<_>) =
            manifest.files.par_iter().filter(is_own).partition(|file| self.folder.holds(file));
        if let Some(edited) = broken.iter().find(|file| self.folder.size_of(&file.name).is_some()) {
            self.object(&format!("{} has changed since it was written", edited.name))?;
        }
        // Restoring would write a manifest without the verdict.
        if let Some(lost) = broken.first().filter(|_| manifest.verification.as_ref().is_some_and(|found| !found.passed))
        {
            self.object(&format!("FAILED verification, and has since lost {}", lost.name))?;
        }
        if manifest.program != self.identity.program {
            return Ok((vec![None; self.shards.len()], broken.is_empty()));
        }
        let mut tensors: HashMap<_, Vec<_>> = HashMap::new();
        manifest.tensors.iter().for_each(|tensor| tensors.entry(&tensor.file).or_default().push(tensor.clone()));
        let mut receipts = Vec::new();
        for shard in self.shards {
            receipts.push(match intact.iter().find(|file| file.name == shard.file) {
                Some(&file) if self.source_is_unchanged(shard, file)? => Some(Receipt {
                    file: file.clone(),
                    tensors: tensors.remove(&shard.file).unwrap_or_default(),
                    stamp: None,
                    conversion: self.identity.digest(),
                }),
                _ => None,
            });
        }
        let all_sound = broken.is_empty() && receipts.iter().all(Option::is_some);
        Ok((receipts, all_sound))
    }
}

/// The stamps of the files that a shard reads. Those with a known hash need none.
pub(crate) fn source_stamp(plan: &Plan, shard: &OutputShard) -> Result<String, Error> {
    let checkpoint = &plan.model.checkpoint;
    let files = plan.sources_of(shard).into_iter().map(|source| &checkpoint.shards[source].file);
    let unhashed = files.filter(|file| checkpoint.store.known_hash(file).is_none());
    unhashed.map(|file| Ok(stamp(&checkpoint.store.path(file)?))).collect()
}
