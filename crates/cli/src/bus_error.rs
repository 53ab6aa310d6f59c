//! Ends with an error, rather than a crash, when a mapped file is truncated.
//!
//! Saving a model again truncates its shards, and the kernel sends SIGBUS to a process that then touches their pages.
//! Nothing is lost by leaving at once, since every job survives a kill.
#![allow(unsafe_code)]

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use narrowcast_jobs::{Error, ErrorKind};

use crate::output::{Exit, error_document};

const MESSAGE: &str = "a file of the model changed while it was being read, or its disk failed. Wait until the model is \
                       saved, then run the command again";

/// What goes to stdout and to stderr. A handler may not allocate, so they are made beforehand.
static OUTPUT: OnceLock<[String; 2]> = OnceLock::new();
/// Several threads may touch the file at once, and only one may report.
static IS_REPORTED: AtomicBool = AtomicBool::new(false);

pub(crate) fn exit_on_bus_error(json: bool) {
    let mut error = Error::new(ErrorKind::Source, MESSAGE).report();
    error.transient = true;
    let document = if json { error_document(&error) + "\n" } else { String::new() };
    OUTPUT.get_or_init(|| [document, format!("\nerror: {MESSAGE}\n")]);
    let handler: extern "C" fn(libc::c_int) = report_and_exit;
    // SAFETY: the handler calls only functions that are safe within one.
    unsafe { libc::signal(libc::SIGBUS, handler as libc::sighandler_t) };
}

extern "C" fn report_and_exit(_signal: libc::c_int) {
    // Another thread faults again until the first has ended the process.
    if IS_REPORTED.swap(true, Ordering::Relaxed) {
        return;
    }
    for (stream, text) in [libc::STDOUT_FILENO, libc::STDERR_FILENO].into_iter().zip(OUTPUT.get().into_iter().flatten())
    {
        // SAFETY: the pointer and the length are those of a string that is never freed.
        unsafe { libc::write(stream, text.as_ptr().cast(), text.len()) };
    }
    // SAFETY: it takes no pointer, and runs nothing of this process.
    unsafe { libc::_exit(Exit::Error as libc::c_int) };
}
