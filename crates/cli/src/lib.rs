//! The command line: flags, progress, tables and exit codes. It is the only crate that prints.
//!
//! [`Invocation::parse`] reads the flags, and `args` turns them into the options of a job in `narrowcast_jobs`.
//! [`Invocation::run`] runs that job, and gives its report both as JSON and as the text that `render` makes of it. `html`
//! makes the pages. Nothing is printed up to there, and the Python package takes the same path. [`main`] adds a
//! `progress` bar, and `output` prints the result.
//!
//! ```no_run
//! let exit_code: u8 = narrowcast_cli::main(std::env::args_os().collect());
//! ```

mod args;
mod bus_error;
mod commands;
mod forecast;
mod html;
mod output;
mod progress;
mod render;

use std::ffi::OsString;

use clap::{CommandFactory, Parser};
use narrowcast_jobs::{Error, ErrorKind, Stop};

use crate::args::Cli;
pub use crate::commands::{Finished, Update};
use crate::progress::Bar;

/// A command with its flags.
pub struct Invocation(Cli);

impl Invocation {
    /// Every command and flag.
    pub fn definition() -> clap::Command {
        Cli::command()
    }

    /// The first argument is the program's name.
    pub fn parse(arguments: &[OsString]) -> Result<Self, Error> {
        Cli::try_parse_from(arguments).map(Self).map_err(|mistake| usage_error(&mistake))
    }

    /// Runs its job. `progress` is called often, from several threads.
    pub fn run(self, stop: &Stop, progress: &(dyn Fn(Update) + Sync)) -> Result<Finished, Error> {
        commands::run(self.0.command, stop, progress)
    }
}

/// Runs the command in a process's arguments, and gives its exit code.
pub fn main(arguments: Vec<OsString>) -> u8 {
    let exit = match Cli::try_parse_from(&arguments) {
        Ok(Cli { command, json, quiet }) => {
            bus_error::exit_on_bus_error(json);
            let run = |bar: &Bar| commands::run(command, &Stop::default(), &|update| bar.show(update));
            match Bar::during(quiet, run) {
                Ok(finished) => output::finished(&finished, json),
                Err(error) => output::error(&error, json),
            }
        }
        Err(mistake) if mistake.use_stderr() && arguments.iter().any(|argument| argument == "--json") => {
            output::error(&usage_error(&mistake), true)
        }
        Err(mistake) => mistake.exit(),
    };
    exit as u8
}

/// clap's message, without its label and the usage that follows it.
fn usage_error(mistake: &clap::Error) -> Error {
    let text = mistake.to_string();
    let is_message = |paragraph: &&str| !paragraph.starts_with("Usage:") && !paragraph.starts_with("For more");
    let words = text.trim_start_matches("error: ").split("\n\n").filter(is_message).flat_map(str::split_whitespace);
    Error::new(ErrorKind::Options, Vec::from_iter(words).join(" "))
}
