//! The conversion from end to end.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use narrowcast_execute::{Budget, Job, Manifest, Observer, Settings, Space, check_apart};
use narrowcast_hub::LOOKAHEAD;
use narrowcast_job::{Resources, Source};
use narrowcast_plan::{OutputShard, Plan, Recipe};
use narrowcast_weights::{Model, Weight};
use sha2::{Digest, Sha256};

use crate::{ConvertReport, Error, Outcome};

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
            resources: Resources::default(),
        }
    }
}

/// How far a conversion has come, in bytes of the source that this run has to convert.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Converted so far.
    pub done_bytes: u64,
    /// To convert in all.
    pub total_bytes: u64,
    /// To download in all, as the conversion goes.
    pub download_bytes: u64,
}

/// Converts a checkpoint. `progress` is called often, from several threads.
pub fn convert(options: &ConvertOptions, progress: &(dyn Fn(Progress) + Sync)) -> Result<ConvertReport, Error> {
    let started = Instant::now();
    let (workers, kernels) = options.resources.resolve()?;
    let source = Source::open(&options.source)?;
    let model = workers.install(|| Model::open(&source))?;
    let plan = Plan::new(&model, &options.recipe)?;
    let budget = Budget::new(&plan, workers.current_num_threads(), options.resources.memory)?;
    let settings = Settings { workers: &workers, kernels, budget, overwrite: options.overwrite };
    check_apart(&options.output, source.protected_paths(&model.checkpoint))?;

    let mut report = ConvertReport::planned(&plan, &options.output, settings);
    if options.dry_run {
        let mut space = Space::default();
        space.add(&options.output, plan.weight_bytes())?;
        report.warnings.extend(space.check("Free some first").err().map(|shortage| shortage.to_string()));
    } else {
        let job = Job::prepare(&plan, source.recorded_name.clone(), &options.output, settings)?;
        report.outcome = if job.is_finished() { Outcome::UpToDate } else { Outcome::Written };
        report.reused_shards = report.shards - job.pending().len() as u64;
        report.add_errors(run(job, &plan, &source, options, progress)?);
    }
    report.seconds = started.elapsed().as_secs_f64();
    Ok(report)
}

fn run(
    job: Job,
    plan: &Plan,
    source: &Source,
    options: &ConvertOptions,
    progress: &(dyn Fn(Progress) + Sync),
) -> Result<Manifest, Error> {
    let private_folder = (options.drop_downloads && source.hub.is_some()).then(|| match &options.resources.scratch {
        Some(scratch) => scratch.join(scratch_name(&options.output)),
        None => job.downloads(),
    });
    let files: Vec<_> = job.sources().into_iter().map(|(file, _)| file.to_owned()).collect();
    let download_bytes = files.iter().map(|file| source.missing_bytes(file)).sum();
    let mut space = Space::default();
    space.add(&options.output, job.growth())?;
    match &private_folder {
        Some(folder) => space.add(folder, peak_downloads(&job, source).min(download_bytes))?,
        None => space.add(&source.root, download_bytes)?,
    }
    let can_drop = download_bytes > 0 && private_folder.is_none();
    space.check(if can_drop { "Free some, or pass --drop-downloads" } else { "Free some, or choose another place" })?;
    job.begin()?;

    let source_bytes = |shard: &OutputShard| plan.weights_of(shard).map(Weight::bytes).sum::<u64>();
    let start =
        Progress { done_bytes: 0, total_bytes: job.pending().into_iter().map(source_bytes).sum(), download_bytes };
    progress(start);
    let observer = Watcher { source, start, done: AtomicU64::new(0), progress };
    let Some(hub) = &source.hub else { return Ok(job.run(&observer)?) };
    let manifest = hub.run(files, private_folder.clone(), || job.run(&observer))?;
    // Only lock files are left there.
    private_folder.and_then(|folder| fs::remove_dir_all(folder).ok());
    Ok(manifest)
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

struct Watcher<'a> {
    source: &'a Source,
    start: Progress,
    done: AtomicU64,
    progress: &'a (dyn Fn(Progress) + Sync),
}

impl Observer for Watcher<'_> {
    fn advance(&self, source_bytes: u64) {
        let done_bytes = self.done.fetch_add(source_bytes, Ordering::Relaxed) + source_bytes;
        (self.progress)(Progress { done_bytes, ..self.start });
    }

    fn release(&self, file: &str) {
        self.source.hub.iter().for_each(|hub| hub.release(file));
    }
}
