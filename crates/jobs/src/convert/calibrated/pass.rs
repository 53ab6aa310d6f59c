//! One pass of a calibration over the source, from the start or from where an earlier run stopped.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use narrowcast_calibrate::{Calibration, CalibrationSetup, Findings, Phase};
use narrowcast_compute::{Backend, Cpu};
use narrowcast_weights::{Stash, Weight};
use narrowcast_writer::{Calibrated, Job, Settings};

use super::savepoint::Savepoint;
use super::{Prepared, outcome};
use crate::Error;
use crate::convert::watcher::Watcher;
use crate::device::{Chosen, on_backend};

/// The most work that a kill loses, apart from the layer in progress.
const SAVE_INTERVAL: Duration = Duration::from_secs(300);
/// The calibrated tensors that wait for their shard.
const STASH: &str = "calibrated";
/// The findings of a calibration that was worse than plain rounding.
const REJECTED: &str = "rejected";

/// Where a calibration starts.
pub(in crate::convert) struct Resumed {
    stash: Stash,
    savepoint: Option<Savepoint>,
    /// What calibration found, once it has proved worse than plain rounding.
    rejected: Option<Findings>,
}

/// How one pass over the source ended.
pub(in crate::convert) enum Pass {
    /// Every shard is written.
    Done(Option<Calibrated>),
    /// Calibration was rejected, and the shards are to be written again.
    Again(Resumed),
}

impl Resumed {
    fn fresh(job: &Job, rejected: Option<Findings>) -> Self {
        Self { stash: Stash::new(job.state(STASH), BTreeMap::new()), savepoint: None, rejected }
    }

    /// How many layers an earlier run finished.
    pub fn layers(&self) -> usize {
        self.savepoint.as_ref().map_or(0, |savepoint| savepoint.contents.findings.layers())
    }
}

impl Prepared<'_> {
    /// Finds where an earlier run stopped. Shards of two calibrations do not fit together, so without a usable
    /// savepoint none stays.
    pub fn resume(&self, job: &mut Job, settings: Settings) -> Result<Resumed, Error> {
        let rejected: Option<Findings> = job.load_state(REJECTED);
        if rejected.is_some() && !self.measures_scales() {
            return Ok(Resumed::fresh(job, rejected));
        }
        if job.continues()
            && let Some(savepoint) = Savepoint::open(job)
        {
            let saved = &savepoint.contents;
            let stash = Stash::new(job.state(STASH), saved.stashed.clone());
            let mut unwritten = job.pending().into_iter().flat_map(|shard| self.plan.weights_of(shard));
            let stash_is_whole = !unwritten.any(|weight| stash.has_lost(weight));
            let is_same_pass = saved.was_rejected == rejected.is_some();
            let setup = self.setup(&stash, Path::new(""), settings, rejected.is_some());
            if stash_is_whole && is_same_pass && self.source_is_unchanged(&setup, &saved.findings, settings)? {
                return Ok(Resumed { stash, savepoint: Some(savepoint), rejected });
            }
        }
        job.start_over();
        Ok(Resumed::fresh(job, None))
    }

    /// Whether the finished layers were calibrated from these weights. Shards with known hashes need no reading.
    fn source_is_unchanged(
        &self,
        setup: &CalibrationSetup,
        findings: &Findings,
        settings: Settings,
    ) -> Result<bool, Error> {
        let checkpoint = &self.plan.model.checkpoint;
        if checkpoint.shards.iter().all(|shard| checkpoint.store.known_hash(&shard.file).is_some()) {
            return Ok(true);
        }
        Ok(settings.workers.install(|| Calibration::<Cpu>::source_is_unchanged(setup, findings))?)
    }

    /// Whether a pass from here runs the model. Plain rounding in a calibration's place needs that only to measure scales.
    pub fn runs_model(&self, resumed: &Resumed) -> bool {
        resumed.rejected.is_none() || self.measures_scales()
    }

    fn measures_scales(&self) -> bool {
        self.plan.recipe.quantizes_inputs() || self.plan.model.weights.iter().any(Weight::is_measured)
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
            let begin_phase = |phase| self.switch_phase(Some(phase));
            let silent = self.setup(&stash, scratch.unwrap_or(&own_scratch), settings, rejected.is_some());
            let setup = CalibrationSetup { progress: &progress, begin_phase: &begin_phase, ..silent };
            findings = on_backend!(self.compute, |backend| self
                .calibrate_and_write(backend, &setup, job, savepoint, settings, watcher))?;
        } else {
            job.write(job.pending().len(), None, watcher)?;
        }
        if let Some(rejected) = rejected {
            return Ok(Pass::Done(Some(outcome::of_rejected(rejected, self.plan, &self.data, &self.runnable))));
        }
        if !findings.held_out.is_some_and(|result| result.is_worse()) {
            return Ok(Pass::Done(Some(outcome::of_findings(findings, &self.data, &self.runnable))));
        }
        // The calibrated shards must be gone before anything says that the shards here are plainly rounded.
        job.start_over();
        job.begin()?;
        job.save_state(REJECTED, &findings)?;
        Ok(Pass::Again(Resumed::fresh(job, Some(findings))))
    }

    /// One that reports no progress.
    fn setup<'b>(
        &'b self,
        stash: &'b Stash,
        scratch: &'b Path,
        settings: Settings,
        is_rejected: bool,
    ) -> CalibrationSetup<'b> {
        let recipe = self.plan.recipe;
        CalibrationSetup {
            runnable: &self.runnable,
            treatments: &self.treatments,
            sequences: if is_rejected { self.data.own_sequences() } else { &self.data.sequences },
            load_tokens: self.data.record.tokens as usize,
            held_out: if is_rejected { &[] } else { &self.data.held_out },
            counted_held_out: &self.data.counted_held_out,
            gptq: recipe.uses_gptq() && !is_rejected,
            smooth: recipe.fold != Some(false),
            precision: self.precision,
            memory: self.memory,
            scratch,
            stash,
            kernels: settings.kernels,
            progress: &|_| {},
            begin_phase: &|_| {},
        }
    }

    fn switch_phase(&self, next: Option<Phase>) {
        if let (Some(clock), Chosen::Gpu(gpu)) = (&self.clock, &self.compute.chosen) {
            clock.switch(gpu, next);
        }
    }

    /// Takes turns at calibrating a layer and at writing the shards that it completes.
    fn calibrate_and_write<B: Backend>(
        &self,
        backend: &B,
        setup: &CalibrationSetup,
        job: &mut Job,
        savepoint: Option<Savepoint>,
        settings: Settings,
        watcher: &Watcher,
    ) -> Result<Findings, Error> {
        let findings = savepoint.as_ref().map(|saved| saved.contents.findings.clone()).unwrap_or_default();
        let mut calibration = Calibration::new(backend, setup, findings)?;
        let mut last_saved = Instant::now();
        if let Some(saved) = savepoint {
            settings.workers.install(|| saved.restore(&mut calibration))?;
        }
        self.write_ready_shards(job, calibration.findings.layers(), setup.stash, watcher)?;
        while !calibration.is_finished() {
            let layer = calibration.findings.layers();
            watcher.begin_layer(layer, self.bytes_to_quantize_from(layer));
            settings.workers.install(|| calibration.step())?;
            self.switch_phase(None);

            // A shard is written only once the state after it is safe.
            let ready = &job.pending()[..self.ready_shards(job, layer + 1)];
            let ready_bytes: u64 = ready.iter().map(|shard| shard.data_bytes()).sum();
            let shards_are_due = !ready.is_empty() && ready_bytes >= self.deferred_shard_bytes;
            if shards_are_due || calibration.is_finished() || last_saved.elapsed() >= SAVE_INTERVAL {
                self.plan.model.checkpoint.store.check_unchanged()?;
                let was_rejected = self.plan.recipe.uses_gptq() && !setup.gptq;
                settings.workers.install(|| Savepoint::write(job, &calibration, setup.stash, was_rejected))?;
                last_saved = Instant::now();
                self.write_ready_shards(job, layer + 1, setup.stash, watcher)?;
            }
        }
        Ok(calibration.findings)
    }

    /// Writes the shards that the finished layers complete, and drops their tensors from the stash.
    fn write_ready_shards(
        &self,
        job: &mut Job,
        finished_layers: usize,
        stash: &Stash,
        watcher: &Watcher,
    ) -> Result<(), Error> {
        let shards = job.pending()[..self.ready_shards(job, finished_layers)].to_vec();
        job.write(shards.len(), Some(stash), watcher)?;
        for weight in shards.into_iter().flat_map(|shard| self.plan.weights_of(shard)) {
            stash.discard(weight);
        }
        Ok(())
    }

    /// How many of the pending shards, in order, need only the finished layers.
    fn ready_shards(&self, job: &Job, finished_layers: usize) -> usize {
        let all_finished = finished_layers == self.layers();
        let is_final = |weight: &Weight| all_finished || weight.spec.site.layer.unwrap_or(0) < finished_layers;
        job.pending().into_iter().take_while(|shard| self.plan.weights_of(shard).all(is_final)).count()
    }
}
