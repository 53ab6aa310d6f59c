//! What goes to stdout and stderr, and the exit code that goes with it.

use std::io::{self, Write};

use console::style;
use narrowcast_jobs::{Error, ErrorReport};

use crate::Finished;
use crate::render::printable;

/// The version of the format of an error's JSON.
const ERROR_VERSION: u32 = 1;

/// The exit codes.
#[derive(Clone, Copy)]
pub enum Exit {
    Success = 0,
    /// A check ran and failed.
    Failed = 1,
    Error = 2,
}

/// Prints a report on stdout. Its warnings and failures go to stderr even if that fails.
pub fn finished(finished: &Finished, json: bool) -> Exit {
    let printed = line(if json { &finished.json } else { &finished.text });
    let mut errors = finished.job_errors.clone();
    errors.extend(finished.page_error.iter().map(Error::to_string));
    errors.extend(printed.err().map(|cause| format!("cannot print the report: {cause}")));
    for (label, messages) in [("warning", &finished.warnings), ("failed", &finished.failures), ("error", &errors)] {
        messages.iter().for_each(|message| alert(label, message));
    }
    if !errors.is_empty() {
        Exit::Error
    } else if !finished.failures.is_empty() {
        Exit::Failed
    } else {
        Exit::Success
    }
}

/// Says why a job could not run.
pub fn error(error: &Error, json: bool) -> Exit {
    if json {
        // The message below is all that could be said of a failure here.
        line(&error_document(&error.report())).ok();
    }
    alert("error", &error.to_string());
    Exit::Error
}

pub fn error_document(error: &ErrorReport) -> String {
    format!("{:#}", serde_json::json!({"version": ERROR_VERSION, "error": error}))
}

/// Prints on stdout. A closed pipe is no error, and does not hide a failed check.
fn line(text: &str) -> io::Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

fn alert(label: &str, message: &str) {
    // There is nowhere to report a closed stderr.
    writeln!(io::stderr(), "{}: {}", style(label).for_stderr().red().bold(), printable(message)).ok();
}
