//! Cuts a run into pieces that fit a memory bound.

use std::ops::Range;

use narrowcast_arch::Architecture;

use narrowcast_compute::{Bound, Least};

use crate::{Error, STAGED_BYTES};

const MIB: usize = 1 << 20;
const DEFAULT_MEMORY: usize = 1024 * MIB;
/// The program, and what the allocator keeps after it is freed.
const BASE_BYTES: usize = 96 * MIB;
/// A worker's stack, faer's packed operands, and a tile of attention scores.
const THREAD_BYTES: usize = 8 * MIB;
/// How much of the weights one product maps.
pub(crate) const MAPPED_BYTES: usize = 32 * MIB;
/// Beyond so many times a backend's appetite, larger batches read the experts less often but gain nothing that shows.
const MOST_BATCH: usize = 8;
const LEAST_TOKENS: usize = 64;
/// The tokens and the part of the vocabulary whose logits exist at once.
pub const HEAD_TILE: [usize; 2] = [1024, 2048];

/// What a run has to hold.
pub struct Demand<'a> {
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

/// The sizes of a run's pieces. Other sizes give the same results to f32's rounding.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// What passes a layer together, and is routed at once.
    pub batches: Vec<Batch>,
    /// Whether activations wait on disk between layers.
    pub spills: bool,
    /// The most of the host's memory that the run needs.
    pub peak_bytes: usize,
    /// How a decoder cuts a batch further.
    pub pieces: Pieces,
}

/// The most that each stage of a layer takes at once.
#[derive(Clone, Copy, Debug)]
pub struct Pieces {
    pub(crate) mixer_tokens: usize,
    pub(crate) dense_tokens: usize,
    pub(crate) expert_tokens: usize,
    pub(crate) experts: usize,
}

impl Pieces {
    /// The same number of tokens for every stage.
    pub fn of(tokens: usize, widths: &Widths) -> Self {
        let experts = (MAPPED_BYTES / widths.expert_matrix.max(1)).max(1);
        Self { mixer_tokens: tokens, dense_tokens: tokens, expert_tokens: tokens, experts }
    }
}

/// What a model's shapes cost.
pub struct Widths {
    /// Bytes for each token in attention, with every temporary that is alive at its fullest.
    pub mixer: usize,
    /// The same in a dense or shared feed-forward.
    pub dense: usize,
    /// The same in a routed expert.
    pub expert: usize,
    hidden: usize,
    experts: usize,
    /// Bytes of a routed expert's matrix, at most.
    expert_matrix: usize,
    /// The most inputs that a matrix has.
    pub widest_input: usize,
    has_indexer: bool,
}

impl Widths {
    const NO_MODEL: Self = Self {
        mixer: 1,
        dense: 1,
        expert: 1,
        hidden: 1,
        experts: 0,
        expert_matrix: 0,
        widest_input: 0,
        has_indexer: false,
    };

    /// Those of a model.
    pub fn of(model: &Architecture) -> Self {
        let (hidden, attention) = (model.hidden, &model.attention);
        let values = attention.heads * attention.head_size;
        let softmax = match &attention.latent {
            Some(latent) => {
                let keys = attention.heads * (latent.plain_size + latent.rotary_size);
                let index = latent.indexer.map_or(0, |[heads, size]| (heads + 2) * (size + 1));
                2 * keys + 2 * values + index + 2 * (latent.query_rank.unwrap_or(0) + latent.kv_rank)
            }
            None => 4 * values + 2 * attention.kv_heads * attention.head_size,
        };
        let [delta_keys, delta_values] = model
            .delta_net
            .as_ref()
            .map_or([0; 2], |delta| [delta.key_heads * delta.key_size, delta.value_heads * delta.value_size]);
        let shared = model.experts.as_ref().and_then(|experts| experts.shared_width);
        let (dense, expert) =
            (model.mlp_width.max(shared).unwrap_or(0), model.experts.as_ref().map_or(0, |experts| experts.width));
        Self {
            mixer: 4 * (3 * hidden + softmax.max(4 * delta_keys + 5 * delta_values)),
            dense: 4 * (2 * hidden + 3 * dense),
            expert: 4 * (2 * hidden + 3 * expert),
            hidden,
            experts: model.experts.as_ref().map_or(0, |experts| experts.count),
            expert_matrix: 4 * hidden * expert,
            has_indexer: attention.latent.as_ref().is_some_and(|latent| latent.indexer.is_some()),
            widest_input: [hidden, values, delta_values, dense, expert].into_iter().max().unwrap_or(0),
        }
    }

    /// What a run takes however few its tokens are.
    pub fn fixed_bytes(&self, threads: usize, longest: usize) -> usize {
        // A worker decodes 256 rows at a time, and ranks every key for 128 queries.
        let thread = THREAD_BYTES + 256 * 4 * self.widest_input + usize::from(self.has_indexer) * 128 * 5 * longest;
        BASE_BYTES + threads * thread + MAPPED_BYTES.max(4 * HEAD_TILE[1] * self.hidden).max(self.expert_matrix)
    }
}

impl Schedule {
    /// Without a bound, it takes 1 GiB, or more if the longest sequence needs that.
    pub fn new(demand: &Demand, bound: Bound) -> Result<Self, Error> {
        let Demand { architecture, models, lengths, threads, held_bytes } = *demand;
        let widths = architecture.map_or(Widths::NO_MODEL, Widths::of);
        let Widths { hidden, experts, .. } = widths;
        let (longest, tokens) = (lengths.iter().copied().max().unwrap_or(1), lengths.iter().sum::<usize>());

        let fixed = held_bytes + widths.fixed_bytes(threads, longest);
        // The streams, their norm, and the router's logits.
        let batch_token = 4 * ((models + 1) * hidden + 2 * experts);
        let head = 4 * HEAD_TILE[0].min(tokens) * (3 * HEAD_TILE[1] + models * hidden);
        let least_work = (longest * widths.mixer).max(LEAST_TOKENS * widths.dense.max(widths.expert)).max(head);
        let transfers = models * STAGED_BYTES + 4 * hidden * longest.max(MOST_BATCH * bound.appetite).min(tokens);
        let least = Least { fixed, matrices: longest * batch_token + least_work, transfers, longest };
        let mut spare = bound.spare(&least, |needed| DEFAULT_MEMORY.max(needed + needed / 4))?;

        let wanted_work = bound.appetite * widths.mixer.max(widths.dense).max(2 * widths.expert);
        let work = least_work + wanted_work.saturating_sub(least_work).min(spare / 2);
        spare -= work - least_work;
        let streams = 4 * models * hidden * tokens;
        let spills = lengths.len() > 1 && streams > spare / 2;
        let resident = if spills || lengths.len() == 1 { 0 } else { streams };
        let batch_tokens =
            (longest + (spare - resident) / batch_token).min(longest.max(MOST_BATCH * bound.appetite)).min(tokens);
        Ok(Self {
            batches: pack(lengths, batch_tokens),
            spills,
            peak_bytes: bound.resident(&least, work + resident + batch_tokens * batch_token - least.matrices),
            pieces: Pieces {
                dense_tokens: work / widths.dense,
                expert_tokens: work / widths.expert,
                ..Pieces::of(work / widths.mixer, &widths)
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
