//! Ends with an error, rather than a crash, when a mapped file is truncated.
//!
//! Saving a model again truncates its shards, and the kernel sends SIGBUS to a process that then touches their pages.
//! Nothing is lost by leaving at once, since every job survives a kill.
#![allow(unsafe_code)]

use crate::output::Exit;

const MESSAGE: &str = "\nerror: a file of the model changed while it was being read, or its disk failed. Wait until the \
                       model is saved, then run the command again\n";

pub(crate) fn exit_on_bus_error() {
    let handler: extern "C" fn(libc::c_int) = report_and_exit;
    // SAFETY: the handler calls only functions that are safe within one, and never returns.
    unsafe { libc::signal(libc::SIGBUS, handler as libc::sighandler_t) };
}

extern "C" fn report_and_exit(_signal: libc::c_int) {
    // SAFETY: the pointer and the length are those of a static string.
    unsafe {
        libc::write(libc::STDERR_FILENO, MESSAGE.as_ptr().cast(), MESSAGE.len());
        libc::_exit(Exit::Error as libc::c_int);
    }
}
