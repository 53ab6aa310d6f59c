//! The batch from end to end.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::{Resources, Source};

use crate::Error;
use crate::batch::job_file::{self, BatchJob};
use crate::batch::steps::Steps;
use crate::batch::{BatchReport, JobReport, JobStatus, results};

/// Which jobs to run, and how.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchOptions {
    /// The TOML job file.
    pub jobs: PathBuf,
    /// Validate every job, but write nothing and download no weights.
    pub dry_run: bool,
    /// Also replace folders that no batch made, or that have changed since.
    pub overwrite: bool,
    /// Limits on what each job uses.
    pub resources: Resources,
}

impl BatchOptions {
    /// Options with every other field at its default.
    pub fn new(jobs: impl Into<PathBuf>) -> Self {
        Self { jobs: jobs.into(), dry_run: false, overwrite: false, resources: Resources::default() }
    }
}

/// How far a batch has come.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct BatchStage {
    /// The job's name.
    pub job: String,
    /// What it is doing, such as `converting`.
    pub step: &'static str,
    /// The work of that step that is done.
    pub done: u64,
    /// All of it, in the same unit.
    pub total: u64,
}

/// Runs a job file. A job that fails is in a report that has not `passed`, not an error.
pub fn batch(options: &BatchOptions, progress: &(dyn Fn(BatchStage) + Sync)) -> Result<BatchReport, Error> {
    let started = Instant::now();
    options.resources.resolve().map_err(|error| Error::options(error.to_string()))?;
    let (output, mut jobs) = job_file::read(&options.jobs).map_err(Error::options)?;
    results::check_place(&output, options.overwrite)?;
    let planned = validate(&mut jobs, &output, options, progress)?;
    let mut report =
        BatchReport { version: 1, output: output.display().to_string(), passed: false, jobs: planned, seconds: 0.0 };
    if options.dry_run {
        return Ok(report);
    }
    let _lock = results::lock(&output)?;
    // An earlier run's results must not outlive the start of this one.
    results::write(&output, &report)?;
    for (turn, job) in jobs.iter().enumerate() {
        let begun = Instant::now();
        let entry = &mut report.jobs[turn];
        if let Err(error) = (Steps { job, output: &output, options, progress }).run(entry) {
            entry.status = JobStatus::Error;
            entry.message = Some(error.to_string());
        }
        entry.seconds = begun.elapsed().as_secs_f64();
        report.seconds = started.elapsed().as_secs_f64();
        report.passed = report.jobs.iter().all(|job| job.status == JobStatus::Passed);
        results::write(&output, &report)?;
    }
    Ok(report)
}

/// Pins each Hub source to one commit, and names every job that could not run.
fn validate(
    jobs: &mut [BatchJob],
    output: &Path,
    options: &BatchOptions,
    progress: &(dyn Fn(BatchStage) + Sync),
) -> Result<Vec<JobReport>, Error> {
    let mut pinned = HashMap::new();
    let mut planned = Vec::new();
    let mut problems = String::new();
    let folders = Vec::from_iter(jobs.iter().map(|job| job.source.clone()).filter(|source| source.exists()));
    for job in jobs.iter_mut() {
        let source = pinned.entry(job.source.clone()).or_insert_with(|| pin(&job.source)).clone();
        let checked = source.and_then(|source| {
            job.source = source;
            Steps { job, output, options, progress }.validate(&folders).map_err(|error| error.to_string())
        });
        match checked {
            Ok(report) => planned.push(report),
            Err(problem) => problems += &format!("\n  {}: {problem}", job.name),
        }
    }
    match jobs.len() - planned.len() {
        0 => Ok(planned),
        count => Err(Error::options(format!(
            "{}: {count} of {} jobs cannot run, so none has started.{problems}",
            options.jobs.display(),
            jobs.len()
        ))),
    }
}

fn pin(source: &Path) -> Result<PathBuf, String> {
    let opened = Source::open(source).map_err(|error| error.to_string())?;
    Ok(if source.exists() { source.to_owned() } else { opened.recorded_name.into() })
}
