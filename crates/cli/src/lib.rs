//! The command line: flags, progress, tables and exit codes. The only crate that prints.

mod args;
mod bus_error;
mod html;
mod progress;
mod render;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{CommandFactory, Parser};
use console::style;
use narrowcast_jobs::JobStatus;
use serde::Serialize;

use crate::args::{Cli, Command};
use crate::progress::Bar;

const EXIT_FAILED: u8 = 1;
const EXIT_ERROR: u8 = 2;

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    bus_error::exit_on_bus_error();
    run(Cli::parse()).unwrap_or_else(|error| {
        alert("error", &error.to_string());
        ExitCode::from(EXIT_ERROR)
    })
}

fn run(Cli { command, json, quiet }: Cli) -> anyhow::Result<ExitCode> {
    match command {
        Command::Convert(args) => {
            let options = args.into_options()?;
            let report = Bar::during(quiet, |bar| {
                narrowcast_jobs::convert_with_progress(&options, |done| bar.show_bytes(done))
            })?;
            print(&report, json, render::convert, &render::warnings(&report))?;
        }
        Command::Repack(args) => {
            let report = Bar::during(quiet, |bar| {
                narrowcast_jobs::repack_with_progress(&(*args).into(), |done| bar.show_bytes(done))
            })?;
            print(&report, json, render::convert, &render::warnings(&report))?;
        }
        Command::Verify(mut args) => {
            let page = args.html.take().map(html::HtmlFile::new).transpose()?;
            let options = (*args).into();
            let report = Bar::during(quiet, |bar| {
                narrowcast_jobs::verify_with_progress(&options, |stage| bar.show_stage(stage))
            })?;
            print(&report, json, render::verify::verify, &report.warnings)?;
            page.map_or(Ok(()), |page| page.write(&html::verify(&report)))?;
            if let Some(first) = report.failures.first() {
                alert("failed", &first.message);
                return Ok(ExitCode::from(EXIT_FAILED));
            }
        }
        Command::Reference(args) => {
            let report = Bar::during(quiet, |bar| {
                narrowcast_jobs::reference_with_progress(&(*args).into(), |stage| bar.show_stage(stage))
            })?;
            print(&report, json, render::verify::export, &report.warnings)?;
        }
        Command::Logits(args) => {
            let report = Bar::during(quiet, |bar| {
                narrowcast_jobs::logits_with_progress(&(*args).into(), |stage| bar.show_stage(stage))
            })?;
            print(&report, json, render::verify::export, &report.warnings)?;
        }
        Command::Capacity(mut args) => {
            let page = args.html.take().map(html::HtmlFile::new).transpose()?;
            let report = narrowcast_jobs::capacity(&(*args).into())?;
            print(&report, json, render::capacity::capacity, &report.warnings)?;
            page.map_or(Ok(()), |page| page.write(&html::capacity(&report)))?;
            let misfit = report.setup.filter(|setup| !setup.fits).map(|setup| setup.reason);
            if let Some(reason) = report.context_refusal.or(misfit) {
                alert("failed", &reason);
                return Ok(ExitCode::from(EXIT_FAILED));
            }
        }
        Command::Doctor(args) => {
            let report = Bar::during(quiet, |_| narrowcast_jobs::doctor(&(*args).into()))?;
            print(&report, json, render::doctor, &report.warnings)?;
            if let Some(check) = report.checks.iter().find(|check| !check.passed) {
                alert("failed", &format!("the GPU differs from the CPU in `{}`. Use --device cpu", check.name));
                return Ok(ExitCode::from(EXIT_FAILED));
            }
        }
        Command::Batch(args) => {
            let report = Bar::during(quiet, |bar| {
                narrowcast_jobs::batch_with_progress(&(*args).into(), |stage| bar.show_job(stage))
            })?;
            let warnings = report
                .jobs
                .iter()
                .flat_map(|job| job.warnings.iter().map(|warning| format!("{}: {warning}", job.name)));
            print(&report, json, render::release::batch, &Vec::from_iter(warnings))?;
            let mut code = 0;
            for (job, message) in report.jobs.iter().filter_map(|job| Some((job, job.message.as_ref()?))) {
                let (label, own) =
                    if job.status == JobStatus::Failed { ("failed", EXIT_FAILED) } else { ("error", EXIT_ERROR) };
                alert(label, &format!("{}: {message}", job.name));
                code = code.max(own);
            }
            return Ok(ExitCode::from(code));
        }
        Command::Check(args) => {
            let report = Bar::during(quiet, |_| narrowcast_jobs::check(&(*args).into()))?;
            print(&report, json, render::release::check, &report.warnings)?;
            if let Some(first) = report.problems.first() {
                alert("failed", &first.message);
                return Ok(ExitCode::from(EXIT_FAILED));
            }
        }
        Command::Finish { out } => {
            print(&Bar::during(quiet, |_| narrowcast_jobs::finish(out))?, json, render::release::finish, &[])?
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "narrowcast", &mut script);
            emit(&String::from_utf8(script)?)?;
        }
        Command::Inspect { model } => print(&narrowcast_jobs::inspect(model)?, json, render::inspect, &[])?,
    }
    Ok(ExitCode::SUCCESS)
}

fn print<T: Serialize>(report: &T, json: bool, render: fn(&T) -> String, warnings: &[String]) -> anyhow::Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? } else { render::printable(&render(report)) };
    let printed = emit(&text);
    warnings.iter().for_each(|warning| alert("warning", warning));
    Ok(printed?)
}

/// A closed pipe is no error, and does not hide a failed check.
fn emit(text: &str) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
        .or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { Ok(()) } else { Err(error) })
}

fn alert(label: &str, message: &str) {
    // There is nowhere to report a closed stderr.
    writeln!(io::stderr(), "{}: {}", style(label).for_stderr().red().bold(), render::printable(message)).ok();
}
