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

use crate::closing::Closing;
use crate::folder::{Folder, IDENTITY, receipt_name, state_name};
use crate::manifest::{PROGRAM, VERSION};
use crate::parts::Note;
use crate::piece::pieces;
use crate::receipt::{Identity, Receipt};
use crate::resume::{Found, Survey, source_stamp};
use crate::shard::Owner;
use crate::{Budget, CalibrationRecord, Error, Extras, Manifest, Part, SourceRecord, TensorRecord, fingerprint};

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
    folder: Folder,
    identity: Identity,
    found: Found,
}

impl<'a> Job<'a> {
    /// Locks the folder and sees what is in it. Nothing in it changes yet.
    pub fn prepare(
        plan: &'a Plan<'a>,
        source_name: String,
        calibration: Option<CalibrationRecord>,
        output: &Path,
        settings: Settings<'a>,
    ) -> Result<Self, Error> {
        let fingerprint = settings.workers.install(|| fingerprint::of_source(&plan.model.checkpoint))?;
        let source = SourceRecord { name: source_name, fingerprint };
        let balance = plan.placement.as_ref().and_then(|placement| placement.balance.clone());
        let identity = Identity {
            balance,
            version: VERSION,
            program: PROGRAM.to_owned(),
            source,
            recipe: plan.recipe.portable(),
            calibration,
        };
        let (mut folder, shards) = (Folder::claim(output, settings.part)?, settings.shards(plan));
        let survey = Survey {
            plan,
            shards,
            is_part: settings.part.is_some(),
            folder: &folder,
            identity: &identity,
            overwrite: settings.overwrite,
        };
        let found = settings.workers.install(|| survey.run())?;
        if settings.part.is_some() && !matches!(found, Found::Finished(_)) {
            folder.lock_part()?;
        }
        Ok(Self { plan, shards, settings, folder, identity, found })
    }

    /// Whether the folder already holds this conversion, whole.
    pub fn is_finished(&self) -> bool {
        matches!(self.found, Found::Finished(_))
    }

    /// Whether the working state in the folder is this conversion's.
    pub fn continues(&self) -> bool {
        matches!(self.found, Found::Unfinished { continues: true, .. })
    }

    /// Has [`Self::begin`] clear away all that an earlier run left.
    pub fn start_over(&mut self) {
        if let Found::Unfinished { receipts, obsolete, continues } = &mut self.found {
            obsolete.extend(receipts.iter_mut().filter_map(Option::take).map(|receipt| receipt.file.name));
            *continues = false;
        }
    }

    /// The shards that have no receipt.
    pub fn pending(&self) -> Vec<&'a OutputShard> {
        let Found::Unfinished { receipts, .. } = &self.found else { return Vec::new() };
        self.shards.iter().zip(receipts).filter(|(_, receipt)| receipt.is_none()).map(|(shard, _)| shard).collect()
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
        let Found::Unfinished { obsolete, .. } = &self.found else { return 0 };
        let checkpoint = &self.plan.model.checkpoint;
        let shards: u64 = self.pending().into_iter().map(OutputShard::data_bytes).sum();
        let companions: u64 = checkpoint.companions.iter().map(|file| checkpoint.store.files()[file]).sum();
        let records = RECORD_BYTES * self.plan.model.weights.len() as u64;
        (shards + companions + records)
            .saturating_sub(obsolete.iter().filter_map(|name| self.folder.size_of(name)).sum())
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

    /// Clears away what cannot stay, and records what is being converted.
    pub fn begin(&self) -> Result<(), Error> {
        let Found::Unfinished { receipts, obsolete, continues } = &self.found else { return Ok(()) };
        match self.settings.part {
            Some(part) => self.folder.remove_file(&part.note_name())?,
            None if !continues => self.folder.clear_state()?,
            None => {}
        }
        self.folder.write_json(IDENTITY, &self.identity)?;
        for receipt in receipts.iter().flatten().filter(|_| !continues) {
            self.folder.write_json(&receipt_name(&receipt.file.name), receipt)?;
        }
        let stale_receipts: Vec<_> = self.pending().into_iter().map(|shard| receipt_name(&shard.file)).collect();
        self.folder.remove(obsolete.iter().chain(&stale_receipts).map(String::as_str))
    }

    /// Writes the first `count` pending shards. A weight that is in the stash comes from there. Call [`Self::begin`] first.
    pub fn write(&mut self, count: usize, stash: Option<&Stash>, observer: &dyn Observer) -> Result<(), Error> {
        for receipt in self.write_shards(count, stash, observer)? {
            let place = self.shards.iter().position(|shard| shard.file == receipt.file.name);
            if let (Found::Unfinished { receipts, .. }, Some(place)) = (&mut self.found, place) {
                receipts[place] = Some(receipt);
            }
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
        let (pending, next, abandon) = (self.pending(), AtomicUsize::new(0), AtomicBool::new(false));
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
        let before = source_stamp(self.plan, shard)?;
        let Some(mut receipt) = owner.write(shard, self.folder.create(&shard.file)?)? else { return Ok(None) };
        if source_stamp(self.plan, shard)? != before {
            let source = Path::new(self.plan.model.checkpoint.store.name());
            return Err(Error::folder(source, "changed while it was being read. Let it settle, then convert it again"));
        }
        receipt.stamp = Some(before + &fingerprint::stamp(&self.folder.path.join(&shard.file)));
        receipt.conversion = self.identity.digest();
        self.folder.write_json(&receipt_name(&shard.file), &receipt)?;
        Ok(Some(receipt))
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
        let Self { plan, folder, identity, found, settings, .. } = self;
        let receipts = match found {
            Found::Finished(manifest) => return Ok(Ended::Whole(manifest)),
            Found::Unfinished { receipts, .. } => {
                Vec::from_iter(receipts.into_iter().map(|receipt| receipt.expect("every shard is written")))
            }
        };
        let closing = extras.map(|extras| Closing::prepare(plan, &folder, &identity, extras)).transpose()?;
        let Some(part) = settings.part else {
            return Ok(Ended::Whole(Box::new(closing.expect("a whole run has extras").close(&folder, receipts)?)));
        };
        let note = Note { identity, receipts, closing };
        folder.write_json(&part.note_name(), &note)?;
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
