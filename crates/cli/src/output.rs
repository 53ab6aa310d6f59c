//! What goes to stdout and stderr, and the exit code that goes with it.

use std::io::{self, Write};

use console::style;
use serde::Serialize;

use crate::render::printable;

/// The exit codes, from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Success = 0,
    /// A check ran and failed.
    Failed = 1,
    Error = 2,
}

/// Prints a report on stdout. Its warnings go to stderr even if that fails.
pub fn report<T: Serialize>(
    report: &T,
    json: bool,
    render: fn(&T) -> String,
    warnings: &[String],
) -> anyhow::Result<()> {
    let text = if json { serde_json::to_string_pretty(report)? } else { printable(&render(report)) };
    let printed = line(&text);
    for warning in warnings {
        alert("warning", warning);
    }
    Ok(printed?)
}

/// Prints on stdout. A closed pipe is no error, and does not hide a failed check.
pub fn line(text: &str) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Says why a check failed, and gives the exit code for that.
pub fn failure(message: &str) -> Exit {
    alert("failed", message);
    Exit::Failed
}

/// Says why a job could not run, and gives the exit code for that.
pub fn error(message: &str) -> Exit {
    alert("error", message);
    Exit::Error
}

fn alert(label: &str, message: &str) {
    // There is nowhere to report a closed stderr.
    writeln!(io::stderr(), "{}: {}", style(label).for_stderr().red().bold(), printable(message)).ok();
}
