//! One conversion, from the claim on its folder to the config that makes it loadable.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use narrowcast_plan::{OutputShard, Plan};
use narrowcast_weights::Stash;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::closing::{Closing, planned_files};
use crate::folder::Folder;
use crate::folder::names::{IDENTITY, PLANNED_FILES, receipt_name, state_name};
use crate::identity::Identity;
use crate::parts::{Note, check_other_parts, source_times};
use crate::piece::pieces;
use crate::queue::ShardQueue;
use crate::receipt::Receipt;
use crate::resume::{Found, Survey};
use crate::shard::ShardWriter;
use crate::start::{Start, start};
use crate::{CalibrationRecord, Destination, Error, Extras, Manifest, Observer, Settings, TensorRecord};

/// A generous size for one tensor's entries in a header, the index, a receipt and the manifest.
const RECORD_BYTES: u64 = 1024;

/// A plan and the folder that it has claimed.
pub struct Job<'a> {
    plan: &'a Plan<'a>,
    /// The shards of the plan that this run is to write.
    shards: &'a [OutputShard],
    settings: Settings<'a>,
    destination: &'a Destination,
    /// The output folder or its candidate.
    folder: &'a Folder,
    identity: Identity,
    found: Found,
    /// The shards that [`Self::begin`] is to link from the output folder into the candidate.
    adopted: Vec<String>,
}

impl<'a> Job<'a> {
    /// Locks the folder and sees what is in it. A checkpoint there stays as it is until [`Destination::commit`].
    pub fn prepare(
        plan: &'a Plan<'a>,
        source_name: String,
        calibration: Option<CalibrationRecord>,
        destination: &'a mut Destination,
        settings: Settings<'a>,
    ) -> Result<Self, Error> {
        let identity = settings.workers.install(|| Identity::new(plan, source_name, calibration))?;
        let shards = settings.shards(plan);
        let survey = Survey { plan, shards, is_part: settings.part.is_some(), identity: &identity };
        let Start { found, adopted } = settings.workers.install(|| start(&survey, destination, settings))?;
        if settings.part.is_some() && found.finished.is_none() {
            destination.lock_part()?;
        }
        Ok(Self { plan, shards, settings, destination, folder: destination.working(), identity, found, adopted })
    }

    /// The folder that it writes in.
    pub fn path(&self) -> &Path {
        &self.folder.path
    }

    /// Whether that folder already holds this conversion, whole.
    pub fn is_finished(&self) -> bool {
        self.found.finished.is_some()
    }

    /// Whether the working state in the folder is this conversion's.
    pub fn continues(&self) -> bool {
        self.found.continues
    }

    /// Has [`Self::begin`] clear away all that an earlier run left.
    pub fn start_over(&mut self) {
        self.found = Found::nothing(self.shards.len());
        self.adopted.clear();
    }

    /// The shards that have no receipt.
    pub fn pending(&self) -> Vec<&'a OutputShard> {
        let shards = self.shards.iter().zip(&self.found.receipts);
        shards.filter(|(_, receipt)| receipt.is_none()).map(|(shard, _)| shard).collect()
    }

    /// The source files that the pending shards read, in order of first use. With each comes the
    /// range of pending shards that may be in progress while it is needed.
    pub fn sources(&self) -> Vec<(&'a str, RangeInclusive<usize>)> {
        let other_shards_in_progress = self.settings.budget.concurrent_shards - 1;
        let mut uses: Vec<(&str, RangeInclusive<usize>)> = Vec::new();
        for (turn, shard) in self.pending().into_iter().enumerate() {
            for source in self.plan.sources_of(shard) {
                let file = self.plan.model.checkpoint.shards[source].file.as_str();
                match uses.iter_mut().find(|(known, _)| *known == file) {
                    Some((_, turns)) => *turns = *turns.start()..=turn,
                    None => uses.push((file, turn.saturating_sub(other_shards_in_progress)..=turn)),
                }
            }
        }
        uses
    }

    /// How much of the source the pending shards read.
    pub fn source_bytes(&self) -> u64 {
        let items = self.pending().into_iter().flat_map(|shard| &shard.items);
        items.flat_map(|item| pieces(self.plan, item)).map(|piece| piece.source_bytes()).sum()
    }

    /// By how much the folder will grow.
    pub fn growth(&self) -> u64 {
        let sizes = self.plan.model.checkpoint.store.files();
        let shards: u64 = self.pending().into_iter().map(OutputShard::data_bytes).sum();
        let companions: u64 = self.plan.companions.copied.iter().map(|companion| sizes[&companion.file]).sum();
        let records = RECORD_BYTES * self.plan.model.weights.len() as u64;
        let freed: u64 = self.obsolete().iter().filter_map(|name| self.folder.size_of(name)).sum();
        (shards + companions + records).saturating_sub(freed)
    }

    /// The files that an earlier run of it may have left, and that this one writes again.
    fn obsolete(&self) -> BTreeSet<String> {
        let mut names = match self.settings.part {
            Some(_) => self.shards.iter().map(|shard| shard.file.clone()).collect(),
            None => planned_files(self.plan),
        };
        for receipt in self.found.receipts.iter().flatten() {
            names.remove(&receipt.file.name);
        }
        names
    }

    /// A place in the working state, which is removed when the job finishes.
    pub fn state(&self, name: &str) -> PathBuf {
        self.folder.path.join(state_name(name))
    }

    /// Replaces a file there with what `fill` writes, whole or not at all.
    pub fn write_state<E: From<Error>>(
        &self,
        name: &str,
        fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<(), Error>) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut sink = self.folder.create(&state_name(name))?;
        // Nothing records this file's hash, so it is not computed.
        let (_, writer) = sink.halves();
        fill(&mut |bytes| writer.write(bytes))?;
        sink.finish()?;
        Ok(())
    }

    /// Keeps a document there, for a later run to trust.
    pub fn save_state(&self, name: &str, document: &impl Serialize) -> Result<(), Error> {
        self.folder.write_checked(&state_name(name), document)
    }

    /// `None` if it was never saved, is damaged, or is another conversion's.
    pub fn load_state<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        self.folder.read_checked(&state_name(name)).filter(|_| self.continues())
    }

    /// Clears away what cannot stay, and records what is being converted.
    pub fn begin(&mut self) -> Result<(), Error> {
        let stale_receipts: Vec<_> = self.pending().into_iter().map(|shard| receipt_name(&shard.file)).collect();
        // These go first, while the record that says whose they are is still there.
        self.folder.remove(stale_receipts.iter().chain(&self.obsolete()).map(String::as_str))?;
        match self.settings.part {
            Some(part) => self.folder.remove_file(&part.note_name())?,
            None if !self.continues() => self.folder.clear_state()?,
            None => {}
        }
        self.folder.remove_partial_files()?;
        self.folder.write_json(PLANNED_FILES, &planned_files(self.plan))?;
        self.folder.write_json(IDENTITY, &self.identity)?;
        self.adopt_shards()?;
        self.adopted.clear();
        self.found.continues = true;
        Ok(())
    }

    fn adopt_shards(&self) -> Result<(), Error> {
        for receipt in self.found.receipts.iter().flatten() {
            let name = &receipt.file.name;
            if self.adopted.contains(name) {
                self.folder.adopt(self.destination.output(), name)?;
                self.folder.write_checked(&receipt_name(name), receipt)?;
            }
        }
        Ok(())
    }

    /// Writes the first `count` pending shards. A weight that is in the stash comes from there.
    ///
    /// Call [`Self::begin`] first.
    pub fn write(&mut self, count: usize, stash: Option<&Stash>, observer: &dyn Observer) -> Result<(), Error> {
        let queue = ShardQueue::new(self.plan, self.pending(), count, observer);
        let writer = ShardWriter {
            plan: self.plan,
            stash,
            workers: self.settings.workers,
            kernels: self.settings.kernels,
            pieces_in_flight: self.settings.budget.pieces_per_shard,
            observer,
            has_failed: &queue.has_failed,
        };
        let receipts = queue.run(self.settings.budget.concurrent_shards, |shard| self.write_shard(&writer, shard))?;
        for receipt in receipts {
            let index = self.shards.iter().position(|shard| shard.file == receipt.file.name);
            self.found.receipts[index.expect("it wrote one of its own shards")] = Some(receipt);
        }
        Ok(())
    }

    /// Writes a shard and then its receipt. `None` if it was abandoned.
    fn write_shard(&self, writer: &ShardWriter, shard: &OutputShard) -> Result<Option<Receipt>, Error> {
        self.check_claim()?;
        let sink = self.folder.create(&shard.file)?;
        let Some(mut receipt) = writer.write(shard, sink)? else { return Ok(None) };
        receipt.conversion = self.identity.digest();
        self.folder.write_checked(&receipt_name(&shard.file), &receipt)?;
        Ok(Some(receipt))
    }

    /// Where the file system has no locks, another conversion may have begun here since.
    fn check_claim(&self) -> Result<(), Error> {
        match self.folder.read::<Identity>(IDENTITY) {
            Some(identity) if identity.digest() == self.identity.digest() => Ok(()),
            _ => Err(Error::busy(&self.folder.path)),
        }
    }

    /// A source with a bad tensor must change before it converts, and then nothing here could be resumed.
    pub fn discard_if_source_is_bad(&self, error: &narrowcast_weights::Error) {
        if matches!(error, narrowcast_weights::Error::Tensor { .. }) && self.settings.part.is_none() {
            let shards = self.shards.iter().map(|shard| shard.file.as_str());
            // The error that brought us here is the one to report.
            self.folder.remove(shards).and_then(|()| self.folder.clear_state()).ok();
        }
    }

    /// Whether it falls to this run to write the files beside the shards.
    pub fn writes_extras(&self) -> bool {
        !self.is_finished() && self.settings.part.is_none_or(|part| part.index() == 0)
    }

    /// Once its shards are written, completes the folder or, for a part, leaves its note.
    ///
    /// `extras` are needed if it [`Self::writes_extras`].
    pub fn finish(self, extras: Option<Extras>) -> Result<Ended, Error> {
        self.plan.model.checkpoint.store.check_unchanged()?;
        if let Some(manifest) = self.found.finished {
            return Ok(Ended::Whole(manifest));
        }
        let closing = match extras {
            Some(extras) => Some(Closing::prepare(self.plan, self.folder, &self.identity, extras)?),
            None => None,
        };
        self.plan.model.checkpoint.store.check_unchanged()?;
        self.check_claim()?;

        let Self { plan, folder, identity, found, settings, .. } = self;
        let receipts: Vec<_> =
            found.receipts.into_iter().map(|receipt| receipt.expect("every shard is written")).collect();
        check_shards_unchanged(folder, &receipts)?;
        let Some(part) = settings.part else {
            let manifest = closing.expect("a whole run has extras").close(folder, receipts)?;
            return Ok(Ended::Whole(Box::new(manifest)));
        };
        let source_times = source_times(plan)?;
        settings.workers.install(|| check_other_parts(plan, folder, &identity, &source_times))?;
        let note = Note { identity, source_times, receipts, closing };
        folder.write_checked(&part.note_name(), &note)?;
        Ok(Ended::Part(note.receipts.into_iter().flat_map(|receipt| receipt.tensors).collect()))
    }
}

/// Only a shard whose stamp has changed is hashed again.
fn check_shards_unchanged(folder: &Folder, receipts: &[Receipt]) -> Result<(), Error> {
    for Receipt { file, stamp, .. } in receipts {
        if folder.stamp(&file.name) != *stamp && !folder.holds(file) {
            let problem = "has changed since it was written. Run the same command to write it again";
            return Err(Error::folder(&folder.path.join(&file.name), problem));
        }
    }
    Ok(())
}

/// What a job has left in its folder.
pub enum Ended {
    /// A checkpoint.
    Whole(Box<Manifest>),
    /// A part's tensors.
    Part(Vec<TensorRecord>),
}
