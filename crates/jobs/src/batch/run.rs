//! The batch from end to end.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::Instant;

use narrowcast_writer::Sources;

use super::job_file::{self, BatchJob};
use super::steps::Steps;
use super::{BatchOptions, BatchReport, BatchStage, JobReport, JobStatus, results};
use crate::{Error, Source};

/// Runs a job file. A job that fails is in a report that has not `passed`, not an error.
pub(crate) fn batch(options: &BatchOptions, progress: &(dyn Fn(BatchStage) + Sync)) -> Result<BatchReport, Error> {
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
        let job_started = Instant::now();
        let entry = &mut report.jobs[turn];
        let steps = Steps { job, output: &output, options, progress };
        if let Err(error) = steps.run(entry) {
            entry.status = JobStatus::Error;
            entry.message = Some(error.to_string());
        }
        entry.seconds = job_started.elapsed().as_secs_f64();
        report.seconds = started.elapsed().as_secs_f64();
        report.passed = report.jobs.iter().all(|listed| listed.status == JobStatus::Passed);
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
    let models: BTreeSet<_> = jobs.iter_mut().flat_map(BatchJob::models).map(|model| model.clone()).collect();
    let folders = Sources::new(models.into_iter().filter(|model| model.exists()))?;
    for job in jobs.iter_mut() {
        let pin_once = |model: &mut PathBuf| {
            let outcome = pinned.entry(model.clone()).or_insert_with(|| pin(model).map_err(|error| error.to_string()));
            outcome.clone().map(|pinned_model| *model = pinned_model)
        };
        let are_pinned = job.models().try_for_each(pin_once);
        let checked = are_pinned.and_then(|()| {
            Steps { job, output, options, progress }.validate(&folders).map_err(|error| error.to_string())
        });
        match checked {
            Ok(report) => planned.push(report),
            Err(problem) => problems += &format!("\n  {}: {problem}", job.name),
        }
    }
    let invalid = jobs.len() - planned.len();
    if invalid > 0 {
        return Err(Error::options(format!(
            "{}: {invalid} of {} jobs cannot run, so none has started.{problems}",
            options.jobs.display(),
            jobs.len()
        )));
    }
    Ok(planned)
}

/// A folder as it is, or a Hub id with its commit.
fn pin(source: &Path) -> Result<PathBuf, Error> {
    let opened = Source::open(source)?;
    Ok(if source.exists() { source.to_owned() } else { opened.recorded_name.into() })
}
