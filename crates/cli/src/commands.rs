//! Runs each command's job, and gathers all that there is to say of it.

use std::path::PathBuf;

use clap::CommandFactory;
use clap_complete::Shell;
use narrowcast_jobs::{
    BatchOptions, BatchStage, CheckOptions, CompareOptions, ConvertOptions, ConvertReport, DoctorOptions, Error,
    ErrorReport, ExportReport, JobStatus, LogitsOptions, Progress, ReferenceOptions, RepackOptions, SearchOptions,
    Stage, Stop, VerifyOptions,
};
use serde::Serialize;

use crate::args::{CapacityArgs, Cli, Command, CompareArgs, SearchArgs, VerifyArgs};
use crate::html::{self, HtmlFile};
use crate::render::{self, printable};

/// How far a job has come.
pub enum Update {
    /// A conversion's.
    Bytes(Progress),
    /// That of a run through a model.
    Stage(Stage),
    /// A batch's.
    Job(BatchStage),
}

/// A job that has ended with a report.
#[derive(Default)]
pub struct Finished {
    /// The report for programs.
    pub json: String,
    /// The report for people.
    pub text: String,
    /// What the user should know.
    pub warnings: Vec<String>,
    /// Why checks have failed.
    pub failures: Vec<String>,
    /// Why jobs of a batch could not be done.
    pub job_errors: Vec<String>,
    /// Why the report's page could not be written.
    pub page_error: Option<Error>,
}

#[derive(Serialize)]
struct Document<'a, T> {
    #[serde(flatten)]
    report: &'a T,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<ErrorReport>,
}

impl Finished {
    fn new<T: Serialize>(report: &T, render: fn(&T) -> String, warnings: &[String]) -> Self {
        Self::with_page(report, render, warnings, None)
    }

    /// A long job's report is worth having even if its page could not be written.
    fn with_page<T: Serialize>(
        report: &T,
        render: fn(&T) -> String,
        warnings: &[String],
        page_error: Option<Error>,
    ) -> Self {
        let document = Document { report, error: page_error.as_ref().map(Error::report) };
        // Only a path that is not UTF-8 can fail, in a recipe.
        let json = serde_json::to_string_pretty(&document).unwrap_or_else(|problem| {
            let error = Error::new(narrowcast_jobs::ErrorKind::Options, format!("the report is no JSON: {problem}"));
            crate::output::error_document(&error.report())
        });
        Self { json, text: printable(&render(report)), warnings: warnings.to_vec(), page_error, ..Self::default() }
    }

    fn failing_with(self, failure: Option<String>) -> Self {
        Self { failures: Vec::from_iter(failure), ..self }
    }
}

pub fn run(command: Command, stop: &Stop, progress: &(dyn Fn(Update) + Sync)) -> Result<Finished, Error> {
    let runner = CommandRunner { stop, progress };
    match command {
        Command::Convert(args) => runner.convert(args.into_options()?),
        Command::Repack(args) => runner.repack((*args).into()),
        Command::Place(args) => {
            let report = narrowcast_jobs::place(&(*args).into())?;
            Ok(Finished::new(&report, render::place, &report.warnings))
        }
        Command::Verify(args) => runner.verify(*args),
        Command::Compare(args) => runner.compare(*args),
        Command::Search(args) => runner.search(*args),
        Command::Reference(args) => runner.reference((*args).into()),
        Command::Logits(args) => runner.logits((*args).into()),
        Command::Capacity(args) => capacity(*args),
        Command::Doctor(args) => runner.doctor((*args).into()),
        Command::Batch(args) => runner.batch((*args).into()),
        Command::Check(args) => runner.check((*args).into()),
        Command::Finish { out } => runner.finish(out),
        Command::Inspect { model } => Ok(Finished::new(&narrowcast_jobs::inspect(model)?, render::inspect, &[])),
        Command::Completions { shell } => Ok(completions(shell)),
    }
}

/// Holds what every long job is given.
struct CommandRunner<'a> {
    stop: &'a Stop,
    progress: &'a (dyn Fn(Update) + Sync),
}

impl CommandRunner<'_> {
    fn convert(&self, mut options: ConvertOptions) -> Result<Finished, Error> {
        options.resources.stop = self.stop.clone();
        narrowcast_jobs::convert_with_progress(&options, |done| (self.progress)(Update::Bytes(done))).map(converted)
    }

    fn repack(&self, mut options: RepackOptions) -> Result<Finished, Error> {
        options.resources.stop = self.stop.clone();
        narrowcast_jobs::repack_with_progress(&options, |done| (self.progress)(Update::Bytes(done))).map(converted)
    }

    fn verify(&self, mut args: VerifyArgs) -> Result<Finished, Error> {
        let page = args.html.take().map(HtmlFile::new).transpose()?;
        let mut options = VerifyOptions::from(args);
        options.resources.stop = self.stop.clone();
        let report = narrowcast_jobs::verify_with_progress(&options, |stage| (self.progress)(Update::Stage(stage)))?;
        let page_error = page.and_then(|file| file.write(&html::verify(&report)).err());
        let failure = report.failures.first().map(|failure| failure.message.clone());
        Ok(Finished::with_page(&report, render::verify::verify, &report.warnings, page_error).failing_with(failure))
    }

    fn compare(&self, mut args: CompareArgs) -> Result<Finished, Error> {
        let page = args.html.take().map(HtmlFile::new).transpose()?;
        let mut options = CompareOptions::from(args);
        options.resources.stop = self.stop.clone();
        let report = narrowcast_jobs::compare_with_progress(&options, |stage| (self.progress)(Update::Stage(stage)))?;
        let page_error = page.and_then(|file| file.write(&html::compare(&report)).err());
        Ok(Finished::with_page(&report, render::compare::compare, &report.warnings, page_error))
    }

    fn search(&self, mut args: SearchArgs) -> Result<Finished, Error> {
        let page = args.html.take().map(HtmlFile::new).transpose()?;
        let mut options = SearchOptions::from(args);
        options.resources.stop = self.stop.clone();
        let report = narrowcast_jobs::search_with_progress(&options, |stage| (self.progress)(Update::Stage(stage)))?;
        let page_error = page.and_then(|file| file.write(&html::search(&report)).err());
        Ok(Finished::with_page(&report, render::search::search, &report.warnings, page_error))
    }

    fn reference(&self, mut options: ReferenceOptions) -> Result<Finished, Error> {
        options.resources.stop = self.stop.clone();
        narrowcast_jobs::reference_with_progress(&options, |stage| (self.progress)(Update::Stage(stage))).map(exported)
    }

    fn logits(&self, mut options: LogitsOptions) -> Result<Finished, Error> {
        options.resources.stop = self.stop.clone();
        narrowcast_jobs::logits_with_progress(&options, |stage| (self.progress)(Update::Stage(stage))).map(exported)
    }

    fn doctor(&self, mut options: DoctorOptions) -> Result<Finished, Error> {
        options.resources.stop = self.stop.clone();
        let report = narrowcast_jobs::doctor(&options)?;
        let failed = report.checks.iter().find(|check| !check.passed);
        let failure = failed.map(|check| format!("the GPU differs from the CPU in `{}`. Use --device cpu", check.name));
        Ok(Finished::new(&report, render::doctor, &report.warnings).failing_with(failure))
    }

    fn batch(&self, mut options: BatchOptions) -> Result<Finished, Error> {
        options.resources.stop = self.stop.clone();
        options.page = Some(html::batch);
        let report = narrowcast_jobs::batch_with_progress(&options, |stage| (self.progress)(Update::Job(stage)))?;
        let mut finished = Finished::new(&report, render::release::batch, &[]);
        for job in &report.jobs {
            let of_job = |message: &String| format!("{}: {message}", job.name);
            finished.warnings.extend(job.warnings.iter().map(of_job));
            let problems =
                if job.status == JobStatus::Failed { &mut finished.failures } else { &mut finished.job_errors };
            problems.extend(job.message.iter().map(of_job));
        }
        Ok(finished)
    }

    fn check(&self, mut options: CheckOptions) -> Result<Finished, Error> {
        options.resources.stop = self.stop.clone();
        let report = narrowcast_jobs::check(&options)?;
        let failure = report.problems.first().map(|problem| problem.message.clone());
        Ok(Finished::new(&report, render::release::check, &report.warnings).failing_with(failure))
    }

    fn finish(&self, out: PathBuf) -> Result<Finished, Error> {
        Ok(Finished::new(&narrowcast_jobs::finish_until(out, self.stop)?, render::release::finish, &[]))
    }
}

fn converted(report: ConvertReport) -> Finished {
    Finished::new(&report, render::convert, &render::warnings(&report))
}

fn exported(report: ExportReport) -> Finished {
    Finished::new(&report, render::verify::export, &report.warnings)
}

fn capacity(mut args: CapacityArgs) -> Result<Finished, Error> {
    let page = args.html.take().map(HtmlFile::new).transpose()?;
    let report = narrowcast_jobs::capacity(&args.into_options()?)?;
    let page_error = page.and_then(|file| file.write(&html::capacity(&report)).err());
    let misfit = report.setup.as_ref().filter(|setup| !setup.fits).map(|setup| setup.reason.clone());
    let failure = report.context_refusal.clone().or(misfit);
    Ok(Finished::with_page(&report, render::capacity::capacity, &report.warnings, page_error).failing_with(failure))
}

fn completions(shell: Shell) -> Finished {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "narrowcast", &mut script);
    let text = String::from_utf8_lossy(&script).into_owned();
    Finished { json: text.clone(), text, ..Finished::default() }
}
