//! The command line: flags, progress, tables and exit codes. The only crate that prints.

mod args;
mod progress;
mod render;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::Parser;
use console::style;
use serde::Serialize;

use crate::args::{Cli, Command};

const EXIT_ERROR: u8 = 2;

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error)
            if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            ExitCode::SUCCESS
        }
        Err(error) => {
            alert("error", &error.to_string());
            ExitCode::from(EXIT_ERROR)
        }
    }
}

fn run(cli: Cli) -> anyhow::Result<()> {
    match cli.command {
        Command::Convert(args) => {
            let bar = progress::Bar::new(cli.quiet);
            let report = narrowcast_api::convert_with_progress(&args.into_options()?, |progress| bar.show(progress));
            drop(bar);
            let report = report?;
            let printed = print(&report, cli.json, render::convert);
            render::warnings(&report).iter().for_each(|warning| alert("warning", warning));
            printed
        }
        Command::Inspect { model } => print(&narrowcast_api::inspect(model)?, cli.json, render::inspect),
    }
}

fn print<T: Serialize>(report: &T, json: bool, render: fn(&T) -> String) -> anyhow::Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? } else { render::printable(&render(report)) };
    Ok(writeln!(io::stdout(), "{text}")?)
}

fn alert(label: &str, message: &str) {
    // There is nowhere to report a closed stderr.
    writeln!(io::stderr(), "{}: {}", style(label).for_stderr().red().bold(), render::printable(message)).ok();
}
