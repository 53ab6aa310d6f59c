//! Hands a job's pending shards, in order, to the threads that write them.

use std::collections::BTreeSet;
use std::panic::resume_unwind;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread;

use narrowcast_plan::{OutputShard, Plan};

use crate::receipt::Receipt;
use crate::{Error, Observer};

pub(crate) struct ShardQueue<'a> {
    plan: &'a Plan<'a>,
    observer: &'a dyn Observer,
    pending: Vec<&'a OutputShard>,
    /// How many of the pending shards are to be written. The others only keep their source files from being released.
    count: usize,
    /// For each pending shard, the source shards that it reads.
    sources: Vec<Vec<usize>>,
    /// The first pending shard that no thread has taken.
    next: AtomicUsize,
    unfinished: Mutex<BTreeSet<usize>>,
    /// Set when a shard has failed, so that the others are abandoned.
    pub has_failed: AtomicBool,
}

impl<'a> ShardQueue<'a> {
    pub fn new(plan: &'a Plan<'a>, pending: Vec<&'a OutputShard>, count: usize, observer: &'a dyn Observer) -> Self {
        Self {
            plan,
            observer,
            count,
            sources: pending.iter().map(|shard| plan.sources_of(shard)).collect(),
            next: AtomicUsize::new(0),
            unfinished: Mutex::new((0..pending.len()).collect()),
            has_failed: AtomicBool::new(false),
            pending,
        }
    }

    /// Calls `write` for each shard, on up to so many threads. It returns `None` for a shard that it has abandoned.
    pub fn run(
        &self,
        threads: usize,
        write: impl Fn(&OutputShard) -> Result<Option<Receipt>, Error> + Sync,
    ) -> Result<Vec<Receipt>, Error> {
        let results = thread::scope(|scope| {
            let mut handles = Vec::new();
            for _ in 0..threads.min(self.count) {
                handles.push(scope.spawn(|| self.take_turns(&write)));
            }
            let mut results = Vec::new();
            for handle in handles {
                results.push(handle.join().unwrap_or_else(|panic| resume_unwind(panic)));
            }
            results
        });
        let mut receipts = Vec::new();
        for result in results {
            receipts.extend(result?);
        }
        Ok(receipts)
    }

    /// One thread's work: it writes shards until none is left, or one has failed.
    fn take_turns(
        &self,
        write: impl Fn(&OutputShard) -> Result<Option<Receipt>, Error>,
    ) -> Result<Vec<Receipt>, Error> {
        let mut receipts = Vec::new();
        loop {
            let turn = self.next.fetch_add(1, Ordering::Relaxed);
            let Some(shard) = self.pending[..self.count].get(turn) else { return Ok(receipts) };
            match write(shard) {
                Ok(Some(receipt)) => receipts.push(receipt),
                Ok(None) => return Ok(receipts),
                Err(error) => {
                    self.has_failed.store(true, Ordering::Relaxed);
                    return Err(error);
                }
            }
            self.mark_finished(turn);
        }
    }

    /// Releases the source files that this shard was the last to need.
    fn mark_finished(&self, turn: usize) {
        let mut unfinished = self.unfinished.lock().expect("nothing panics under this lock");
        unfinished.remove(&turn);
        for &source in &self.sources[turn] {
            let is_needed = unfinished.iter().any(|&other| self.sources[other].contains(&source));
            if !is_needed {
                self.observer.release(&self.plan.model.checkpoint.shards[source].file);
            }
        }
    }
}
