//! Runs each command's job, prints its report and chooses the exit code.

use std::path::PathBuf;

use clap::CommandFactory;
use clap_complete::Shell;
use narrowcast_jobs::{
    BatchOptions, CheckOptions, ConvertOptions, DoctorOptions, JobStatus, LogitsOptions, PlaceOptions,
    ReferenceOptions, RepackOptions,
};

use crate::args::{CapacityArgs, Cli, Command, VerifyArgs};
use crate::html::{self, HtmlFile};
use crate::output::{self, Exit};
use crate::progress::Bar;
use crate::render;

pub fn run(Cli { command, json, quiet }: Cli) -> anyhow::Result<Exit> {
    let runner = CommandRunner { json, quiet };
    match command {
        Command::Convert(args) => runner.convert(&args.into_options()?),
        Command::Repack(args) => runner.repack(&(*args).into()),
        Command::Place(args) => runner.place(&(*args).into()),
        Command::Verify(args) => runner.verify(*args),
        Command::Reference(args) => runner.reference(&(*args).into()),
        Command::Logits(args) => runner.logits(&(*args).into()),
        Command::Capacity(args) => runner.capacity(*args),
        Command::Doctor(args) => runner.doctor(&(*args).into()),
        Command::Batch(args) => runner.batch(&(*args).into()),
        Command::Check(args) => runner.check(&(*args).into()),
        Command::Finish { out } => runner.finish(out),
        Command::Inspect { model } => runner.inspect(model),
        Command::Completions { shell } => completions(shell),
    }
}

/// Holds the flags that every command takes.
struct CommandRunner {
    json: bool,
    quiet: bool,
}

impl CommandRunner {
    fn convert(&self, options: &ConvertOptions) -> anyhow::Result<Exit> {
        let report = Bar::during(self.quiet, |bar| {
            narrowcast_jobs::convert_with_progress(options, |done| bar.show_bytes(done))
        })?;
        output::report(&report, self.json, render::convert, &render::warnings(&report))?;
        Ok(Exit::Success)
    }

    fn repack(&self, options: &RepackOptions) -> anyhow::Result<Exit> {
        let report =
            Bar::during(self.quiet, |bar| narrowcast_jobs::repack_with_progress(options, |done| bar.show_bytes(done)))?;
        output::report(&report, self.json, render::convert, &render::warnings(&report))?;
        Ok(Exit::Success)
    }

    fn place(&self, options: &PlaceOptions) -> anyhow::Result<Exit> {
        let report = narrowcast_jobs::place(options)?;
        output::report(&report, self.json, render::place, &report.warnings)?;
        Ok(Exit::Success)
    }

    fn verify(&self, mut args: VerifyArgs) -> anyhow::Result<Exit> {
        let page = args.html.take().map(HtmlFile::new).transpose()?;
        let options = args.into();
        let report = Bar::during(self.quiet, |bar| {
            narrowcast_jobs::verify_with_progress(&options, |stage| bar.show_stage(stage))
        })?;
        output::report(&report, self.json, render::verify::verify, &report.warnings)?;
        if let Some(page) = page {
            page.write(&html::verify(&report))?;
        }
        match report.failures.first() {
            Some(failure) => Ok(output::failure(&failure.message)),
            None => Ok(Exit::Success),
        }
    }

    fn reference(&self, options: &ReferenceOptions) -> anyhow::Result<Exit> {
        let report = Bar::during(self.quiet, |bar| {
            narrowcast_jobs::reference_with_progress(options, |stage| bar.show_stage(stage))
        })?;
        output::report(&report, self.json, render::verify::export, &report.warnings)?;
        Ok(Exit::Success)
    }

    fn logits(&self, options: &LogitsOptions) -> anyhow::Result<Exit> {
        let report = Bar::during(self.quiet, |bar| {
            narrowcast_jobs::logits_with_progress(options, |stage| bar.show_stage(stage))
        })?;
        output::report(&report, self.json, render::verify::export, &report.warnings)?;
        Ok(Exit::Success)
    }

    fn capacity(&self, mut args: CapacityArgs) -> anyhow::Result<Exit> {
        let page = args.html.take().map(HtmlFile::new).transpose()?;
        let report = narrowcast_jobs::capacity(&args.into_options()?)?;
        output::report(&report, self.json, render::capacity::capacity, &report.warnings)?;
        if let Some(page) = page {
            page.write(&html::capacity(&report))?;
        }
        if let Some(reason) = &report.context_refusal {
            return Ok(output::failure(reason));
        }
        match &report.setup {
            Some(setup) if !setup.fits => Ok(output::failure(&setup.reason)),
            _ => Ok(Exit::Success),
        }
    }

    fn doctor(&self, options: &DoctorOptions) -> anyhow::Result<Exit> {
        let report = Bar::during(self.quiet, |_| narrowcast_jobs::doctor(options))?;
        output::report(&report, self.json, render::doctor, &report.warnings)?;
        match report.checks.iter().find(|check| !check.passed) {
            Some(check) => {
                Ok(output::failure(&format!("the GPU differs from the CPU in `{}`. Use --device cpu", check.name)))
            }
            None => Ok(Exit::Success),
        }
    }

    fn batch(&self, options: &BatchOptions) -> anyhow::Result<Exit> {
        let report =
            Bar::during(self.quiet, |bar| narrowcast_jobs::batch_with_progress(options, |stage| bar.show_job(stage)))?;
        let mut warnings = Vec::new();
        for job in &report.jobs {
            warnings.extend(job.warnings.iter().map(|warning| format!("{}: {warning}", job.name)));
        }
        output::report(&report, self.json, render::release::batch, &warnings)?;

        let mut worst = Exit::Success;
        for job in &report.jobs {
            let Some(message) = &job.message else { continue };
            let line = format!("{}: {message}", job.name);
            let exit = if job.status == JobStatus::Failed { output::failure(&line) } else { output::error(&line) };
            worst = worst.max(exit);
        }
        Ok(worst)
    }

    fn check(&self, options: &CheckOptions) -> anyhow::Result<Exit> {
        let report = Bar::during(self.quiet, |_| narrowcast_jobs::check(options))?;
        output::report(&report, self.json, render::release::check, &report.warnings)?;
        match report.problems.first() {
            Some(problem) => Ok(output::failure(&problem.message)),
            None => Ok(Exit::Success),
        }
    }

    fn finish(&self, out: PathBuf) -> anyhow::Result<Exit> {
        let report = Bar::during(self.quiet, |_| narrowcast_jobs::finish(out))?;
        output::report(&report, self.json, render::release::finish, &[])?;
        Ok(Exit::Success)
    }

    fn inspect(&self, model: PathBuf) -> anyhow::Result<Exit> {
        let report = narrowcast_jobs::inspect(model)?;
        output::report(&report, self.json, render::inspect, &[])?;
        Ok(Exit::Success)
    }
}

fn completions(shell: Shell) -> anyhow::Result<Exit> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "narrowcast", &mut script);
    output::line(&String::from_utf8(script)?)?;
    Ok(Exit::Success)
}
