//! The owner of one output shard.

use std::collections::VecDeque;
use std::mem::take;
use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use narrowcast_codec::{Kernels, Loss};
use narrowcast_plan::{Item, OutputShard, Plan};
use narrowcast_weights::{Bytes, Stash};
use rayon::prelude::*;
use sha2::{Digest, Sha256};

use crate::piece::{Piece, join_digests, pieces};
use crate::receipt::Receipt;
use crate::sink::Sink;
use crate::{Error, Observer, TensorRecord};

pub(crate) struct Owner<'a> {
    pub plan: &'a Plan<'a>,
    pub stash: Option<&'a Stash>,
    pub workers: &'a rayon::ThreadPool,
    pub kernels: Kernels,
    pub pieces_in_flight: usize,
    pub observer: &'a dyn Observer,
    /// Set when another owner has failed.
    pub abandon: &'a AtomicBool,
}

/// A hashed piece, and its item's scales if it is the item's last.
struct Ready {
    values: Bytes,
    scales: Vec<u8>,
}

/// A record for each item of a shard, and the source digest of each piece.
type Contents = (Vec<TensorRecord>, Vec<u64>);

impl Owner<'_> {
    /// Writes a shard. `None` if it was abandoned.
    ///
    /// Workers produce pieces ahead, this thread hashes them in order, and another writes them:
    /// hashing and writing are each serial, and each about as slow as the other.
    pub fn write(&self, shard: &OutputShard, mut sink: Sink) -> Result<Option<Receipt>, Error> {
        sink.write(&shard.header())?;
        let (hasher, writer) = sink.halves();
        let (to_writer, queue) = mpsc::channel::<Ready>();
        let (give_back, free_slots) = mpsc::channel();
        // Each piece needs a slot from when it is started until it is written. A slot is its buffer.
        (0..self.pieces_in_flight).for_each(|_| give_back.send(Vec::new()).expect("the receiver is here"));
        let write_all = move || {
            queue.into_iter().try_for_each(|Ready { values, scales }| {
                writer.write(&values)?;
                writer.write(&scales)?;
                drop(scales);
                give_back.send(values.into_buffer()).ok();
                Ok(())
            })
        };
        let contents = thread::scope(|scope| {
            let writing = scope.spawn(write_all);
            let contents = self.produce_in_order(shard, hasher, to_writer, free_slots);
            writing.join().unwrap_or_else(|panic| resume_unwind(panic)).and(contents)
        })?;
        let Some((tensors, digests)) = contents else { return Ok(None) };
        self.plan.model.checkpoint.store.check_unchanged()?;
        let (mut file, stamp) = sink.finish_stamped()?;
        file.source_digest = Some(join_digests(&digests));
        Ok(Some(Receipt { file, tensors, stamp: Some(stamp), conversion: String::new() }))
    }

    /// `None` if the shard was abandoned, or the writer has stopped.
    fn produce_in_order(
        &self,
        shard: &OutputShard,
        hasher: &mut Sha256,
        to_writer: Sender<Ready>,
        free_slots: Receiver<Vec<u8>>,
    ) -> Result<Option<Contents>, Error> {
        let mut upcoming = shard.items.iter().flat_map(|item| pieces(self.plan, item)).peekable();
        let mut tensors = Vec::new();
        let mut digests = Vec::new();
        let mut scales = Vec::new();
        let mut loss = Loss::default();
        self.workers.in_place_scope(|scope| {
            let mut in_flight = VecDeque::new();
            while !self.abandon.load(Ordering::Relaxed) {
                while upcoming.peek().is_some() {
                    let slot = if in_flight.is_empty() { free_slots.recv().ok() } else { free_slots.try_recv().ok() };
                    let Some((buffer, piece)) = slot.and_then(|buffer| Some((buffer, upcoming.next()?))) else { break };
                    let (sender, receiver) = mpsc::sync_channel(1);
                    let work = piece.clone();
                    // The owner may have left after an earlier piece's error.
                    scope.spawn(move |_| drop(sender.send(work.produce(self.stash, self.kernels, buffer))));
                    in_flight.push_back((piece, receiver));
                }
                let Some((piece, receiver)) = in_flight.pop_front() else {
                    return Ok(upcoming.peek().is_none().then_some((tensors, digests)));
                };
                let produced = receiver.recv().expect("a worker answers unless it panics")?;
                scales.reserve_exact(piece.item.scales().map_or(0, |all| all.bytes().saturating_sub(scales.len())));
                scales.extend(produced.scales);
                loss += produced.loss;
                digests.push(produced.source_digest);

                let mut ready = Ready { values: produced.values, scales: Vec::new() };
                if piece.is_last {
                    let problem = "or another of its layer has FP8 scales that are not powers of two, which \
                                   grouped-sm100 needs. Use convert --scales pow2";
                    let trailer = piece.item.trailer(take(&mut scales));
                    ready.scales = trailer.ok_or_else(|| self.plan.model.fault(piece.weight, problem))?;
                    tensors.push(self.record(shard, piece.item, take(&mut loss)));
                }
                hasher.update(&*ready.values);
                hasher.update(&ready.scales);
                if to_writer.send(ready).is_err() {
                    break;
                }
                self.observer.advance(piece.source_bytes());
            }
            Ok(None)
        })
    }

    fn record(&self, shard: &OutputShard, item: &Item, loss: Loss) -> TensorRecord {
        let weight = &self.plan.model.weights[item.weights[0]];
        let action = self.plan.actions[item.weights[0]];
        TensorRecord {
            name: item.values.name.clone(),
            file: shard.file.clone(),
            role: weight.spec.role.name().to_owned(),
            source_format: weight.storage(),
            format: item.storage(action),
            relative_error: loss.relative_error(),
            changed_values: loss.changed,
        }
    }
}

/// What [`Owner::write`] would record as the shard's source digest.
pub(crate) fn source_digest(plan: &Plan, shard: &OutputShard) -> Result<String, Error> {
    let all: Vec<_> = shard.items.iter().flat_map(|item| pieces(plan, item)).collect();
    Ok(join_digests(&all.par_iter().map(Piece::source_digest).collect::<Result<Vec<_>, _>>()?))
}
