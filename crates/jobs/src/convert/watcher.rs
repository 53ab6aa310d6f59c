//! Passes a conversion's progress on, and lets go of downloads.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use narrowcast_writer::Observer;

use crate::Source;

/// How far a conversion has come, in bytes of the source that this run has to convert.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// Converted so far.
    pub done_bytes: u64,
    /// To convert in all. A calibration counts the weights that it quantizes.
    pub total_bytes: u64,
    /// To download in all, as the conversion goes.
    pub download_bytes: u64,
    /// The layer that is being calibrated, from 0.
    pub layer: u64,
    /// How many layers the model has, or 0 if it is not being calibrated.
    pub layers: u64,
}

pub(super) struct Watcher<'a> {
    source: &'a Source,
    /// Files that are needed until the end.
    held: Vec<&'a str>,
    start: Progress,
    done: AtomicU64,
    layer: AtomicU64,
    progress: &'a (dyn Fn(Progress) + Sync),
}

impl<'a> Watcher<'a> {
    pub fn new(
        source: &'a Source,
        held: Vec<&'a str>,
        start: Progress,
        progress: &'a (dyn Fn(Progress) + Sync),
    ) -> Self {
        progress(start);
        Self { source, held, start, done: AtomicU64::new(0), layer: AtomicU64::new(start.layer), progress }
    }

    pub fn add(&self, bytes: u64) {
        let done_bytes = self.done.fetch_add(bytes, Relaxed) + bytes;
        (self.progress)(Progress { done_bytes, layer: self.layer.load(Relaxed), ..self.start });
    }

    pub fn begin_layer(&self, layer: usize, bytes_left: u64) {
        self.layer.store(layer as u64, Relaxed);
        self.done.store(self.start.total_bytes - bytes_left, Relaxed);
        self.add(0);
    }
}

impl Observer for Watcher<'_> {
    fn advance(&self, source_bytes: u64) {
        // A calibration counts the bytes that it quantizes instead of those that are written.
        if self.start.layers == 0 {
            self.add(source_bytes);
        }
    }

    fn release(&self, file: &str) {
        if !self.held.contains(&file) {
            self.source.release(file);
        }
    }
}
