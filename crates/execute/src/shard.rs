//! The owner of one output shard.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;

use narrowcast_codec::{Kernels, Loss};
use narrowcast_plan::{Item, OutputShard, Plan};
use rayon::prelude::*;

use crate::piece::{Piece, Values, join_digests, pieces};
use crate::receipt::Receipt;
use crate::sink::Sink;
use crate::{Error, Observer, TensorRecord};

pub(crate) struct Owner<'a> {
    pub plan: &'a Plan<'a>,
    pub workers: &'a rayon::ThreadPool,
    pub kernels: Kernels,
    pub pieces_in_flight: usize,
    pub observer: &'a dyn Observer,
    /// Set when another owner has failed.
    pub abandon: &'a AtomicBool,
}

impl Owner<'_> {
    /// Writes the shard in order while workers produce the pieces ahead. `None` if it was abandoned.
    pub fn write(&self, shard: &OutputShard, mut sink: Sink) -> Result<Option<Receipt>, Error> {
        sink.write(&shard.header())?;
        let mut upcoming = shard.items.iter().flat_map(|item| pieces(self.plan, item));
        let (mut tensors, mut digests) = (Vec::new(), Vec::new());
        let whole = self.workers.in_place_scope(|scope| -> Result<bool, Error> {
            let (mut in_flight, mut spare_buffers) = (VecDeque::new(), Vec::new());
            let (mut scales, mut loss) = (Vec::new(), Loss::default());
            while !self.abandon.load(Ordering::Relaxed) {
                for piece in upcoming.by_ref().take(self.pieces_in_flight - in_flight.len()) {
                    let (sender, receiver) = mpsc::sync_channel(1);
                    let (work, buffer) = (piece.clone(), spare_buffers.pop().unwrap_or_default());
                    // The owner may have left after an earlier piece's error.
                    scope.spawn(move |_| drop(sender.send(work.produce(self.kernels, buffer))));
                    in_flight.push_back((piece, receiver));
                }
                let Some((piece, receiver)) = in_flight.pop_front() else { return Ok(true) };
                let produced = receiver.recv().expect("a worker answers unless it panics")?;
                match produced.values {
                    Values::Source(mapped) => sink.write(&mapped)?,
                    Values::Made(buffer) => {
                        sink.write(&buffer)?;
                        spare_buffers.push(buffer);
                    }
                }
                scales.reserve_exact(piece.item.scales.as_ref().map_or(0, |all| all.bytes() - scales.len()));
                scales.extend(produced.scales);
                loss += produced.loss;
                digests.push(produced.source_digest);
                self.observer.advance(piece.source_bytes());
                if piece.is_last {
                    sink.write(&scales)?;
                    scales.clear();
                    tensors.push(self.record(shard, piece.item, std::mem::take(&mut loss)));
                }
            }
            Ok(false)
        })?;
        if !whole {
            return Ok(None);
        }
        let mut file = sink.finish()?;
        file.source_digest = Some(join_digests(&digests));
        Ok(Some(Receipt { file, tensors, stamp: None }))
    }

    fn record(&self, shard: &OutputShard, item: &Item, loss: Loss) -> TensorRecord {
        let (weight, action) = (&self.plan.model.weights[item.weights[0]], self.plan.actions[item.weights[0]]);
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
