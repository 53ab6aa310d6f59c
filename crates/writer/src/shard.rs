//! Writes one output shard, in three stages that overlap.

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

use crate::piece::{Divisors, Piece, Produced, join_digests, pieces};
use crate::receipt::Receipt;
use crate::sink::Sink;
use crate::{Error, Observer, TensorRecord};

pub(crate) struct ShardWriter<'a> {
    pub plan: &'a Plan<'a>,
    pub stash: Option<&'a Stash>,
    pub workers: &'a rayon::ThreadPool,
    pub kernels: Kernels,
    pub pieces_in_flight: usize,
    pub observer: &'a dyn Observer,
    /// Set when another shard has failed.
    pub has_failed: &'a AtomicBool,
}

/// A piece that is ready to hash and write, and its item's scales if it is the item's last.
struct Ready {
    values: Bytes,
    scales: Vec<u8>,
}

/// What is gathered from a shard's pieces as they pass.
#[derive(Default)]
struct Gathered {
    /// A record for each finished item.
    tensors: Vec<TensorRecord>,
    /// The source digest of each piece.
    source_digests: Vec<u64>,
    /// The scales of the item in progress.
    item_scales: Vec<u8>,
    /// Its loss so far.
    item_loss: Loss,
    /// The first of two weights that are written side by side.
    left_half: Option<Bytes>,
}

impl ShardWriter<'_> {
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
        for _ in 0..self.pieces_in_flight {
            give_back.send(Vec::new()).expect("the receiver is here");
        }
        let write_all = move || -> Result<(), Error> {
            for Ready { values, scales } in queue {
                writer.write(&values)?;
                writer.write(&scales)?;
                drop(scales);
                give_back.send(values.into_buffer()).ok();
            }
            Ok(())
        };
        let gathered = thread::scope(|scope| {
            let writing = scope.spawn(write_all);
            let gathered = self.produce_in_order(shard, hasher, to_writer, free_slots);
            writing.join().unwrap_or_else(|panic| resume_unwind(panic))?;
            gathered
        })?;
        let Some(Gathered { tensors, source_digests, .. }) = gathered else { return Ok(None) };
        self.plan.model.checkpoint.store.check_unchanged()?;
        let (mut file, stamp) = sink.finish_stamped()?;
        file.source_digest = Some(join_digests(&source_digests));
        Ok(Some(Receipt { file, tensors, stamp: Some(stamp), conversion: String::new() }))
    }

    /// `None` if the shard was abandoned, or the writer has stopped.
    fn produce_in_order(
        &self,
        shard: &OutputShard,
        hasher: &mut Sha256,
        to_writer: Sender<Ready>,
        free_slots: Receiver<Vec<u8>>,
    ) -> Result<Option<Gathered>, Error> {
        let mut upcoming = shard.items.iter().flat_map(|item| pieces(self.plan, item)).peekable();
        let mut gathered = Gathered::default();
        let divisors = &Divisors::new(self.plan, shard, self.stash, self.kernels);
        self.workers.in_place_scope(|scope| {
            let mut in_flight = VecDeque::new();
            while !self.has_failed.load(Ordering::Relaxed) {
                while upcoming.peek().is_some() {
                    // Waiting for a slot is worthwhile only when there is no piece to wait for instead.
                    let slot = if in_flight.is_empty() { free_slots.recv().ok() } else { free_slots.try_recv().ok() };
                    let Some(buffer) = slot else { break };
                    let piece = upcoming.next().expect("it has been peeked at");
                    let (sender, receiver) = mpsc::sync_channel(1);
                    let work = piece.clone();
                    // The receiver may be gone after an earlier piece's error.
                    scope.spawn(move |_| drop(sender.send(work.produce(self.stash, divisors, self.kernels, buffer))));
                    in_flight.push_back((piece, receiver));
                }
                let Some((piece, receiver)) = in_flight.pop_front() else {
                    return Ok(upcoming.peek().is_none().then_some(gathered));
                };
                let produced = receiver.recv().expect("a worker answers unless it panics")?;
                let ready = self.gather(shard, &piece, produced, divisors, &mut gathered)?;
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

    /// Holds a piece's scales back until its item ends, since they follow all of the item's codes in the file.
    fn gather(
        &self,
        shard: &OutputShard,
        piece: &Piece,
        produced: Produced,
        divisors: &Divisors,
        gathered: &mut Gathered,
    ) -> Result<Ready, Error> {
        let Gathered { tensors, source_digests, item_scales, item_loss, left_half } = gathered;
        let scale_bytes = piece.item.scales().map_or(0, |scales| scales.bytes());
        item_scales.reserve_exact(scale_bytes.saturating_sub(item_scales.len()));
        item_scales.extend(produced.scales);
        *item_loss += produced.loss;
        source_digests.push(produced.source_digest);
        let mut values = produced.values;
        if piece.item.joins_pairs() {
            let [_, inputs] = piece.weight.matrix();
            values = match left_half.take() {
                Some(left) => Bytes::Made(side_by_side(&left, &values, inputs)),
                None => {
                    *left_half = Some(values);
                    Bytes::Made(Vec::new())
                }
            };
        }
        if !piece.is_last {
            return Ok(Ready { values, scales: Vec::new() });
        }
        let Some(scales) = piece.item.trailer(take(item_scales), &divisors.of_item(piece.item)?) else {
            let problem = "or another of its layer has FP8 scales that are not powers of two, which \
                           grouped-sm100 needs. Use convert --scales pow2";
            return Err(self.plan.model.fault(piece.weight, problem).into());
        };
        tensors.push(self.record(shard, piece.item, take(item_loss)));
        Ok(Ready { values, scales })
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

/// One matrix from two of the same size, which each have so many rows.
fn side_by_side(left: &[u8], right: &[u8], rows: usize) -> Vec<u8> {
    let row_bytes = left.len() / rows;
    let halves = left.chunks(row_bytes).zip(right.chunks(row_bytes)).flat_map(<[_; 2]>::from);
    halves.collect::<Vec<_>>().concat()
}

/// What [`ShardWriter::write`] would record as the shard's source digest.
pub(crate) fn source_digest(plan: &Plan, shard: &OutputShard) -> Result<String, Error> {
    let all_pieces: Vec<_> = shard.items.iter().flat_map(|item| pieces(plan, item)).collect();
    let digests = all_pieces.par_iter().map(Piece::source_digest).collect::<Result<Vec<_>, _>>()?;
    Ok(join_digests(&digests))
}
