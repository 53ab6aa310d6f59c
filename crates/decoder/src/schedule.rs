//! Cuts a run into batches that fit a memory budget.

use std::ops::Range;

use narrowcast_arch::Architecture;

use narrowcast_compute::{DeviceProfile, MemoryBudget, MinimumMemory, RowFormat, SpareMemory};

use crate::costs::{F32_BYTES, LayerCosts, MAPPED_BYTES, MIB};
use crate::{BlockSize, Error, Tiers};

const DEFAULT_MEMORY: usize = 1024 * MIB;
/// How much of the weights one product maps, for a device with memory of its own.
pub const DEVICE_MAPPED_BYTES: usize = 256 * MIB;
/// Such a device gives this fraction of its spare memory to the weights of the current layer and of the next.
const STAGING_DIVISOR: usize = 4;
const STAGED_LAYERS: usize = 2;
/// Beyond so many times a backend's batch, larger ones read the experts less often but gain nothing that shows.
const MAX_BATCH_MULTIPLE: usize = 8;
/// A feed-forward takes at least this many tokens at once, however tight the budget.
const MIN_FEED_FORWARD_TOKENS: usize = 64;

/// What a run has to hold.
pub struct Workload<'a> {
    /// The models' shapes, if any model runs.
    pub architecture: Option<&'a Architecture>,
    /// The widths of the matrices that each passes from layer to layer.
    pub state_widths: &'a [usize],
    /// How many states a batch has at once, such as one for each model that runs side by side.
    pub batch_states: usize,
    /// How many states of each token wait between layers.
    pub stored_states: usize,
    /// Whether they wait in stores even if all tokens make a single batch.
    pub always_stores: bool,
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
    /// The most tokens that a batch may have.
    pub batch_tokens: usize,
    /// Where activations wait between layers. Those of a single batch stay as they are, and take none of it.
    pub tiers: Tiers,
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
    pub(crate) mapped_bytes: usize,
    /// For the weights that a model sends ahead for one layer.
    pub(crate) staged_bytes: usize,
}

impl StageLimits {
    /// Each stage takes as many tokens as have room in `work_bytes`.
    pub fn within(work_bytes: usize, costs: &LayerCosts, profile: DeviceProfile) -> Self {
        let mapped_bytes = if profile.memory.is_some() { DEVICE_MAPPED_BYTES } else { MAPPED_BYTES };
        Self {
            mixer_tokens: work_bytes / costs.mixer,
            dense_tokens: work_bytes / costs.dense,
            expert_tokens: work_bytes / costs.expert,
            experts: (mapped_bytes / costs.expert_matrix.max(1)).max(1),
            mapped_bytes,
            staged_bytes: 0,
        }
    }
}

impl Schedule {
    /// Without a limit on the host, it takes 1 GiB, or more if the longest sequence needs that. A device with memory of
    /// its own may take a share of the machine's for activations.
    pub fn new(workload: &Workload, budget: MemoryBudget) -> Result<Self, Error> {
        let profile = budget.profile;
        let Workload { architecture, state_widths, batch_states, lengths, threads, held_bytes, .. } = *workload;
        let costs = architecture.map_or(LayerCosts::NO_MODEL, LayerCosts::of);
        let longest = lengths.iter().copied().max().unwrap_or(1);
        let tokens: usize = lengths.iter().sum();
        let largest_batch = longest.max(MAX_BATCH_MULTIPLE * profile.batch_tokens).min(tokens);

        // For each token of a batch: the models' states, what a branch reads and keeps, and the router's logits and scores.
        let state_values = state_widths.iter().sum::<usize>().max(1);
        let batch_token_bytes =
            F32_BYTES * (batch_states * state_values + costs.hidden + costs.apart + 2 * costs.experts);
        let least_feed_forward = MIN_FEED_FORWARD_TOKENS * costs.dense.max(costs.expert);
        let least_work = (longest * costs.mixer).max(least_feed_forward).max(costs.head_bytes(tokens, batch_states));
        let minimum = MinimumMemory {
            fixed: held_bytes + costs.fixed_bytes(threads, longest),
            matrices: longest * batch_token_bytes + least_work,
            transfers: (batch_states + 1) * DEVICE_MAPPED_BYTES + F32_BYTES * state_values * largest_batch,
            longest,
        };
        let usual_limit = if profile.memory.is_some() { MemoryBudget::share_of_machine() } else { DEFAULT_MEMORY };
        let SpareMemory { device: mut spare, host } =
            budget.spare(&minimum, |needed| usual_limit.max(needed + needed / 4))?;
        let staging = if profile.memory.is_some() { spare / STAGING_DIVISOR } else { 0 };
        spare -= staging;

        // Up to half of the spare memory goes to the stages, and up to half of the rest to keeping the streams.
        let wanted_work = profile.batch_tokens * costs.mixer.max(costs.dense).max(2 * costs.expert);
        let work = least_work + wanted_work.saturating_sub(least_work).min(spare / 2);
        spare -= work - least_work;
        let batch_tokens_in = |bytes: usize| (longest + bytes / batch_token_bytes).min(largest_batch);
        let mut tiers = Tiers::default();
        if workload.always_stores || batch_tokens_in(spare) < tokens {
            let format = RowFormat::f32(costs.hidden);
            let block_size =
                BlockSize::suiting(tokens * format.bytes(), state_widths.iter().copied().fold(1, usize::max));
            let blocks = workload.stored_states
                * state_widths.iter().map(|&width| block_size.blocks_for(tokens, RowFormat::f32(width))).sum::<usize>();
            tiers = Tiers::divide(blocks, block_size, SpareMemory { device: spare / 2, host });
        }
        let batch_tokens = batch_tokens_in(spare - tiers.in_memory.device);

        let matrices = work + tiers.in_memory.device + batch_tokens * batch_token_bytes;
        let used = SpareMemory { device: matrices - minimum.matrices, host: tiers.in_memory.host };
        let staged_bytes = staging / (STAGED_LAYERS * batch_states.max(1));
        Ok(Self {
            batches: pack(lengths, batch_tokens),
            batch_tokens,
            tiers,
            peak_bytes: budget.resident(&minimum, used),
            limits: StageLimits { staged_bytes, ..StageLimits::within(work, &costs, profile) },
        })
    }

    /// Whether some activations wait on disk.
    pub fn spills(&self) -> bool {
        self.tiers.scratch_bytes > 0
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
