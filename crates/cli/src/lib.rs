//! The command line: flags, progress, tables and exit codes. It is the only crate that prints.
//!
//! [`main`] parses the flags, and `args` turns them into the options of a job in `narrowcast_jobs`. `commands` runs
//! that job behind a `progress` bar. `output` prints its report, either as JSON or as the text that `render` makes of
//! it, and `html` makes the pages of `verify` and `capacity`.
//!
//! ```no_run
//! let exit_code: std::process::ExitCode = narrowcast_cli::main();
//! ```

mod args;
mod bus_error;
mod commands;
mod forecast;
mod html;
mod output;
mod progress;
mod render;

use std::process::ExitCode;

use clap::Parser;

use crate::args::Cli;

/// Runs the command in the process's arguments.
pub fn main() -> ExitCode {
    bus_error::exit_on_bus_error();
    let exit = commands::run(Cli::parse()).unwrap_or_else(|error| output::error(&error.to_string()));
    ExitCode::from(exit as u8)
}
