//! A conversion that runs the model: it calibrates layer by layer, and writes each shard once its layers are done.

mod data;
mod outcome;
mod savepoint;

use std::path::Path;
use std::time::{Duration, Instant};

use crate::device::{Compute, on_backend};
use narrowcast_calibrate::{Calibration, CalibrationSetup, Findings, MemoryPlan, Treatment};
use narrowcast_compute::{Backend, Cpu};
use narrowcast_decoder::RunnableModel;
use narrowcast_plan::{Action, OutputShard, Plan};
use narrowcast_weights::{Stash, Weight};
use narrowcast_writer::{Calibrated, CalibrationRecord, Job, Settings, Space};
pub(crate) use outcome::proof_warning;

use self::data::Data;
use self::savepoint::{SavedState, Savepoint};
use crate::Error;
use crate::convert::watcher::Watcher;

/// The most work that a kill loses, apart from the layer in progress.
const SAVE_INTERVAL: Duration = Duration::from_secs(300);
const STASH: &str = "calibrated";
/// The findings of a calibration that was worse than plain rounding.
const REJECTED: &str = "rejected";

/// Everything that can be settled from the headers and the data.
pub(crate) struct Prepared<'a> {
    plan: &'a Plan<'a>,
    runnable: RunnableModel<'a>,
    treatments: Vec<Treatment>,
    data: Data,
    pub needs: MemoryPlan,
    pub compute: Compute,
}

impl<'a> Prepared<'a> {
    pub fn new(plan: &'a Plan<'a>, writer_bytes: u64, compute: Compute) -> Result<Self, Error> {
        let runnable = RunnableModel::new(plan.model, "Use --method rtn, without --kv-scales")?;
        let data = Data::read(plan.recipe, plan.model.checkpoint.store, runnable.architecture.vocab)?;
        let treatment = |((weight, action), kept): ((&Weight, &Action), bool)| match *action {
            Action::Encode(format, rule) => Treatment::Quantize(format, rule),
            Action::Copy if !kept && !weight.spec.is_quantizable() => Treatment::Rescalable,
            _ => Treatment::Fixed,
        };
        let treatments = plan.model.weights.iter().zip(&plan.actions).zip(plan.kept()?).map(treatment).collect();
        let sequences = [&data.sequences[..], &data.held_out];
        let held = data.resident_bytes + writer_bytes as usize;
        let needs = MemoryPlan::new(&runnable, sequences, held, compute.budget())?;
        Ok(Self { plan, runnable, treatments, data, needs, compute })
    }

    /// As far as it is known before the run.
    pub fn record(&self) -> &CalibrationRecord {
        &self.data.record
    }

    pub fn warnings(&self) -> Vec<String> {
        let thin = outcome::thin_data(&self.data, &self.runnable).filter(|_| self.plan.recipe.uses_gptq());
        self.data
            .warnings
            .iter()
            .cloned()
            .chain(self.runnable.warning())
            .chain(thin)
            .chain(self.compute.warning.clone())
            .collect()
    }

    pub fn layers(&self) -> usize {
        self.runnable.architecture.layers.len()
    }

    /// The source bytes of the quantized weights that run, from a layer on.
    pub fn work_from(&self, layer: usize) -> u64 {
        let waits = |(weight, treatment): &(&Weight, &Treatment)| {
            matches!(treatment, Treatment::Quantize(..))
                && weight.spec.site.layer.is_some_and(|own| (layer..self.layers()).contains(&own))
        };
        self.plan.model.weights.iter().zip(&self.treatments).filter(waits).map(|(weight, _)| weight.bytes()).sum()
    }

    /// Beside the output: two savepoints, and the tensors of a shard and a layer.
    pub fn add_space(&self, space: &mut Space, output: &Path, scratch: Option<&Path>) -> Result<(), Error> {
        // No rank's file can be written before the last layer.
        let sizes = self.plan.shards.iter().map(OutputShard::data_bytes);
        let shard = if self.plan.grouped.is_some() { sizes.sum() } else { sizes.max().unwrap_or(0) };
        space
            .add(output, 2 * self.needs.state_bytes as u64 + shard + self.plan.weight_bytes() / self.layers() as u64)?;
        Ok(space.add(scratch.unwrap_or(output), self.needs.scratch_bytes as u64)?)
    }

    /// The source's files that the proof reads after their own shard has been written.
    pub fn files_of_head(&self) -> Vec<&'a str> {
        let spans =
            self.plan.model.weights.iter().filter(|weight| weight.spec.site.layer.is_none()).flat_map(Weight::spans);
        spans.map(|span| self.plan.model.checkpoint.shards[span.shard].file.as_str()).collect()
    }

    fn setup<'b>(
        &'b self,
        stash: &'b Stash,
        scratch: &'b Path,
        settings: Settings,
        is_rejected: bool,
        progress: &'b (dyn Fn(u64) + Sync),
    ) -> CalibrationSetup<'b> {
        let Self { plan, runnable, treatments, data: Data { sequences, held_out, .. }, needs, .. } = self;
        CalibrationSetup {
            runnable,
            treatments,
            sequences,
            held_out: if is_rejected { &[] } else { held_out },
            gptq: plan.recipe.uses_gptq() && !is_rejected,
            fold: plan.recipe.fold != Some(false),
            memory: *needs,
            scratch,
            stash,
            kernels: settings.kernels,
            progress,
        }
    }

    /// Finds where an earlier run stopped. Shards of two calibrations do not fit together, so without a sound
    /// savepoint none stays.
    pub fn resume(&self, job: &mut Job, settings: Settings) -> Result<Resumed, Error> {
        let rejected: Option<Findings> = job.load_state(REJECTED);
        if rejected.is_some() && !self.measures_kv_scales() {
            return Ok(Resumed::fresh(job, rejected));
        }
        if let Some(savepoint) = job.continues().then(|| Savepoint::open(job)).flatten() {
            let stash = Stash::new(job.state(STASH), savepoint.contents.stashed.clone());
            let mut waiting = job.pending().into_iter().flat_map(|shard| self.plan.weights_of(shard));
            let is_whole = !waiting.any(|weight| stash.has_lost(weight));
            let checkpoint = &self.plan.model.checkpoint;
            let setup = self.setup(&stash, Path::new(""), settings, rejected.is_some(), &|_| {});
            let is_pinned = checkpoint.shards.iter().all(|shard| checkpoint.store.known_hash(&shard.file).is_some());
            let SavedState { findings, was_rejected, .. } = &savepoint.contents;
            if is_whole
                && *was_rejected == rejected.is_some()
                && (is_pinned
                    || settings.workers.install(|| Calibration::<Cpu>::source_is_unchanged(&setup, findings))?)
            {
                return Ok(Resumed { stash, savepoint: Some(savepoint), rejected });
            }
        }
        job.start_over();
        Ok(Resumed::fresh(job, None))
    }

    /// Whether a pass from here runs the model. Plain rounding in a calibration's place needs that only for KV scales.
    pub fn runs_model(&self, resumed: &Resumed) -> bool {
        resumed.rejected.is_none() || self.measures_kv_scales()
    }

    fn measures_kv_scales(&self) -> bool {
        self.plan.model.weights.iter().any(Weight::is_measured)
    }

    /// Calibrates the remaining layers, and writes every shard.
    pub fn run(
        &self,
        job: &mut Job,
        resumed: Resumed,
        scratch: Option<&Path>,
        settings: Settings,
        watcher: &Watcher,
    ) -> Result<Pass, Error> {
        let runs_model = self.runs_model(&resumed);
        let Resumed { stash, savepoint, rejected } = resumed;
        let mut findings = Findings::default();
        if runs_model {
            let own_scratch = job.state("scratch");
            let progress = |bytes| watcher.add(bytes);
            let setup = self.setup(&stash, scratch.unwrap_or(&own_scratch), settings, rejected.is_some(), &progress);
            findings =
                on_backend!(self.compute, |backend| self.drive(backend, &setup, job, savepoint, settings, watcher))?;
        } else {
            job.write(job.pending().len(), None, watcher)?;
        }
        if let Some(rejected) = rejected {
            return Ok(Pass::Done(Some(outcome::rejected(rejected, self.plan, &self.data, &self.runnable))));
        }
        if !findings.proof.is_some_and(|proof| proof.is_worse()) {
            return Ok(Pass::Done(Some(outcome::outcome(findings, &self.data, &self.runnable))));
        }
        // The calibrated shards must be gone before anything says that the shards here are plainly rounded.
        job.start_over();
        job.begin()?;
        job.save_state(REJECTED, &findings)?;
        Ok(Pass::Again(Resumed::fresh(job, Some(findings))))
    }

    fn drive<B: Backend>(
        &self,
        backend: &B,
        setup: &CalibrationSetup,
        job: &mut Job,
        savepoint: Option<Savepoint>,
        settings: Settings,
        watcher: &Watcher,
    ) -> Result<Findings, Error> {
        let findings = savepoint.as_ref().map(|savepoint| savepoint.contents.findings.clone()).unwrap_or_default();
        let mut calibration = Calibration::new(backend, setup, findings)?;
        let mut saved = Instant::now();
        savepoint.map_or(Ok(()), |savepoint| settings.workers.install(|| savepoint.restore(&mut calibration)))?;
        loop {
            let shards = job.pending()[..self.ready(job, calibration.findings.layers())].to_vec();
            job.write(shards.len(), Some(setup.stash), watcher)?;
            shards
                .into_iter()
                .flat_map(|shard| self.plan.weights_of(shard))
                .for_each(|weight| setup.stash.discard(weight));
            if calibration.is_finished() {
                return Ok(calibration.findings);
            }
            let layer = calibration.findings.layers();
            watcher.begin_layer(layer, self.work_from(layer));
            settings.workers.install(|| calibration.step())?;
            // A shard is written only once the state after it is safe.
            if self.ready(job, layer + 1) > 0 || saved.elapsed() >= SAVE_INTERVAL {
                self.plan.model.checkpoint.store.check_unchanged()?;
                let was_rejected = self.plan.recipe.uses_gptq() && !setup.gptq;
                settings.workers.install(|| Savepoint::write(job, &calibration, setup.stash, was_rejected))?;
                saved = Instant::now();
            }
        }
    }

    /// How many of the pending shards, in order, need no more than the first `layers`.
    fn ready(&self, job: &Job, layers: usize) -> usize {
        let is_done = |weight: &Weight| layers == self.layers() || weight.spec.site.layer.unwrap_or(0) < layers;
        job.pending().into_iter().take_while(|shard| self.plan.weights_of(shard).all(is_done)).count()
    }
}

/// Where a calibration starts.
pub(crate) struct Resumed {
    stash: Stash,
    savepoint: Option<Savepoint>,
    /// What calibration found, once it has proved worse than plain rounding.
    rejected: Option<Findings>,
}

/// How one pass over the source ended.
pub(crate) enum Pass {
    /// Every shard is written.
    Done(Option<Calibrated>),
    /// Calibration was rejected, and the shards are to be written again.
    Again(Resumed),
}

impl Resumed {
    fn fresh(job: &Job, rejected: Option<Findings>) -> Self {
        Self { stash: Stash::new(job.state(STASH), Default::default()), savepoint: None, rejected }
    }

    /// How many layers an earlier run finished.
    pub fn layers(&self) -> usize {
        self.savepoint.as_ref().map_or(0, |savepoint| savepoint.contents.findings.layers())
    }
}
