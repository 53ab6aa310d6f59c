//! One conversion, from the claim on its folder to the config that makes it loadable.

use std::collections::BTreeSet;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use narrowcast_codec::Kernels;
use narrowcast_plan::{OutputShard, Plan};
use narrowcast_weights::Stash;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::closing::{Closing, planned_files};
use crate::folder::{Folder, IDENTITY, PLANNED_FILES, receipt_name, state_name};
use crate::parts::{Note, check_other_parts, source_times};
use crate::piece::pieces;
use crate::receipt::{Identity, Receipt};
use crate::resume::{Found, Survey};
use crate::shard::Owner;
use crate::start::{Start, start};
use crate::{Budget, CalibrationRecord, Destination, Error, Extras, Manifest, Part, TensorRecord};

/// A generous size for one tensor's entries in a header, the index, a receipt and the manifest.
const RECORD_BYTES: u64 = 1024;

/// Hears how a job is going, from any thread.
pub trait Observer: Sync {
    /// So many more bytes of the source have been converted.
    fn advance(&self, source_bytes: u64);
    /// No unfinished shard needs this file of the source any more.
    fn release(&self, file: &str);
}

/// How a job runs. None of it changes a byte of the output.
#[derive(Clone, Copy)]
pub struct Settings<'a> {
    /// The threads that encode.
    pub workers: &'a rayon::ThreadPool,
    /// The instruction set that they use.
    pub kernels: Kernels,
    /// How many shards and pieces are in progress at once.
    pub budget: Budget,
    /// Whether other content in the folder may be replaced.
    pub overwrite: bool,
    /// The share of the shards that this run writes, if not all.
    pub part: Option<Part>,
}

impl Settings<'_> {
    /// The shards of a plan that this run writes.
    pub fn shards<'p>(&self, plan: &'p Plan) -> &'p [OutputShard] {
        self.part.map_or(&plan.shards, |part| &plan.shards[part.share(&plan.shards)])
    }
}

/// A plan and the folder that it has claimed.
pub struct Job<'a> {
    plan: &'a Plan<'a>,
    /// Those of the plan that this run is to write.
    shards: &'a [OutputShard],
    settings: Settings<'a>,
    destination: &'a Destination,
    /// The output folder or its candidate.
    folder: &'a Folder,
    identity: Identity,
    found: Found,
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
        let mut uses: Vec<(usize, RangeInclusive<usize>)> = Vec::new();
        for (turn, shard) in self.pending().into_iter().enumerate() {
            for source in self.plan.sources_of(shard) {
                match uses.iter_mut().find(|(known, _)| *known == source) {
                    Some((_, turns)) => *turns = *turns.start()..=turn,
                    None => uses.push((source, turn.saturating_sub(self.settings.budget.owners - 1)..=turn)),
                }
            }
        }
        uses.into_iter()
            .map(|(source, turns)| (self.plan.model.checkpoint.shards[source].file.as_str(), turns))
            .collect()
    }

    /// How much of the source the pending shards read.
    pub fn source_bytes(&self) -> u64 {
        self.pending()
            .into_iter()
            .flat_map(|shard| &shard.items)
            .flat_map(|item| pieces(self.plan, item))
            .map(|piece| piece.source_bytes())
            .sum()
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
        self.found.receipts.iter().flatten().for_each(|receipt| _ = names.remove(&receipt.file.name));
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
        fill(&mut |bytes| sink.halves().1.write(bytes))?;
        Ok(sink.finish().map(drop)?)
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
        // While the record that says whose these are is still there.
        self.folder.remove(stale_receipts.iter().chain(&self.obsolete()).map(String::as_str))?;
        match self.settings.part {
            Some(part) => self.folder.remove_file(&part.note_name())?,
            None if !self.continues() => self.folder.clear_state()?,
            None => {}
        }
        self.folder.remove_partial_files()?;
        self.folder.write_json(PLANNED_FILES, &planned_files(self.plan))?;
        self.folder.write_json(IDENTITY, &self.identity)?;
        for receipt in self.found.receipts.iter().flatten().filter(|receipt| self.adopted.contains(&receipt.file.name))
        {
            self.folder.adopt(self.destination.home(), &receipt.file.name)?;
            self.folder.write_checked(&receipt_name(&receipt.file.name), receipt)?;
        }
        self.adopted.clear();
        self.found.continues = true;
        Ok(())
    }

    /// Writes the first `count` pending shards. A weight that is in the stash comes from there. Call [`Self::begin`] first.
    pub fn write(&mut self, count: usize, stash: Option<&Stash>, observer: &dyn Observer) -> Result<(), Error> {
        for receipt in self.write_shards(count, stash, observer)? {
            let place = self.shards.iter().position(|shard| shard.file == receipt.file.name);
            self.found.receipts[place.expect("it wrote one of its own shards")] = Some(receipt);
        }
        Ok(())
    }

    fn write_shards(
        &self,
        count: usize,
        stash: Option<&Stash>,
        observer: &dyn Observer,
    ) -> Result<Vec<Receipt>, Error> {
        let Settings { workers, kernels, budget, .. } = self.settings;
        let pending = self.pending();
        let next = AtomicUsize::new(0);
        let abandon = AtomicBool::new(false);
        let owner = Owner {
            plan: self.plan,
            stash,
            workers,
            kernels,
            pieces_in_flight: budget.pieces,
            observer,
            abandon: &abandon,
        };
        let sources: Vec<_> = pending.iter().map(|shard| self.plan.sources_of(shard)).collect();
        let unfinished = Mutex::new(BTreeSet::from_iter(0..pending.len()));

        let take_turns = || {
            let mut receipts = Vec::new();
            loop {
                let turn = next.fetch_add(1, Ordering::Relaxed);
                let Some(shard) = pending[..count].get(turn) else { return Ok(receipts) };
                let written = self.write_shard(&owner, shard).inspect_err(|_| abandon.store(true, Ordering::Relaxed));
                let Some(receipt) = written? else { return Ok(receipts) };
                receipts.push(receipt);

                let mut unfinished = unfinished.lock().expect("nothing panics under this lock");
                unfinished.remove(&turn);
                let spent = sources[turn]
                    .iter()
                    .filter(|source| !unfinished.iter().any(|&other| sources[other].contains(source)));
                spent.for_each(|&source| observer.release(&self.plan.model.checkpoint.shards[source].file));
            }
        };
        let results: Vec<Result<_, Error>> = thread::scope(|scope| {
            let owners: Vec<_> = (0..budget.owners.min(count)).map(|_| scope.spawn(take_turns)).collect();
            owners
                .into_iter()
                .map(|owner| owner.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        Ok(results.into_iter().collect::<Result<Vec<_>, _>>()?.concat())
    }

    fn write_shard(&self, owner: &Owner, shard: &OutputShard) -> Result<Option<Receipt>, Error> {
        self.check_claim()?;
        let Some(mut receipt) = owner.write(shard, self.folder.create(&shard.file)?)? else { return Ok(None) };
        receipt.conversion = self.identity.digest();
        self.folder.write_checked(&receipt_name(&shard.file), &receipt)?;
        Ok(Some(receipt))
    }

    /// Where the file system has no locks, another conversion may have begun here since.
    fn check_claim(&self) -> Result<(), Error> {
        match self.folder.read::<Identity>(IDENTITY) {
            Some(identity) if identity.digest() == self.identity.digest() => Ok(()),
            _ => Err(Error::folder(
                &self.folder.path,
                "another conversion is writing here. Wait for it, or choose another folder",
            )),
        }
    }

    /// A source with a bad tensor must change before it converts, and then nothing here could be resumed.
    pub fn discard_if_hopeless(&self, error: &narrowcast_weights::Error) {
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
        let closing =
            extras.map(|extras| Closing::prepare(self.plan, self.folder, &self.identity, extras)).transpose()?;
        self.plan.model.checkpoint.store.check_unchanged()?;
        self.check_claim()?;
        let Self { plan, folder, identity, found, settings, .. } = self;
        let receipts =
            Vec::from_iter(found.receipts.into_iter().map(|receipt| receipt.expect("every shard is written")));
        let is_sound = |Receipt { file, stamp, .. }: &Receipt| folder.stamp(&file.name) == *stamp || folder.holds(file);
        if let Some(Receipt { file, .. }) = receipts.iter().find(|receipt| !is_sound(receipt)) {
            let problem = "has changed since it was written. Run the same command to write it again";
            return Err(Error::folder(&folder.path.join(&file.name), problem));
        }
        let Some(part) = settings.part else {
            return Ok(Ended::Whole(Box::new(closing.expect("a whole run has extras").close(folder, receipts)?)));
        };
        let source_times = source_times(plan)?;
        settings.workers.install(|| check_other_parts(plan, folder, &identity, &source_times))?;
        let note = Note { identity, source_times, receipts, closing };
        folder.write_checked(&part.note_name(), &note)?;
        Ok(Ended::Part(note.receipts.into_iter().flat_map(|receipt| receipt.tensors).collect()))
    }
}

/// What a job has left in its folder.
pub enum Ended {
    /// A checkpoint.
    Whole(Box<Manifest>),
    /// A part's tensors.
    Part(Vec<TensorRecord>),
}
