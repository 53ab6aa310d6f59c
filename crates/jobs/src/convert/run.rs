//! The conversion from end to end.

use std::path::Path;
use std::time::Instant;

use narrowcast_checkpoint::estimate_tensors;
use narrowcast_codec::Kernels;
use narrowcast_cuda::Installation;
use narrowcast_plan::{Plan, adapt};
use narrowcast_weights::Model;
use narrowcast_writer::{
    Budget, Calibrated, Destination, Ended, Extras, Job, Manifest, Settings, Space, check_apart, preview,
};

use super::calibrated::Prepared;
use super::origin::Origin;
use super::serving::engine_reports;
use super::writing::Writing;
use super::{ConvertOptions, ConvertReport, Outcome, Progress};
use crate::card::{NEW_STATEMENT, model_card};
use crate::device::Compute;
use crate::{Device, Error, Source};

/// Converts a checkpoint. `progress` is called often, from several threads.
pub(crate) fn convert(options: &ConvertOptions, progress: &(dyn Fn(Progress) + Sync)) -> Result<ConvertReport, Error> {
    run(options, JobKind::Convert, progress)
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum JobKind {
    Convert,
    Repack,
}

pub(super) fn run(
    options: &ConvertOptions,
    kind: JobKind,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<ConvertReport, Error> {
    let started = Instant::now();
    let mut destination = Destination::new(&options.output);
    let (mut report, manifest) = build(options, kind, &mut destination, progress)?;
    if let Some(mut manifest) = manifest {
        report.add_replacement(destination.commit(&mut manifest)?);
        report.add_folder_warnings(&destination, &manifest);
    }
    report.seconds = started.elapsed().as_secs_f64();
    Ok(report)
}

/// [`convert`], up to the point at which the checkpoint is whole. The caller decides whether it takes the folder.
pub(crate) fn convert_candidate(
    options: &ConvertOptions,
    destination: &mut Destination,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<(ConvertReport, Manifest), Error> {
    let (report, manifest) = build(options, JobKind::Convert, destination, progress)?;
    Ok((report, manifest.expect("a candidate is neither a dry run nor a part")))
}

/// There is no manifest after a dry run or a part.
fn build(
    options: &ConvertOptions,
    kind: JobKind,
    destination: &mut Destination,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<(ConvertReport, Option<Manifest>), Error> {
    options.check()?;
    let (workers, kernels) = options.resources.resolve()?;
    let source = match kind {
        JobKind::Convert => Source::with_adapters(&options.source, &options.recipe.adapters, &options.resources)?,
        JobKind::Repack => Source::open(&options.source, &options.resources)?,
    };
    let conversion = Conversion { options, kind, source: &source, workers: &workers, kernels, progress };
    let (mut report, manifest) = source.vouch_for(conversion.plan_and_write(destination))?;
    report.warnings.extend(source.warnings());
    Ok((report, manifest))
}

struct Conversion<'a> {
    options: &'a ConvertOptions,
    kind: JobKind,
    source: &'a Source,
    workers: &'a rayon::ThreadPool,
    kernels: Kernels,
    progress: &'a (dyn Fn(Progress) + Sync),
}

impl Conversion<'_> {
    fn plan_and_write(&self, destination: &mut Destination) -> Result<(ConvertReport, Option<Manifest>), Error> {
        let Self { options, source, .. } = *self;
        let output = &options.output;
        let mut model = self.open_model()?;
        let tie_warning = self.untie_trained_head(&mut model)?;
        let plan = match self.kind {
            JobKind::Repack => Plan::repack(&mut model, &options.recipe)?,
            JobKind::Convert => {
                let notes = adapt(&mut model, &options.recipe);
                Plan::new(&model, &options.recipe, notes)?
            }
        };
        let settings = self.settings(&plan)?;
        self.check_apart(&plan, destination)?;
        let prepared = self.prepare_calibration(&plan, settings)?;

        let mut report = ConvertReport::planned(&plan, source, output, settings);
        report.warnings.extend(tie_warning);
        let mut space = Space::default();
        if let Some(prepared) = &prepared {
            prepared.add_space(&mut space, output, options.resources.scratch.as_deref())?;
            report.add_calibration(prepared);
        }
        if options.dry_run {
            self.dry_run(&plan, settings, space, &mut report)?;
            return Ok((report, None));
        }

        let origin = Origin::new(source, &plan, self.kind)?;
        report.warnings.extend(origin.warning.clone());
        let source_name = source.recorded_name.clone();
        let mut job = Job::prepare(&plan, source_name, report.calibration.clone(), destination, settings)?;
        let mut extras = None;
        let was_finished = job.is_finished();
        if was_finished {
            report.outcome = if job.path() == output { Outcome::UpToDate } else { Outcome::Written };
            report.reused_shards = settings.shards(&plan).len() as u64;
        } else {
            report.outcome = if options.part.is_some() { Outcome::PartWritten } else { Outcome::Written };
            let writing = Writing { source, options, settings, prepared: prepared.as_ref(), progress: self.progress };
            let mut to_hash: Vec<_> = job.sources().into_iter().map(|(file, _)| file.to_owned()).collect();
            to_hash.retain(|_| origin.hashes_source && job.writes_extras());
            let written = source.vouch_for(source.hashing(&to_hash, || writing.run(&mut job, space, &mut report)));
            if let Some(fault) = written.as_ref().err().and_then(Error::source_fault) {
                job.discard_if_source_is_bad(fault);
            }
            let calibrated = written?;
            if job.writes_extras() {
                extras = Some(self.extras(&plan, &origin, calibrated, &mut report)?);
            }
        }
        let ended = job.finish(extras)?;
        report.add_results(&plan, &ended);
        let Ended::Whole(mut manifest) = ended else { return Ok((report, None)) };
        if was_finished && options.part.is_none() {
            // The job has just held every source byte against the digests of the shards.
            if options.recipe.hash_source == Some(true) && manifest.source.hashes.files.is_empty() {
                manifest.source.hashes = source.vouch_for(self.workers.install(|| origin.hashes()))?;
            }
            if destination.amend(&manifest)? {
                report.warnings.push(NEW_STATEMENT.into());
            }
        }
        Ok((report, Some(*manifest)))
    }

    /// Refuses a limit on memory before the model's tables, or the plan's, could pass it.
    fn open_model(&self) -> Result<Model<'_>, Error> {
        let limit = self.options.resources.memory;
        if let Some(limit) = limit {
            Budget::check_tables(estimate_tensors(self.source)?, None, limit)?;
        }
        let model = self.workers.install(|| self.source.model())?;
        if let Some(limit) = limit {
            Budget::check_tables(model.checkpoint.tensors.len() as u64, Some(model.weights.len() as u64), limit)?;
        }
        Ok(model)
    }

    /// Unties a head that differs from the embedding, and gives the warning. A dry run downloads neither to compare.
    fn untie_trained_head(&self, model: &mut Model) -> Result<Option<String>, Error> {
        if self.options.dry_run && model.head_is_remote() {
            let warning =
                "the config ties the head, and one is on disk. The run unties it if it differs from the embedding";
            return Ok(Some(warning.into()));
        }
        Ok(model.use_trained_head()?)
    }

    fn settings(&self, plan: &Plan) -> Result<Settings<'_>, Error> {
        let Self { options, workers, kernels, .. } = *self;
        // Beside a calibration, the writer takes its default share of memory.
        let memory_limit = if options.recipe.needs_data() { None } else { options.resources.memory };
        let budget = Budget::new(plan, workers.current_num_threads(), memory_limit)?;
        Ok(Settings { workers, kernels, budget, overwrite: options.overwrite, part: options.part })
    }

    /// `None` if the recipe does not run the model.
    fn prepare_calibration<'p>(&self, plan: &'p Plan<'p>, settings: Settings) -> Result<Option<Prepared<'p>>, Error> {
        let resources = &self.options.resources;
        let choose_device = || self.workers.install(|| Compute::choose(resources, self.kernels));
        if !self.options.recipe.needs_data() {
            // Plain rounding runs on the CPU, but a GPU that is asked for is checked all the same.
            if matches!(resources.device, Device::Cuda(_)) {
                choose_device()?;
            }
            return Ok(None);
        }
        let compute = match self.planned_gpu() {
            Some(name) => Compute::planned(name, resources, self.kernels)?,
            None => choose_device()?,
        };
        let prepared = self.workers.install(|| Prepared::new(plan, self.options, settings.budget.peak, compute))?;
        Ok(Some(prepared))
    }

    /// A dry run that asks for CUDA on a machine without a GPU plans for the one that is to serve the result.
    fn planned_gpu(&self) -> Option<&str> {
        let ConvertOptions { recipe, resources, dry_run, planned_gpu, .. } = self.options;
        let lacks_gpu = || *dry_run && matches!(resources.device, Device::Cuda(_)) && !Installation::survey().has_gpu;
        planned_gpu.as_deref().or_else(|| recipe.gpu.as_deref().filter(|_| lacks_gpu()))
    }

    /// Reports a shortage of disk space, and the files that a real run would replace.
    fn dry_run(
        &self,
        plan: &Plan,
        settings: Settings,
        mut space: Space,
        report: &mut ConvertReport,
    ) -> Result<(), Error> {
        let output = &self.options.output;
        space.add(output, settings.shards(plan).iter().map(|shard| shard.data_bytes()).sum())?;
        if let Err(shortage) = space.check("Free some first") {
            report.warnings.push(shortage.to_string());
        }
        let source_name = self.source.recorded_name.clone();
        let calibration = report.calibration.clone();
        let replacement = self.workers.install(|| preview(plan, source_name, calibration, output, settings))?;
        report.add_replacement(replacement);
        Ok(())
    }

    /// Refuses an output that overlaps the source's files.
    fn check_apart(&self, plan: &Plan, destination: &Destination) -> Result<(), Error> {
        let shards = plan.model.checkpoint.shards.iter().map(|shard| &shard.file);
        let companions = plan.companions.copied.iter().map(|companion| &companion.file);
        let protected = self.source.protected_paths(shards.chain(companions));
        check_apart(destination.path(), protected.clone())?;
        Ok(check_apart(&destination.candidate_path()?, protected)?)
    }

    /// The model card and the reports that go beside the weights.
    fn extras(
        &self,
        plan: &Plan,
        origin: &Origin,
        calibrated: Option<Calibrated>,
        report: &mut ConvertReport,
    ) -> Result<Extras, Error> {
        let engines = engine_reports(plan, Path::new("."));
        let commands: Vec<_> = engines.into_iter().flat_map(|engine| engine.commands).collect();
        let record = calibrated.as_ref().map(|calibration| &calibration.record);
        let provenance = self.workers.install(|| origin.provenance(&mut report.warnings))?;
        let card = model_card(plan, &self.source.recorded_name, record, &provenance, &commands, &mut report.warnings)?;

        let capacity = if self.kind == JobKind::Convert && plan.grouped.is_none() {
            self.workers.install(|| crate::capacity::of_conversion(plan))
        } else {
            None
        };
        Ok(Extras { calibrated, capacity: capacity.map(|sizes| serde_json::json!(sizes)), card, provenance })
    }
}
