//! Downloads files in the order that a reader will want them, while it works on the earlier ones.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, MutexGuard};
use std::thread;

use crate::{Error, Repo, UNPOISONED, Verified};

/// How many files are downloaded at once, and with a private folder how far past the reader.
pub const LOOKAHEAD: usize = 2;

/// Serves a repository's files from local disk.
pub struct Prefetcher {
    /// The repository.
    pub repo: Repo,
    state: Mutex<State>,
    /// The files in the cache that have been hashed, which is done once.
    verified: Mutex<HashMap<String, Verified>>,
    changed: Condvar,
    stop: AtomicBool,
}

#[derive(Default)]
struct State {
    queue: Vec<String>,
    /// The first file of the queue that no thread has started.
    next: usize,
    /// One past the furthest file that the reader has asked for.
    wanted: usize,
    private_folder: Option<PathBuf>,
    /// How each finished download ended.
    results: HashMap<String, Result<Verified, Error>>,
}

impl State {
    /// Only a private folder limits how far the downloads run ahead of the reader.
    fn is_too_far_ahead(&self) -> bool {
        self.private_folder.is_some() && self.next >= self.wanted + LOOKAHEAD
    }
}

/// Stops the download threads when the reader returns or panics.
struct StopOnExit<'a>(&'a Prefetcher);

impl Drop for StopOnExit<'_> {
    fn drop(&mut self) {
        // Without the lock, a thread could miss the signal between checking the flag and starting to wait.
        let _state = self.0.state();
        self.0.stop.store(true, Ordering::Relaxed);
        self.0.changed.notify_all();
    }
}

impl Prefetcher {
    /// Downloads nothing until it is asked.
    pub fn new(repo: Repo) -> Self {
        Self {
            repo,
            state: Mutex::default(),
            verified: Mutex::default(),
            changed: Condvar::new(),
            stop: AtomicBool::new(false),
        }
    }

    /// Runs `reader` while `files` download in order.
    ///
    /// With a `private_folder` they go there instead of into the cache, stay only [`LOOKAHEAD`] files
    /// ahead of the reader, and are deleted by [`Self::release`].
    pub fn run<T>(&self, files: Vec<String>, private_folder: Option<PathBuf>, reader: impl FnOnce() -> T) -> T {
        *self.state() = State { queue: files, private_folder, ..State::default() };
        let result = thread::scope(|scope| {
            let _stop = StopOnExit(self);
            for _ in 0..LOOKAHEAD {
                scope.spawn(|| self.download_queue());
            }
            reader()
        });
        *self.state() = State::default();
        self.stop.store(false, Ordering::Relaxed);
        result
    }

    /// Waits for a file, or fetches it now if it is not queued.
    pub fn get(&self, file: &str) -> Result<Verified, Error> {
        let mut state = self.state();
        let Some(position) = state.queue.iter().position(|queued| queued == file) else {
            drop(state);
            return self.fetch(file, None);
        };
        if position >= state.wanted {
            state.wanted = position + 1;
            self.changed.notify_all();
        }
        let state = self.changed.wait_while(state, |state| !state.results.contains_key(file)).expect(UNPOISONED);
        state.results[file].clone()
    }

    /// Deletes a file that the reader has finished with, if it is in the private folder.
    pub fn release(&self, file: &str) {
        let mut state = self.state();
        let State { results, private_folder: Some(folder), .. } = &mut *state else { return };
        let previous = results.insert(file.to_owned(), Err(Error::Stopped));
        let Some(Ok(Verified { path, .. })) = previous else { return };
        if path.starts_with(folder) {
            // What cannot be deleted now goes with the folder at the end.
            std::fs::remove_file(path).ok();
        }
    }

    fn download_queue(&self) {
        let is_stopped = || self.stop.load(Ordering::Relaxed);
        loop {
            let must_wait = |state: &mut State| state.is_too_far_ahead() && !is_stopped();
            let mut state = self.changed.wait_while(self.state(), must_wait).expect(UNPOISONED);
            if is_stopped() {
                return;
            }
            let Some(file) = state.queue.get(state.next).cloned() else { return };
            state.next += 1;
            let folder = state.private_folder.clone();
            drop(state);

            let result = self.fetch(&file, folder.as_deref());
            self.state().results.insert(file, result);
            self.changed.notify_all();
        }
    }

    fn fetch(&self, file: &str, private_folder: Option<&Path>) -> Result<Verified, Error> {
        if let Some(verified) = self.verified.lock().expect(UNPOISONED).get(file) {
            return Ok(verified.clone());
        }
        let verified = self.repo.fetch(file, private_folder, &self.stop)?;
        if private_folder.is_none_or(|folder| !verified.path.starts_with(folder)) {
            self.verified.lock().expect(UNPOISONED).insert(file.to_owned(), verified.clone());
        }
        Ok(verified)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect(UNPOISONED)
    }
}
