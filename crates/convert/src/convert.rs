//! The conversion from end to end.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Instant;

use narrowcast_card::Card;
use narrowcast_checkpoint::{STATISTICS, Store};
use narrowcast_execute::{Budget, Calibrated, Extras, Job, Part, Settings, Space, check_apart};
use narrowcast_hub::LOOKAHEAD;
use narrowcast_job::{Compute, Device, Resources, Source};
use narrowcast_plan::{Plan, Recipe, kv_scale_name};
use narrowcast_weights::Model;
use sha2::{Digest, Sha256};

use crate::calibrated::Prepared;
use crate::report::engine_reports;
use crate::watcher::Watcher;
use crate::{ConvertReport, Error, Outcome, Progress};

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
    /// Replace another checkpoint in the output folder. Files that no loader reads are left alone.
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
        let (source, output) = (source.into(), output.into());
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
    run(options, Kind::Convert, progress)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Kind {
    Convert,
    Repack,
}

pub(crate) fn run(
    options: &ConvertOptions,
    kind: Kind,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<ConvertReport, Error> {
    let (started, ConvertOptions { recipe, resources, output, .. }) = (Instant::now(), options);
    check_part(options)?;
    let (workers, kernels) = resources.resolve()?;
    let source = Source::open(&options.source)?;
    let mut model = workers.install(|| Model::open(&source))?;
    if recipe.kv_scales == Some(true) {
        model.add_kv_scales(kv_scale_name(model.family(), recipe.engine));
    }
    // A repack leaves the loads as true as they were.
    if kind == Kind::Repack && source.files().contains_key(STATISTICS) {
        model.checkpoint.skipped.retain(|skipped| skipped.file != STATISTICS);
        model.checkpoint.companions.push(STATISTICS.to_owned());
    }
    let plan = if kind == Kind::Repack { Plan::repack(&mut model, recipe)? } else { Plan::new(&model, recipe)? };
    // Beside a calibration, writing takes its default share.
    let budget = Budget::new(&plan, workers.current_num_threads(), resources.memory.filter(|_| !recipe.needs_data()))?;
    let settings = Settings { workers: &workers, kernels, budget, overwrite: options.overwrite, part: options.part };
    check_apart(output, source.protected_paths(&plan.model.checkpoint))?;
    // Plain rounding runs on the CPU, but a GPU that is asked for is checked all the same.
    let choose = || workers.install(|| Compute::choose(resources, kernels));
    let compute = (recipe.needs_data() || matches!(resources.device, Device::Cuda(_))).then(choose).transpose()?;
    let prepare = |compute| workers.install(|| Prepared::new(&plan, budget.peak, compute));
    let prepared = compute.filter(|_| recipe.needs_data()).map(prepare).transpose()?;
    let (mut report, mut space) = (ConvertReport::planned(&plan, output, settings), Space::default());
    if let Some(prepared) = &prepared {
        prepared.add_space(&mut space, output, resources.scratch.as_deref())?;
        report.add_calibration(prepared);
    }
    if options.dry_run {
        space.add(output, settings.shards(&plan).iter().map(|shard| shard.data_bytes()).sum())?;
        report.warnings.extend(space.check("Free some first").err().map(|shortage| shortage.to_string()));
    } else {
        let mut job = Job::prepare(&plan, source.recorded_name.clone(), report.calibration.clone(), output, settings)?;
        report.outcome = match options.part {
            _ if job.is_finished() => Outcome::UpToDate,
            Some(_) => Outcome::PartWritten,
            None => Outcome::Written,
        };
        let card = job.writes_extras().then(|| model_card(&plan, &source)).transpose()?;
        let run = Run { source: &source, options, settings, progress };
        let calibrated = match job.is_finished() {
            true => {
                report.reused_shards = settings.shards(&plan).len() as u64;
                Ok(None)
            }
            false => run.write(&mut job, prepared.as_ref(), space, &mut report),
        };
        if let Err(Error::Source(error)) = &calibrated {
            job.discard_if_hopeless(error);
        }
        let calibrated = calibrated?;
        let extras = card.map(|card| {
            report.warnings.extend(card.warning);
            let is_sized = kind == Kind::Convert && plan.grouped.is_none();
            let capacity = is_sized.then(|| workers.install(|| narrowcast_capacity::of_conversion(&plan))).flatten();
            Extras { calibrated, capacity: capacity.map(|report| serde_json::json!(report)), card: card.text }
        });
        report.add_results(job.finish(extras)?);
    }
    report.seconds = started.elapsed().as_secs_f64();
    Ok(report)
}

fn model_card(plan: &Plan, source: &Source) -> Result<Card, narrowcast_checkpoint::Error> {
    let commands = engine_reports(plan, Path::new(".")).into_iter().filter_map(|engine| engine.command);
    narrowcast_card::card(plan, &source.recorded_name, &Vec::from_iter(commands))
}

fn check_part(options: &ConvertOptions) -> Result<(), narrowcast_job::Error> {
    let problem = match options.part {
        Some(_) if options.recipe.needs_data() => {
            "--part cannot divide a calibration: each layer needs the activations of all those before it. Run it on one machine"
        }
        Some(_) if options.overwrite => {
            "--part cannot go with --overwrite: parts would clear each other's work. Start from an empty folder"
        }
        _ => return Ok(()),
    };
    Err(narrowcast_job::Error::Options(problem.into()))
}

struct Run<'a> {
    source: &'a Source,
    options: &'a ConvertOptions,
    settings: Settings<'a>,
    progress: &'a (dyn Fn(Progress) + Sync),
}

impl Run<'_> {
    /// Writes the shards that are missing, while their sources download.
    fn write(
        &self,
        job: &mut Job,
        prepared: Option<&Prepared>,
        mut space: Space,
        report: &mut ConvertReport,
    ) -> Result<Option<Calibrated>, Error> {
        let Self { source, options, settings, progress } = *self;
        let resumed = prepared.map(|prepared| prepared.resume(job, settings)).transpose()?;
        report.reused_shards =
            report.part.as_ref().map_or(report.shards, |part| part.shards.len() as u64) - job.pending().len() as u64;
        report.reused_layers = resumed.as_ref().map_or(0, |resumed| resumed.layers() as u64);
        let scratch = options.resources.scratch.as_deref();
        let private_folder = (options.drop_downloads && source.hub.is_some()).then(|| {
            let part = options.part.map(|part| format!("-{}-of-{}", part.index(), part.count())).unwrap_or_default();
            scratch.map_or_else(
                || job.state(&format!("downloads{part}")),
                |scratch| scratch.join(scratch_name(&options.output) + &part),
            )
        });
        let files: Vec<_> = job.sources().into_iter().map(|(file, _)| file.to_owned()).collect();
        let download_bytes = files.iter().map(|file| source.missing_bytes(file)).sum();
        space.add(&options.output, job.growth())?;
        // A calibration holds a whole layer's files at once.
        let layer_bytes = prepared.map_or(0, |prepared| report.source_bytes / prepared.layers() as u64);
        match &private_folder {
            Some(folder) => space.add(folder, (peak_downloads(job, source) + layer_bytes).min(download_bytes))?,
            None => space.add(&source.root, download_bytes)?,
        }
        let can_drop = download_bytes > 0 && private_folder.is_none();
        space.check(if can_drop {
            "Free some, or pass --drop-downloads"
        } else {
            "Free some, or choose another place"
        })?;
        job.begin()?;

        let (layer, layers) = (report.reused_layers, prepared.map_or(0, |prepared| prepared.layers() as u64));
        let total_bytes = prepared.map_or_else(|| job.source_bytes(), |prepared| prepared.work_from(layer as usize));
        let start = Progress { done_bytes: 0, total_bytes, download_bytes, layer, layers };
        let watcher = Watcher::new(source, prepared.map(Prepared::files_of_head).unwrap_or_default(), start, progress);
        let work = || match prepared.zip(resumed) {
            Some((prepared, resumed)) => prepared.run(job, resumed, scratch, settings, &watcher).map(Some),
            None => Ok(job.write(job.pending().len(), None, &watcher).map(|()| None)?),
        };
        let Some(hub) = &source.hub else { return work() };
        let calibrated = hub.run(files, private_folder.clone(), work)?;
        private_folder.and_then(|folder| fs::remove_dir_all(folder).ok());
        Ok(calibrated)
    }
}

/// The same for a rerun, and different for conversions that share a scratch folder.
fn scratch_name(output: &Path) -> String {
    let absolute = output.canonicalize().unwrap_or_else(|_| output.to_owned());
    format!("narrowcast-{}", hex::encode(&Sha256::digest(absolute.as_os_str().as_encoded_bytes())[..8]))
}

/// The most that is on disk at once when used shards are dropped.
fn peak_downloads(job: &Job, source: &Source) -> u64 {
    let uses: Vec<_> = job.sources().into_iter().map(|(file, turns)| (source.missing_bytes(file), turns)).collect();
    let in_use = |turn| uses.iter().filter(|(_, turns)| turns.contains(&turn)).map(|(bytes, _)| bytes).sum::<u64>();
    let largest = uses.iter().map(|(bytes, _)| *bytes).max().unwrap_or(0);
    (0..job.pending().len()).map(in_use).max().unwrap_or(0) + LOOKAHEAD as u64 * largest
}
