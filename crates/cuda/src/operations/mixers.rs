//! Attention, as two batched products around a softmax for each tile of queries, and the delta rule.

use std::ops::Range;

use narrowcast_compute::{AttentionOperands, DeltaRuleOperands, IndexerOperands, tiles};

use super::arguments::{WARP, address_or_null, device_view};
use crate::Gpu;
use crate::blas::{DeviceView, F32_BYTES, Gemm};
use crate::driver::{INDEX_BYTES, Lane, Result};

/// A tile's queries see all keys up to its last one, so a taller tile wastes more.
const TILE_QUERIES: usize = 256;
/// The window that the kernel takes for none.
const NO_WINDOW: usize = u32::MAX as usize;

/// How the heads are divided among batched products.
struct HeadBatches {
    calls: usize,
    heads_per_call: usize,
    /// From the first query head of one call to that of the next.
    call_step: usize,
    /// From one query head of a call to the next.
    head_step: usize,
    /// From one key head of a call to the next.
    kv_head_step: usize,
}

impl HeadBatches {
    /// A batch is the heads that share a key head, or one head for each key head: whichever makes fewer calls.
    fn new(kv_heads: usize, group_size: usize) -> Self {
        if group_size > kv_heads {
            Self { calls: kv_heads, heads_per_call: group_size, call_step: group_size, head_step: 1, kv_head_step: 0 }
        } else {
            Self { calls: group_size, heads_per_call: kv_heads, call_step: 1, head_step: group_size, kv_head_step: 1 }
        }
    }

    fn first_heads(&self) -> impl Iterator<Item = usize> {
        (0..self.calls).map(|call| call * self.call_step)
    }
}

/// Some queries of one sequence, and the keys that they may see. Tokens are numbered by their rows in the batch.
struct ScoreTile {
    queries: Range<usize>,
    keys: Range<usize>,
    /// A matrix of `[query, key]` for each head, one below another.
    scores: DeviceView,
}

impl ScoreTile {
    fn head_scores(&self, head: usize) -> DeviceView {
        let height = self.queries.len();
        self.scores.rows(head * height..(head + 1) * height)
    }

    /// How many keys come before the first query.
    fn lead(&self) -> usize {
        self.queries.start - self.keys.start
    }

    /// Sets each entry of the `[query, key]` matrix at `mask` to 1 if the indexer drops that key, or else to 0.
    fn mask_keys(&self, lane: &mut Lane, indexer: &IndexerOperands<Gpu>, mask: u64) -> Result<()> {
        let keys = device_view(indexer.keys).rows(self.keys.clone());
        let weights = device_view(indexer.weights).rows(self.queries.clone());
        let head_size = keys.columns;
        let queries = device_view(indexer.queries).rows(self.queries.clone()).columns(0, head_size);
        let scores = self.head_scores(0);
        let product =
            Gemm::new(scores.plain().every(scores.values()), queries.plain().every(head_size), keys.transposed());
        lane.multiply(Gemm { batches: weights.columns, ..product })?;
        lane.launch(c"rank_keys", scores.values(), &[&mask, &scores, &weights])?;
        lane.launch(c"hide_keys", WARP * self.queries.len(), &[&mask, &self.keys.len(), &self.lead(), &indexer.kept])
    }

    /// Writes the tile's rows of `output`. `mask` is from [`Self::mask_keys`], or null.
    fn attend(&self, lane: &mut Lane, attention: &AttentionOperands<Gpu>, mask: u64, output: DeviceView) -> Result<()> {
        let AttentionOperands { heads, kv_heads, scale, .. } = *attention;
        let queries = device_view(attention.queries).rows(self.queries.clone());
        let keys = device_view(attention.keys).rows(self.keys.clone());
        let values = device_view(attention.values).rows(self.keys.clone());
        let key_size = keys.columns / kv_heads;
        let value_size = values.columns / kv_heads;
        let group_size = heads / kv_heads;
        let batching = HeadBatches::new(kv_heads, group_size);
        let HeadBatches { heads_per_call: batches, head_step, kv_head_step, .. } = batching;
        let first_scores = self.head_scores(0);
        let scores_from = |head| self.head_scores(head).plain().every(head_step * first_scores.values());

        for head in batching.first_heads() {
            let kv_head = head / group_size;
            let head_queries = queries.columns(head * key_size, key_size).plain().every(head_step * key_size);
            let head_keys = keys.columns(kv_head * key_size, key_size).transposed().every(kv_head_step * key_size);
            lane.multiply(Gemm { alpha: scale, batches, ..Gemm::new(scores_from(head), head_queries, head_keys) })?;
        }

        let height = self.queries.len();
        let window = attention.window.unwrap_or(NO_WINDOW);
        let sinks = address_or_null(attention.sinks);
        let cap = attention.cap.unwrap_or(0.0);
        lane.launch(
            c"softmax",
            WARP * heads * height,
            &[&first_scores, &height, &self.lead(), &window, &sinks, &mask, &cap],
        )?;

        let rows = output.rows(self.queries.clone());
        for head in batching.first_heads() {
            let kv_head = head / group_size;
            let to = rows.columns(head * value_size, value_size).plain().every(head_step * value_size);
            let head_values = values.columns(kv_head * value_size, value_size).plain().every(kv_head_step * value_size);
            lane.multiply(Gemm { batches, ..Gemm::new(to, scores_from(head), head_values) })?;
        }
        Ok(())
    }
}

pub(super) fn attend(
    gpu: &Gpu,
    lane: &mut Lane,
    sequences: &[usize],
    attention: &AttentionOperands<Gpu>,
    output: DeviceView,
) -> Result<()> {
    let indexer = attention.indexer.as_ref();
    let window = attention.window.unwrap_or(NO_WINDOW);
    let longest = sequences.iter().copied().max().unwrap_or(1);
    // The indexer's heads use the buffer of scores before the attention's do.
    let indexer_heads = indexer.map_or(0, |indexer| indexer.weights.columns);
    let score_heads = attention.heads.max(indexer_heads);
    let tile_queries = (gpu.tile_values / (score_heads * longest)).clamp(1, TILE_QUERIES.min(longest));
    let score_buffer = lane.temporary(F32_BYTES * score_heads * tile_queries * longest)?;
    let mask_bytes = if indexer.is_some() { size_of::<u32>() * tile_queries * longest } else { 0 };
    let mask_buffer = lane.temporary(mask_bytes)?;

    let mut origin = 0;
    for &length in sequences {
        for queries in tiles(origin..origin + length, tile_queries) {
            // An indexer drops nothing until there are more keys than it keeps. From then on it ranks them all.
            let active_indexer = indexer.filter(|indexer| queries.end - origin > indexer.kept);
            let window_start = (queries.start + 1).saturating_sub(window).max(origin);
            let first_key = if active_indexer.is_some() { origin } else { window_start };
            let keys = first_key..queries.end;
            let scores = DeviceView::dense(score_buffer, score_heads * queries.len(), keys.len());
            let tile = ScoreTile { queries, keys, scores };
            let mut mask = 0;
            if let Some(indexer) = active_indexer {
                mask = mask_buffer;
                tile.mask_keys(lane, indexer, mask)?;
            }
            tile.attend(lane, attention, mask, output)?;
        }
        origin += length;
    }
    Ok(())
}

pub(super) fn delta_rule(
    gpu: &Gpu,
    lane: &mut Lane,
    sequences: &[usize],
    rule: &DeltaRuleOperands<Gpu>,
    output: DeviceView,
) -> Result<()> {
    let channels = device_view(rule.channels);
    let gates = device_view(rule.gates);
    let decay = device_view(rule.decay);
    let step_bias = device_view(rule.step_bias);
    let mut boundaries = vec![0];
    let mut end = 0;
    for length in sequences {
        end += length;
        boundaries.push(end);
    }
    let all_starts = lane.send_indices(boundaries)?;
    // As many sequences run together as have states that fit in one tile.
    let at_once = (gpu.tile_values / (rule.key_size * output.columns)).clamp(1, sequences.len());
    let state = lane.temporary_matrix(at_once * rule.key_size, output.columns)?;
    for group in tiles(0..sequences.len(), at_once) {
        lane.clear(state)?;
        let starts = all_starts + (INDEX_BYTES * group.start) as u64;
        lane.launch(
            c"delta_rule",
            group.len() * output.columns,
            &[
                &output,
                &channels,
                &gates,
                &decay.address,
                &step_bias.address,
                &state.address,
                &starts,
                &decay.columns,
                &rule.key_heads,
                &rule.key_size,
            ],
        )?;
    }
    Ok(())
}
