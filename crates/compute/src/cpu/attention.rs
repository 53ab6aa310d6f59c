//! Attention in tiles of queries and keys, with a running softmax (Milakov and Gimelshein, 2018).

use std::ops::Range;

use faer::{Accum, MatMut};
use rayon::prelude::*;

use super::bf16::Depth;
use super::{Cpu, math, multiply};
use crate::{AttentionOperands, IndexerOperands, Matrix, PooledKeys, View, tiles};

/// The queries of a task.
const TILE_QUERIES: usize = 128;
/// The keys whose scores a task holds at a time.
const TILE_KEYS: usize = 512;

pub(super) fn attend(cpu: &Cpu, sequences: &[usize], attention: &AttentionOperands<Cpu>) -> Matrix<Cpu> {
    let width = attention.values.columns / attention.kv_heads * attention.heads;
    let mut output = cpu.matrix(attention.queries.rows, width);
    let mut tasks = Vec::new();
    let mut rest = &mut output.buffer[..];
    let mut origin = 0;
    for &length in sequences {
        for queries in tiles(origin..origin + length, TILE_QUERIES) {
            let rows = rest.split_off_mut(..queries.len() * width).expect("the lengths add up to the rows");
            tasks.push((origin, queries, rows));
        }
        origin += length;
    }
    tasks.into_par_iter().with_max_len(1).for_each(|(origin, queries, rows)| {
        let mut sets = vec![KeySet {
            keys: attention.keys,
            values: attention.values,
            ratio: 1,
            window: attention.window,
            masked: None,
        }];
        if let Some(PooledKeys { entries, ratio }) = attention.pooled {
            sets.push(KeySet { keys: entries, values: entries, ratio, window: None, masked: None });
        }
        let indexed = sets.last_mut().expect("there are the tokens' own keys");
        let indexer =
            attention.indexer.as_ref().filter(|indexer| (queries.end - origin) / indexed.ratio > indexer.kept);
        indexed.masked = indexer.map(|indexer| indexer_masks(cpu, indexer, origin, &queries, indexed.ratio));
        let tile = QueryTile { cpu, attention, origin, queries, sets };
        let mut scratch = cpu.matrix(TILE_QUERIES, TILE_KEYS);
        for head in 0..attention.heads {
            tile.attend_head(head, &mut scratch, rows);
        }
    });
    output
}

/// Some queries of one sequence. Tokens are numbered by their rows in the batch.
struct QueryTile<'a> {
    cpu: &'a Cpu,
    attention: &'a AttentionOperands<'a, Cpu>,
    /// The sequence's first token.
    origin: usize,
    queries: Range<usize>,
    sets: Vec<KeySet<'a>>,
}

/// The tokens' own keys and values, or the pooled ones. A sequence's start at the row of its first token.
struct KeySet<'a> {
    keys: View<'a, Cpu>,
    values: View<'a, Cpu>,
    /// How many tokens each stands for.
    ratio: usize,
    window: Option<usize>,
    /// For each query, which of them the indexer masks.
    masked: Option<Vec<Vec<bool>>>,
}

/// One query's softmax over the keys that it has met so far.
#[derive(Clone, Copy)]
struct RunningSoftmax {
    /// The largest score.
    peak: f32,
    /// The sum of `exp(score - peak)`.
    mass: f32,
}

impl QueryTile<'_> {
    /// The keys that the causal mask and the sliding window leave to a query.
    fn visible(&self, set: &KeySet, query: usize) -> Range<usize> {
        let end = self.origin + (query + 1 - self.origin) / set.ratio;
        end.saturating_sub(set.window.unwrap_or(usize::MAX)).max(self.origin)..end
    }

    /// Those that any of its queries sees, a tile at a time.
    fn key_tiles(&self) -> impl Iterator<Item = (&KeySet<'_>, Range<usize>)> {
        self.sets.iter().flat_map(|set| {
            let seen = self.visible(set, self.queries.start).start..self.visible(set, self.queries.end - 1).end;
            tiles(seen, TILE_KEYS).map(move |tile| (set, tile))
        })
    }

    /// Writes one head's columns of the tile's rows of the output.
    fn attend_head(&self, head: usize, scratch: &mut Matrix<Cpu>, output: &mut [f32]) {
        let AttentionOperands { queries, keys, values, heads, kv_heads, scale, sinks, .. } = *self.attention;
        let key_size = keys.columns / kv_heads;
        let value_size = values.columns / kv_heads;
        let height = self.queries.len();
        let kv_head = head * kv_heads / heads;
        let head_queries = queries.rows(self.queries.clone()).columns(head * key_size, key_size);

        let initial = match sinks {
            Some(sinks) => RunningSoftmax { peak: sinks.row(0)[head], mass: 1.0 },
            None => RunningSoftmax { peak: f32::MIN, mass: 0.0 },
        };
        let mut softmaxes = vec![initial; height];
        let mut weighted_sums = vec![0.0; height * value_size];
        for (set, key_tile) in self.key_tiles() {
            let width = key_tile.len();
            let scores = &mut scratch.buffer[..height * width];
            let head_keys = set.keys.rows(key_tile.clone()).columns(kv_head * key_size, key_size);
            let score_matrix = MatMut::from_row_major_slice_mut(scores, height, width);
            self.multiply(score_matrix, Accum::Replace, head_queries, (head_keys, Depth::AlongRows), scale);
            self.cpu.vectorized(
                #[inline(always)]
                || {
                    let rows = scores.chunks_mut(width).zip(weighted_sums.chunks_mut(value_size)).zip(&mut softmaxes);
                    for (query, ((query_scores, sums), softmax)) in self.queries.clone().zip(rows) {
                        math::soft_cap(query_scores, self.attention.cap);
                        self.mask(set, query, &key_tile, query_scores);
                        let shrink = softmax.update(query_scores);
                        sums.iter_mut().for_each(|sum| *sum *= shrink);
                    }
                },
            );
            let weights = View { rows: height, columns: width, stride: width, ..scratch.view() };
            let head_values = set.values.rows(key_tile).columns(kv_head * value_size, value_size);
            let sums = MatMut::from_row_major_slice_mut(&mut weighted_sums, height, value_size);
            self.multiply(sums, Accum::Add, weights, (head_values, Depth::DownColumns), 1.0);
        }

        let rows = output.chunks_mut(heads * value_size).zip(weighted_sums.chunks(value_size));
        for ((row, sums), softmax) in rows.zip(softmaxes) {
            let inverse_mass = softmax.mass.recip();
            for (value, sum) in row[head * value_size..].iter_mut().zip(sums) {
                *value = sum * inverse_mass;
            }
        }
    }

    /// Multiplies each row of `left` by each row or each column of `right`, at the backend's precision.
    fn multiply(
        &self,
        into: MatMut<f32>,
        mode: Accum,
        left: View<Cpu>,
        (right, depth): (View<Cpu>, Depth),
        factor: f32,
    ) {
        if let Some(bf16) = self.cpu.bf16 {
            let left_panels = bf16.pack(self.cpu, left, Depth::AlongRows);
            return bf16.multiply(into, mode, left_panels.all(), bf16.pack(self.cpu, right, depth).all(), factor);
        }
        let upright = if depth == Depth::AlongRows { right.faer().transpose() } else { right.faer() };
        multiply(into, mode, left.faer(), upright, factor);
    }

    /// Sets the scores of the keys that a query does not see to minus infinity.
    #[inline(always)]
    fn mask(&self, set: &KeySet, query: usize, key_tile: &Range<usize>, scores: &mut [f32]) {
        let visible = self.visible(set, query);
        let column_of = |key: usize| key.clamp(key_tile.start, key_tile.end) - key_tile.start;
        scores[..column_of(visible.start)].fill(f32::NEG_INFINITY);
        scores[column_of(visible.end)..].fill(f32::NEG_INFINITY);
        if let Some(masked) = &set.masked {
            let mask = &masked[query - self.queries.start][key_tile.start - self.origin..];
            for (score, &is_masked) in scores.iter_mut().zip(mask) {
                *score = if is_masked { f32::NEG_INFINITY } else { *score };
            }
        }
    }
}

impl RunningSoftmax {
    /// Turns further scores into weights, and gives the factor by which the earlier weights shrink.
    #[inline(always)]
    fn update(&mut self, scores: &mut [f32]) -> f32 {
        let peak = self.peak.max(math::peak(scores));
        for score in scores.iter_mut() {
            *score = math::exp(*score - peak);
        }
        let shrink = math::exp(self.peak - peak);
        self.peak = peak;
        self.mass = self.mass * shrink + math::total(scores);
        shrink
    }
}

/// For each query, which keys from `origin` on are not among the best that the indexer keeps.
fn indexer_masks(
    cpu: &Cpu,
    indexer: &IndexerOperands<Cpu>,
    origin: usize,
    queries: &Range<usize>,
    ratio: usize,
) -> Vec<Vec<bool>> {
    let length = (queries.end - origin) / ratio;
    let ranks = rank_keys(cpu, indexer, origin..origin + length, queries);
    let mask_of = |(query, key_ranks): (usize, &[f32])| {
        let mut mask = vec![false; length];
        let mut keys = Vec::from_iter(0..(query + 1 - origin) / ratio);
        if keys.len() > indexer.kept {
            keys.select_nth_unstable_by(indexer.kept, |&left, &right| {
                key_ranks[right].total_cmp(&key_ranks[left]).then(left.cmp(&right))
            });
            for &key in &keys[indexer.kept..] {
                mask[key] = true;
            }
        }
        mask
    };
    queries.clone().zip(ranks.chunks(length)).map(mask_of).collect()
}

/// The indexer's scores, as a row for each query and a column for each key.
fn rank_keys(cpu: &Cpu, indexer: &IndexerOperands<Cpu>, key_rows: Range<usize>, queries: &Range<usize>) -> Vec<f32> {
    let head_size = indexer.keys.columns;
    let height = queries.len();
    let origin = key_rows.start;
    let length = key_rows.len();
    let mut ranks = vec![0.0; height * length];
    let mut scratch = vec![0.0; height * TILE_KEYS];
    for key_tile in tiles(key_rows, TILE_KEYS) {
        let width = key_tile.len();
        let keys = indexer.keys.rows(key_tile.clone()).faer().transpose();
        let scores = &mut scratch[..height * width];
        for head in 0..indexer.weights.columns {
            let head_queries = indexer.queries.rows(queries.clone()).columns(head * head_size, head_size).faer();
            multiply(MatMut::from_row_major_slice_mut(scores, height, width), Accum::Replace, head_queries, keys, 1.0);
            cpu.vectorized(
                #[inline(always)]
                || {
                    let rows = ranks.chunks_mut(length).zip(scores.chunks(width));
                    for (query, (key_ranks, key_scores)) in queries.clone().zip(rows) {
                        let weight = indexer.weights.row(query)[head];
                        for (rank, score) in key_ranks[key_tile.start - origin..].iter_mut().zip(key_scores) {
                            *rank += weight * score.max(0.0);
                        }
                    }
                },
            );
        }
    }
    ranks
}
