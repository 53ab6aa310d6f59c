//! Attention in tiles of queries and keys, with a running softmax (Milakov and Gimelshein, 2018).

use std::ops::Range;

use faer::{Accum, MatMut, MatRef};
use rayon::prelude::*;

use super::{Cpu, math, multiply, tiles, zeros};
use crate::{AttentionOperands, IndexerOperands, Matrix};

const TILE_QUERIES: usize = 128;
const TILE_KEYS: usize = 512;

pub(super) fn attend(cpu: &Cpu, sequences: &[usize], attention: &AttentionOperands<Cpu>) -> Matrix<Cpu> {
    let width = attention.values.columns / attention.kv_heads * attention.heads;
    let mut output = zeros(attention.queries.rows, width);
    let mut tasks = Vec::new();
    let mut rest = output.buffer.as_mut_slice();
    let mut origin = 0;
    for &length in sequences {
        for queries in tiles(origin..origin + length, TILE_QUERIES) {
            let rows = rest.split_off_mut(..queries.len() * width).expect("the lengths add up to the rows");
            tasks.push((origin, queries, rows));
        }
        origin += length;
    }
    tasks.into_par_iter().with_max_len(1).for_each(|(origin, queries, output)| {
        let selects = |indexer: &&IndexerOperands<Cpu>| queries.end - origin > indexer.kept;
        let hidden =
            attention.indexer.as_ref().filter(selects).map(|indexer| unselected(cpu, indexer, origin, &queries));
        let tile = QueryTile { cpu, attention, origin, queries, hidden };
        let mut scores = vec![0.0; tile.queries.len() * TILE_KEYS];
        (0..attention.heads).for_each(|head| tile.head(head, &mut scores, output));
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
    /// For each query, the keys from `origin` on that the indexer hides.
    hidden: Option<Vec<Vec<bool>>>,
}

impl QueryTile<'_> {
    fn visible(&self, query: usize) -> Range<usize> {
        (query + 1).saturating_sub(self.attention.window.unwrap_or(usize::MAX)).max(self.origin)..query + 1
    }

    fn head(&self, head: usize, scores: &mut [f32], output: &mut [f32]) {
        let AttentionOperands { queries, keys, values, heads, kv_heads, scale, sinks, .. } = *self.attention;
        let key_size = keys.columns / kv_heads;
        let size = values.columns / kv_heads;
        let height = self.queries.len();
        let kv_head = head * kv_heads / heads;
        let queries = queries.rows(self.queries.clone()).columns(head * key_size, key_size).faer();
        // Each query's largest score so far, and its sum of `exp(score - largest)`.
        let mut running = vec![sinks.map_or((f32::MIN, 0.0), |sinks| (sinks.row(0)[head], 1.0)); height];
        let mut mixed = vec![0.0; height * size];
        for span in tiles(self.visible(self.queries.start).start..self.queries.end, TILE_KEYS) {
            let width = span.len();
            let scores = &mut scores[..height * span.len()];
            let keys = keys.rows(span.clone()).columns(kv_head * key_size, key_size).faer();
            multiply(
                MatMut::from_row_major_slice_mut(scores, height, width),
                Accum::Replace,
                queries,
                keys.transpose(),
                scale,
            );
            self.cpu.simd.dispatch(
                #[inline(always)]
                || {
                    let rows = scores.chunks_mut(width).zip(mixed.chunks_mut(size)).zip(&mut running);
                    for (query, ((scores, mixed), running)) in self.queries.clone().zip(rows) {
                        let shrink = self.weigh(query, &span, scores, running);
                        mixed.iter_mut().for_each(|value| *value *= shrink);
                    }
                },
            );
            let values = values.rows(span).columns(kv_head * size, size).faer();
            let weights = MatRef::from_row_major_slice(scores, height, width);
            multiply(MatMut::from_row_major_slice_mut(&mut mixed, height, size), Accum::Add, weights, values, 1.0);
        }
        for ((row, mixed), (_, mass)) in output.chunks_mut(heads * size).zip(mixed.chunks(size)).zip(running) {
            math::add_scaled(&mut row[head * size..], mixed, mass.recip());
        }
    }

    /// Turns one query's scores into weights, and gives the factor by which its earlier weights shrink.
    #[inline(always)]
    fn weigh(&self, query: usize, span: &Range<usize>, scores: &mut [f32], (peak, mass): &mut (f32, f32)) -> f32 {
        let visible = self.visible(query);
        let [from, to] = [visible.start, visible.end].map(|key| key.clamp(span.start, span.end) - span.start);
        math::soft_cap(scores, self.attention.cap);
        scores[..from].fill(f32::NEG_INFINITY);
        scores[to..].fill(f32::NEG_INFINITY);
        if let Some(hidden) = &self.hidden {
            for (score, &hidden) in
                scores.iter_mut().zip(&hidden[query - self.queries.start][span.start - self.origin..])
            {
                *score = if hidden { f32::NEG_INFINITY } else { *score };
            }
        }
        let raised = peak.max(math::peak(scores));
        for score in scores.iter_mut() {
            *score = math::exp(*score - raised);
        }
        let shrink = math::exp(*peak - raised);
        *peak = raised;
        *mass = *mass * shrink + math::total(scores);
        shrink
    }
}

fn unselected(cpu: &Cpu, indexer: &IndexerOperands<Cpu>, origin: usize, queries: &Range<usize>) -> Vec<Vec<bool>> {
    let size = indexer.keys.columns;
    let height = queries.len();
    let length = queries.end - origin;
    let mut ranks = vec![0.0; height * length];
    let mut scores = vec![0.0; height * TILE_KEYS];
    for span in tiles(origin..queries.end, TILE_KEYS) {
        let keys = indexer.keys.rows(span.clone()).faer().transpose();
        let scores = &mut scores[..height * span.len()];
        for head in 0..indexer.weights.columns {
            let own = indexer.queries.rows(queries.clone()).columns(head * size, size).faer();
            multiply(MatMut::from_row_major_slice_mut(scores, height, span.len()), Accum::Replace, own, keys, 1.0);
            cpu.simd.dispatch(
                #[inline(always)]
                || {
                    for (query, (ranks, scores)) in
                        queries.clone().zip(ranks.chunks_mut(length).zip(scores.chunks(span.len())))
                    {
                        let weight = indexer.weights.row(query)[head];
                        for (rank, score) in ranks[span.start - origin..].iter_mut().zip(scores) {
                            *rank += weight * score.max(0.0);
                        }
                    }
                },
            );
        }
    }
    let hide = |(query, ranks): (usize, &[f32])| {
        let mut hidden = vec![false; length];
        let mut keys = Vec::from_iter(0..=query - origin);
        if keys.len() > indexer.kept {
            keys.select_nth_unstable_by(indexer.kept, |&left, &right| {
                ranks[right].total_cmp(&ranks[left]).then(left.cmp(&right))
            });
            keys[indexer.kept..].iter().for_each(|&key| hidden[key] = true);
        }
        hidden
    };
    queries.clone().zip(ranks.chunks(length)).map(hide).collect()
}
