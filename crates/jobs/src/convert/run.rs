//! The conversion from end to end.

use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::device::Compute;
use crate::{Device, Resources, Source, refuse_url};
use narrowcast_codec::Kernels;
use narrowcast_plan::{Plan, Recipe, adapt};
use narrowcast_weights::Model;
use narrowcast_writer::{
    Budget, Calibrated, Destination, Ended, Extras, Job, Manifest, Part, Settings, Space, check_apart, preview,
};

use crate::Error;
use crate::convert::calibrated::Prepared;
use crate::convert::report::engine_reports;
use crate::convert::writing::Writing;
use crate::convert::{ConvertReport, Outcome, Progress};

/// What to convert, where to, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConvertOptions {
    /// A folder, or a Hub id: `org/name[@revision]`.
    pub source: PathBuf,
    /// The output folder.
    pub output: PathBuf,
    /// Everything that decides the output's bytes.
    pub recipe: Recipe,
    /// Plan and report, but write nothing and download no weights.
    pub dry_run: bool,
    /// Replace another checkpoint in the output folder, once the new one is whole. Only the old one's files are removed.
    pub overwrite: bool,
    /// Download shards outside the cache, and delete each once it has been converted.
    pub drop_downloads: bool,
    /// Write only a share of the shards, and leave the folder for `finish` to complete.
    pub part: Option<Part>,
    /// Limits on what the job uses.
    pub resources: Resources,
}

impl ConvertOptions {
    /// Options with every other field at its default.
    pub fn new(source: impl Into<PathBuf>, output: impl Into<PathBuf>, recipe: Recipe) -> Self {
        let source = source.into();
        let output = output.into();
        Self {
            source,
            output,
            recipe,
            dry_run: false,
            overwrite: false,
            drop_downloads: false,
            part: None,
            resources: Resources::default(),
        }
    }
}

/// Converts a checkpoint. `progress` is called often, from several threads.
pub fn convert(options: &ConvertOptions, progress: &(dyn Fn(Progress) + Sync)) -> Result<ConvertReport, Error> {
    run(options, JobKind::Convert, progress)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum JobKind {
    Convert,
    Repack,
}

pub(crate) fn run(
    options: &ConvertOptions,
    kind: JobKind,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<ConvertReport, Error> {
    let started = Instant::now();
    let mut destination = Destination::new(&options.output);
    let (mut report, manifest) = build(options, kind, &mut destination, progress)?;
    if let Some(manifest) = manifest {
        report.add_replacement(destination.commit(&manifest)?);
        report.add_folder_warnings(&destination, &manifest);
    }
    report.seconds = started.elapsed().as_secs_f64();
    Ok(report)
}

/// [`convert`], up to the point at which the checkpoint is whole. The caller decides whether it takes the folder.
pub fn convert_candidate(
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
    refuse_url(&options.output)?;
    check_part(options)?;
    let (workers, kernels) = options.resources.resolve()?;
    let source = Source::open(&options.source)?;
    let conversion = Conversion { options, kind, source: &source, workers: &workers, kernels, progress };
    let (mut report, manifest) = source.vouch_for(conversion.plan_and_write(destination))?;
    report.warnings.extend(source.warning());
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
        let Self { options, source, workers, kernels, .. } = *self;
        let ConvertOptions { recipe, resources, output, .. } = options;
        let mut model = workers.install(|| Model::open(source))?;
        let tie_warning = if options.dry_run && model.head_is_remote() {
            Some(
                "the config ties the head, and one is on disk. The run unties it if it differs from the embedding"
                    .into(),
            )
        } else {
            model.use_trained_head()?
        };
        let plan = match self.kind {
            JobKind::Repack => Plan::repack(&mut model, recipe)?,
            JobKind::Convert => {
                let notes = adapt(&mut model, recipe);
                Plan::new(&model, recipe, notes)?
            }
        };
        // Beside a calibration, writing takes its default share.
        let memory = resources.memory.filter(|_| !recipe.needs_data());
        let budget = Budget::new(&plan, workers.current_num_threads(), memory)?;
        let settings = Settings { workers, kernels, budget, overwrite: options.overwrite, part: options.part };
        self.check_apart(&plan, destination)?;
        // Plain rounding runs on the CPU, but a GPU that is asked for is checked all the same.
        let choose = || workers.install(|| Compute::choose(resources, kernels));
        let compute = (recipe.needs_data() || matches!(resources.device, Device::Cuda(_))).then(choose).transpose()?;
        let prepare = |compute| workers.install(|| Prepared::new(&plan, budget.peak, compute));
        let prepared = compute.filter(|_| recipe.needs_data()).map(prepare).transpose()?;

        let mut report = ConvertReport::planned(&plan, output, settings);
        report.warnings.extend(tie_warning);
        let mut space = Space::default();
        if let Some(prepared) = &prepared {
            prepared.add_space(&mut space, output, resources.scratch.as_deref())?;
            report.add_calibration(prepared);
        }
        let source_name = source.recorded_name.clone();
        let calibration = report.calibration.clone();
        if options.dry_run {
            space.add(output, settings.shards(&plan).iter().map(|shard| shard.data_bytes()).sum())?;
            report.warnings.extend(space.check("Free some first").err().map(|shortage| shortage.to_string()));
            report.add_replacement(workers.install(|| preview(&plan, source_name, calibration, output, settings))?);
            return Ok((report, None));
        }

        let mut job = Job::prepare(&plan, source_name, calibration, destination, settings)?;
        let mut extras = None;
        if job.is_finished() {
            report.outcome = if job.path() == output { Outcome::UpToDate } else { Outcome::Written };
            report.reused_shards = settings.shards(&plan).len() as u64;
        } else {
            report.outcome = if options.part.is_some() { Outcome::PartWritten } else { Outcome::Written };
            let writing = Writing { source, options, settings, prepared: prepared.as_ref(), progress: self.progress };
            let calibrated = source.vouch_for(writing.run(&mut job, space, &mut report));
            if let Some(error) = calibrated.as_ref().err().and_then(Error::source_fault) {
                job.discard_if_hopeless(error);
            }
            let calibrated = calibrated?;
            extras = job.writes_extras().then(|| self.extras(&plan, calibrated, &mut report)).transpose()?;
        }
        let ended = job.finish(extras)?;
        report.add_results(&ended);
        Ok((report, if let Ended::Whole(manifest) = ended { Some(*manifest) } else { None }))
    }

    fn check_apart(&self, plan: &Plan, destination: &Destination) -> Result<(), Error> {
        let shards = plan.model.checkpoint.shards.iter().map(|shard| &shard.file);
        let companions = plan.companions.copied.iter().map(|companion| &companion.file);
        let protected = self.source.protected_paths(shards.chain(companions));
        check_apart(destination.path(), protected.clone())?;
        Ok(check_apart(&destination.candidate_path()?, protected)?)
    }

    fn extras(&self, plan: &Plan, calibrated: Option<Calibrated>, report: &mut ConvertReport) -> Result<Extras, Error> {
        let commands = engine_reports(plan, Path::new(".")).into_iter().filter_map(|engine| engine.command);
        let record = calibrated.as_ref().map(|calibrated| &calibrated.record);
        let card = crate::card::card(plan, &self.source.recorded_name, record, &Vec::from_iter(commands))?;
        report.warnings.extend(card.warning);
        let is_sized = self.kind == JobKind::Convert && plan.grouped.is_none();
        let capacity = is_sized.then(|| self.workers.install(|| crate::capacity::of_conversion(plan))).flatten();
        Ok(Extras { calibrated, capacity: capacity.map(|report| serde_json::json!(report)), card: card.text })
    }
}

fn check_part(options: &ConvertOptions) -> Result<(), crate::Error> {
    let problem = match options.part {
        Some(_) if options.recipe.needs_data() => {
            "--part cannot divide a calibration: each layer needs the activations of all those before it. Run it on one machine"
        }
        Some(_) if options.overwrite => {
            "--part cannot go with --overwrite: parts would clear each other's work. Start from an empty folder"
        }
        _ => return Ok(()),
    };
    Err(Error::options(problem))
}
