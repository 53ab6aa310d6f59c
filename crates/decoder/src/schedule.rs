//! Cuts a run into batches that fit a memory budget.

use std::ops::Range;

use narrowcast_arch::Architecture;

use narrowcast_compute::{MemoryBudget, MinimumMemory};

use crate::Error;
use crate::costs::{F32_BYTES, LayerCosts, MAPPED_BYTES, MIB};

const DEFAULT_MEMORY: usize = 1024 * MIB;
/// The largest matrix that is sent to a device ahead of its use.
pub const STAGED_BYTES: usize = 256 * MIB;
/// Beyond so many times a backend's batch, larger ones read the experts less often but gain nothing that shows.
const MAX_BATCH_MULTIPLE: usize = 8;
/// A feed-forward takes at least this many tokens at once, however tight the budget.
const MIN_FEED_FORWARD_TOKENS: usize = 64;

/// What a run has to hold.
pub struct Workload<'a> {
    /// The models' shapes, if any model runs.
    pub architecture: Option<&'a Architecture>,
    /// How many models run side by side.
    pub models: usize,
    /// The length of each sequence.
    pub lengths: &'a [usize],
    /// Worker threads.
    pub threads: usize,
    /// What the caller holds meanwhile.
    pub held_bytes: usize,
}

/// Consecutive sequences.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Batch {
    /// Their tokens, numbered through all sequences.
    pub tokens: Range<usize>,
    /// Their lengths.
    pub lengths: Vec<usize>,
}

/// The sizes of a run's batches. Other sizes give the same results to f32's rounding.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// What passes a layer together, and is routed at once.
    pub batches: Vec<Batch>,
    /// Whether activations wait on disk between layers.
    pub spills: bool,
    /// The most of the host's memory that the run needs.
    pub peak_bytes: usize,
    /// How a decoder cuts a batch further.
    pub limits: StageLimits,
}

/// The most that each stage of a layer takes at once.
#[derive(Clone, Copy, Debug)]
pub struct StageLimits {
    pub(crate) mixer_tokens: usize,
    pub(crate) dense_tokens: usize,
    pub(crate) expert_tokens: usize,
    pub(crate) experts: usize,
}

impl StageLimits {
    /// The same number of tokens for every stage.
    pub fn of(tokens: usize, costs: &LayerCosts) -> Self {
        let experts = (MAPPED_BYTES / costs.expert_matrix.max(1)).max(1);
        Self { mixer_tokens: tokens, dense_tokens: tokens, expert_tokens: tokens, experts }
    }
}

impl Schedule {
    /// Without a limit on the host, it takes 1 GiB, or more if the longest sequence needs that.
    pub fn new(workload: &Workload, budget: MemoryBudget) -> Result<Self, Error> {
        let Workload { architecture, models, lengths, threads, held_bytes } = *workload;
        let costs = architecture.map_or(LayerCosts::NO_MODEL, LayerCosts::of);
        let longest = lengths.iter().copied().max().unwrap_or(1);
        let tokens: usize = lengths.iter().sum();
        let largest_batch = longest.max(MAX_BATCH_MULTIPLE * budget.batch_tokens).min(tokens);

        // For each token of a batch: the models' streams, the norm of one, and the router's logits and scores.
        let batch_token_bytes = F32_BYTES * ((models + 1) * costs.hidden + 2 * costs.experts);
        let least_feed_forward = MIN_FEED_FORWARD_TOKENS * costs.dense.max(costs.expert);
        let least_work = (longest * costs.mixer).max(least_feed_forward).max(costs.head_bytes(tokens, models));
        let minimum = MinimumMemory {
            fixed: held_bytes + costs.fixed_bytes(threads, longest),
            matrices: longest * batch_token_bytes + least_work,
            transfers: models * STAGED_BYTES + F32_BYTES * costs.hidden * largest_batch,
            longest,
        };
        let mut spare = budget.spare(&minimum, |needed| DEFAULT_MEMORY.max(needed + needed / 4))?;

        // Up to half of the spare memory goes to the stages, and up to half of the rest to keeping every stream.
        let wanted_work = budget.batch_tokens * costs.mixer.max(costs.dense).max(2 * costs.expert);
        let work = least_work + wanted_work.saturating_sub(least_work).min(spare / 2);
        spare -= work - least_work;
        let stream_bytes = F32_BYTES * models * costs.hidden * tokens;
        let is_one_batch = lengths.len() == 1;
        let spills = !is_one_batch && stream_bytes > spare / 2;
        let resident = if spills || is_one_batch { 0 } else { stream_bytes };
        let batch_tokens = (longest + (spare - resident) / batch_token_bytes).min(largest_batch);

        let matrices = work + resident + batch_tokens * batch_token_bytes;
        Ok(Self {
            batches: pack(lengths, batch_tokens),
            spills,
            peak_bytes: budget.resident(&minimum, matrices - minimum.matrices),
            limits: StageLimits {
                dense_tokens: work / costs.dense,
                expert_tokens: work / costs.expert,
                ..StageLimits::of(work / costs.mixer, &costs)
            },
        })
    }
}

/// Groups consecutive sequences, up to `most` tokens or a single sequence.
pub fn pack(lengths: &[usize], most: usize) -> Vec<Batch> {
    let mut batches: Vec<Batch> = Vec::new();
    for &length in lengths {
        match batches.last_mut() {
            Some(batch) if batch.tokens.len() + length <= most => {
                batch.tokens.end += length;
                batch.lengths.push(length);
            }
            last => {
                let start = last.map_or(0, |batch| batch.tokens.end);
                batches.push(Batch { tokens: start..start + length, lengths: vec![length] });
            }
        }
    }
    batches
}
