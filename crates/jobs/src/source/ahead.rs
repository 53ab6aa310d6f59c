//! Works through some files beside their reader.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use narrowcast_hub::LOOKAHEAD;

/// Runs `reader` while other threads do `work` on the files, in order. They stop after the files that they have begun.
pub(super) fn working_ahead<F: Sync, T>(files: &[F], work: impl Fn(&F) + Sync, reader: impl FnOnce() -> T) -> T {
    let next = AtomicUsize::new(0);
    thread::scope(|scope| {
        for _ in 0..LOOKAHEAD.min(files.len()) {
            scope.spawn(|| {
                while let Some(file) = files.get(next.fetch_add(1, Ordering::Relaxed)) {
                    work(file);
                }
            });
        }
        let result = reader();
        next.store(files.len(), Ordering::Relaxed);
        result
    })
}
