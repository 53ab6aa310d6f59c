//! Attention. Sequences of similar length pass together: for each tile of queries, one batch of products over all their
//! heads, a softmax, and another batch.

use std::cmp::Reverse;
use std::ops::Range;

use narrowcast_compute::{AttentionOperands, tiles};

use super::arguments::{WARP, address_or_null, device_view};
use super::rows::{copy_rows, gather};
use crate::Gpu;
use crate::blas::{DeviceView, F32_BYTES, Gemm};
use crate::driver::{Queue, Result};

/// A tile's queries see all keys up to its last one, so a taller tile wastes more.
const TILE_QUERIES: usize = 256;
/// The window that the kernel takes for none.
const NO_WINDOW: usize = u32::MAX as usize;
/// A sequence is padded to at most this many times its length.
const MOST_PADDING: usize = 2;

/// The matrices that have a row for each token.
#[derive(Clone)]
struct TokenRows {
    /// The queries, the keys and the values, then any indexer's queries, keys and weights, and last any pooled entries.
    inputs: Vec<DeviceView>,
    output: DeviceView,
}

const QUERIES: usize = 0;
const KEYS: usize = 1;
const VALUES: usize = 2;
const INDEXER_QUERIES: usize = 3;
const INDEXER_KEYS: usize = 4;
const INDEXER_WEIGHTS: usize = 5;

/// Sequences of one length.
struct Group<'a> {
    gpu: &'a Gpu,
    attention: &'a AttentionOperands<'a, Gpu>,
    rows: TokenRows,
    /// Each one's first row.
    origins: Vec<usize>,
    length: usize,
}

/// Some queries of each sequence of a group, and the keys that they may see, by their positions.
struct ScoreTile {
    queries: Range<usize>,
    keys: Range<usize>,
    /// The pooled entries that they may see, whose scores follow those of the keys.
    entries: Range<usize>,
    /// The address of a matrix of `[query, key]` for each head of each sequence, one below another.
    scores: u64,
}

pub(super) fn attend(
    gpu: &Gpu,
    queue: &mut Queue,
    sequences: &[usize],
    attention: &AttentionOperands<Gpu>,
    output: DeviceView,
) -> Result<()> {
    let indexer_inputs = attention.indexer.iter().flat_map(|indexer| [indexer.queries, indexer.keys, indexer.weights]);
    let entries = attention.pooled.as_ref().map(|pooled| pooled.entries);
    let inputs = [attention.queries, attention.keys, attention.values].into_iter().chain(indexer_inputs).chain(entries);
    let rows = TokenRows { inputs: inputs.map(device_view).collect(), output };
    let row_values = rows.inputs.iter().map(|input| input.columns).sum::<usize>() + output.columns;

    let mut spans: Vec<Range<usize>> = Vec::new();
    for length in sequences {
        let start = spans.last().map_or(0, |last| last.end);
        spans.push(start..start + length);
    }
    spans.sort_by_key(|span| Reverse(span.len()));
    let mut rest = spans.as_slice();
    while let Some(length) = rest.first().map(Range::len) {
        // Sequences of one length are read in place. Shorter ones join them if a padded copy of all has room.
        let most = (gpu.tile_values
            / (score_heads(attention) * tile_queries(gpu, attention, length) * most_keys(attention, length)))
        .max(1);
        let equal = rest.partition_point(|span| span.len() == length).min(most);
        let similar = rest.partition_point(|span| MOST_PADDING * span.len() >= length).min(most);
        let padded = similar.min(gpu.tile_values / 2 / (length * row_values));
        let (together, later) = rest.split_at(equal.max(padded));
        let origins = together.iter().map(|span| span.start).collect();
        let group = Group { gpu, attention, rows: rows.clone(), origins, length };
        queue.scope(|queue| if padded > equal { group.attend_padded(queue, together) } else { group.attend(queue) })?;
        rest = later;
    }
    Ok(())
}

/// The indexer's heads use the buffer of scores before the attention's do.
fn score_heads(attention: &AttentionOperands<Gpu>) -> usize {
    attention.heads.max(attention.indexer.as_ref().map_or(0, |indexer| indexer.weights.columns))
}

/// How many pooled entries so many tokens have.
fn entries_of(attention: &AttentionOperands<Gpu>, tokens: usize) -> usize {
    attention.pooled.as_ref().map_or(0, |pooled| tokens / pooled.ratio)
}

fn most_keys(attention: &AttentionOperands<Gpu>, length: usize) -> usize {
    length + entries_of(attention, length)
}

fn tile_queries(gpu: &Gpu, attention: &AttentionOperands<Gpu>, length: usize) -> usize {
    (gpu.tile_values / (score_heads(attention) * most_keys(attention, length))).clamp(1, TILE_QUERIES.min(length))
}

impl Group<'_> {
    /// Works on copies in which each sequence repeats its last token up to the group's length. No real token sees those.
    fn attend_padded(self, queue: &mut Queue, spans: &[Range<usize>]) -> Result<()> {
        let length = self.length;
        let padded_rows = spans.len() * length;
        let sources = Vec::from_iter(
            spans.iter().flat_map(|span| (span.start..span.start + length).map(|row| row.min(span.end - 1))),
        );
        let mut rows =
            TokenRows { inputs: Vec::new(), output: queue.temporary_matrix(padded_rows, self.rows.output.columns)? };
        for input in &self.rows.inputs {
            let copy = queue.temporary_matrix(padded_rows, input.columns)?;
            gather(queue, copy, sources.iter().map(|&row| input.row_address(row)))?;
            rows.inputs.push(copy);
        }
        let origins = Vec::from_iter((0..padded_rows).step_by(length));
        let targets = spans.iter().cloned().flatten().map(|row| self.rows.output.row_address(row));
        let results = spans.iter().zip(&origins).flat_map(|(span, &origin)| origin..origin + span.len());
        let copies = Vec::from_iter(targets.zip(results.map(|row| rows.output.row_address(row))).map(<[u64; 2]>::from));
        let width = rows.output.columns;
        Group { rows, origins, ..self }.attend(queue)?;
        copy_rows(queue, &copies, width)
    }

    fn attend(&self, queue: &mut Queue) -> Result<()> {
        let attention = self.attention;
        let window = attention.window.unwrap_or(NO_WINDOW);
        let height = tile_queries(self.gpu, attention, self.length);
        let pairs = self.origins.len() * height * most_keys(attention, self.length);
        let scores = queue.temporary(F32_BYTES * score_heads(attention) * pairs)?;
        let mask_buffer = queue.temporary(if attention.indexer.is_some() { size_of::<u32>() * pairs } else { 0 })?;
        for queries in tiles(0..self.length, height) {
            // An indexer drops nothing until there are more keys than it keeps. From then on it ranks them all.
            let ratio = attention.pooled.as_ref().map(|pooled| pooled.ratio);
            let ranked = queries.end / ratio.unwrap_or(1);
            let kept = attention.indexer.as_ref().map(|indexer| indexer.kept).filter(|&kept| ranked > kept);
            let first_key =
                if kept.is_some() && ratio.is_none() { 0 } else { (queries.start + 1).saturating_sub(window) };
            let entries = 0..entries_of(attention, queries.end);
            let tile = ScoreTile { keys: first_key..queries.end, entries, queries, scores };
            if let Some(kept) = kept {
                let ranking = ScoreTile { queries: tile.queries.clone(), keys: 0..ranked, entries: 0..0, scores };
                self.mask_keys(queue, &ranking, [kept, ratio.unwrap_or(1)], mask_buffer)?;
            }
            self.attend_tile(queue, &tile, kept.map_or(0, |_| mask_buffer))?;
        }
        Ok(())
    }

    /// For each sequence and each of `heads`, the product that `gemm_of` makes from the sequence's first row, the head
    /// and their matrix of scores.
    fn multiply_heads(
        &self,
        queue: &mut Queue,
        tile: &ScoreTile,
        heads: usize,
        gemm_of: impl Fn(usize, usize, DeviceView) -> Gemm,
    ) -> Result<()> {
        let count = self.origins.len() * heads;
        let scores = DeviceView::dense(tile.scores, count * tile.queries.len(), tile.columns());
        let gemms =
            (0..count).map(|index| gemm_of(self.origins[index / heads], index % heads, scores.member(index, count)));
        queue.multiply_all(&Vec::from_iter(gemms), self.gpu.precision)
    }

    /// Sets each entry of the `[sequence, query, key]` array at `mask` to 1 if the indexer drops that key, or else to 0.
    /// A key stands for `ratio` tokens.
    fn mask_keys(&self, queue: &mut Queue, tile: &ScoreTile, [kept, ratio]: [usize; 2], mask: u64) -> Result<()> {
        let weights = self.rows.inputs[INDEXER_WEIGHTS];
        let heads = weights.columns;
        self.multiply_heads(queue, tile, heads, |origin, head, scores| {
            let queries = head_rows(self.rows.inputs[INDEXER_QUERIES], origin, &tile.queries, [head, heads]);
            let keys = head_rows(self.rows.inputs[INDEXER_KEYS], origin, &tile.keys, [0, 1]);
            Gemm::new(scores.plain(), queries.plain(), keys.transposed())
        })?;
        let height = tile.queries.len();
        let rows = self.origins.len() * height;
        let scores = DeviceView::dense(tile.scores, heads * rows, tile.keys.len());
        let first_queries = queue.send_indices(self.origins.iter().map(|origin| origin + tile.queries.start))?;
        queue.launch("rank_keys", rows * tile.keys.len(), &[&mask, &scores, &weights, &first_queries, &height])?;
        queue.launch("hide_keys", WARP * rows, &[&mask, &tile.keys.len(), &height, &tile.queries.start, &ratio, &kept])
    }

    /// Writes the tile's rows of the output. `mask` is from [`Self::mask_keys`], or null.
    fn attend_tile(&self, queue: &mut Queue, tile: &ScoreTile, mask: u64) -> Result<()> {
        let AttentionOperands { heads, kv_heads, scale, .. } = *self.attention;
        let kv_head = |head: usize| [head * kv_heads / heads, kv_heads];
        // The keys, the values, their positions, and the first column of their scores.
        let mut sets = vec![(KEYS, VALUES, &tile.keys, 0)];
        if !tile.entries.is_empty() {
            let entries = self.rows.inputs.len() - 1;
            sets.push((entries, entries, &tile.entries, tile.keys.len()));
        }
        for &(keys, _, positions, first) in &sets {
            self.multiply_heads(queue, tile, heads, |origin, head, scores| {
                let queries = head_rows(self.rows.inputs[QUERIES], origin, &tile.queries, [head, heads]);
                let keys = head_rows(self.rows.inputs[keys], origin, positions, kv_head(head));
                Gemm {
                    alpha: scale,
                    ..Gemm::new(scores.columns(first, keys.rows).plain(), queries.plain(), keys.transposed())
                }
            })?;
        }

        let height = tile.queries.len();
        let scores = DeviceView::dense(tile.scores, self.origins.len() * heads * height, tile.columns());
        let window = self.attention.window.unwrap_or(NO_WINDOW);
        let pooled = tile.entries.len();
        let ratio = self.attention.pooled.as_ref().map_or(0, |pooled| pooled.ratio);
        let position = tile.queries.start;
        let sinks = address_or_null(self.attention.sinks);
        let cap = self.attention.cap.unwrap_or(0.0);
        queue.launch(
            "softmax",
            WARP * scores.rows,
            &[&scores, &heads, &height, &tile.lead(), &window, &pooled, &ratio, &position, &sinks, &mask, &cap],
        )?;

        for &(_, values, positions, first) in &sets {
            let beta = if first == 0 { 0.0 } else { 1.0 };
            self.multiply_heads(queue, tile, heads, |origin, head, weights| {
                let to = head_rows(self.rows.output, origin, &tile.queries, [head, heads]);
                let values = head_rows(self.rows.inputs[values], origin, positions, kv_head(head));
                Gemm { beta, ..Gemm::new(to.plain(), weights.columns(first, values.rows).plain(), values.plain()) }
            })?;
        }
        Ok(())
    }
}

impl ScoreTile {
    /// How many keys come before the first query.
    fn lead(&self) -> usize {
        self.queries.start - self.keys.start
    }

    fn columns(&self) -> usize {
        self.keys.len() + self.entries.len()
    }
}

/// One head's columns, at some positions of the sequence that starts at row `origin`.
fn head_rows(matrix: DeviceView, origin: usize, positions: &Range<usize>, [head, heads]: [usize; 2]) -> DeviceView {
    let size = matrix.columns / heads;
    matrix.rows(origin + positions.start..origin + positions.end).columns(head * size, size)
}
