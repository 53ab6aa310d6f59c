//! The batch from end to end.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::Instant;

use narrowcast_writer::Sources;

use super::job_file::{self, BatchJob};
use super::steps::Steps;
use super::{BatchOptions, BatchReport, BatchStage, JobReport, JobStatus, results};
use crate::source::hashes::KnownHashes;
use crate::{Error, Resources, Source};

/// Runs a job file. A job that fails is in a report that has not `passed`, not an error.
pub(crate) fn batch(options: &BatchOptions, progress: &(dyn Fn(BatchStage) + Sync)) -> Result<BatchReport, Error> {
    let started = Instant::now();
    options.resources.resolve()?;
    let mut options = options.clone();
    options.resources.known_hashes = Some(KnownHashes::default());
    let options = &options;
    let (output, mut jobs) = job_file::read(&options.jobs).map_err(Error::options)?;
    results::check_place(&output, options.overwrite)?;
    let planned = validate(&mut jobs, &output, options, progress)?;
    let mut report = BatchReport {
        version: 1,
        output: output.display().to_string(),
        passed: false,
        jobs: planned,
        error: None,
        seconds: 0.0,
    };
    if options.dry_run {
        return Ok(report);
    }
    let _lock = results::lock(&output)?;
    // An earlier run's results must not outlive the start of this one.
    results::write(&output, &report, options)?;
    for (turn, job) in jobs.iter().enumerate() {
        let job_started = Instant::now();
        let entry = &mut report.jobs[turn];
        let steps = Steps { job, output: &output, options, progress };
        if let Err(error) = steps.run(entry) {
            options.resources.stop.check()?;
            entry.status = JobStatus::Error;
            entry.error = Some(error.report());
            entry.message = Some(error.to_string());
        }
        entry.seconds = job_started.elapsed().as_secs_f64();
        report.seconds = started.elapsed().as_secs_f64();
        report.error = report.jobs.iter().filter_map(|listed| listed.error.clone()).min_by_key(|error| error.transient);
        report.passed = report.jobs.iter().all(|listed| listed.status == JobStatus::Passed);
        results::write(&output, &report, options)?;
    }
    Ok(report)
}

/// Pins each Hub source to one commit, and names every job that could not run. The error has the kind of the first
/// problem that waiting would not cure.
fn validate(
    jobs: &mut [BatchJob],
    output: &Path,
    options: &BatchOptions,
    progress: &(dyn Fn(BatchStage) + Sync),
) -> Result<Vec<JobReport>, Error> {
    let mut pinned = HashMap::new();
    let mut planned = Vec::new();
    let mut problems = String::new();
    let mut decisive: Option<Error> = None;
    let models: BTreeSet<_> = jobs.iter_mut().flat_map(BatchJob::models).map(|model| model.clone()).collect();
    let folders = Sources::new(models.into_iter().filter(|model| model.exists()))?;
    for job in jobs.iter_mut() {
        let pin_once = |model: &mut PathBuf| {
            let outcome = pinned.entry(model.clone()).or_insert_with(|| pin(model, &options.resources));
            *model = outcome.as_ref().map_err(|error| error.reworded(error.to_string()))?.clone();
            Ok(())
        };
        let are_pinned = job.models().try_for_each(pin_once);
        let checked = are_pinned.and_then(|()| Steps { job, output, options, progress }.validate(&folders));
        options.resources.stop.check()?;
        match checked {
            Ok(report) => planned.push(report),
            Err(problem) => {
                problems += &format!("\n  {}: {problem}", job.name);
                decisive = decisive.filter(|earlier| !earlier.is_transient()).or(Some(problem));
            }
        }
    }
    let invalid = jobs.len() - planned.len();
    if let Some(error) = decisive {
        return Err(error.reworded(format!(
            "{}: {invalid} of {} jobs cannot run, so none has started.{problems}",
            options.jobs.display(),
            jobs.len()
        )));
    }
    Ok(planned)
}

/// A folder as it is, or a Hub id with its commit.
fn pin(source: &Path, resources: &Resources) -> Result<PathBuf, Error> {
    let opened = Source::open(source, resources)?;
    Ok(if source.exists() { source.to_owned() } else { opened.recorded_name.into() })
}
