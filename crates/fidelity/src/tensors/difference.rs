//! How far one tensor is from another: as a whole, and in its worst row or block.

use std::ops::Range;

use narrowcast_checkpoint::element_of;
use narrowcast_codec::{FP8_BLOCK as BLOCK, Kernels};
use narrowcast_compute::tiles;
use narrowcast_decoder::RunnableModel;
use narrowcast_weights::{Scratch, Weight};
use rayon::prelude::*;

use crate::Error;

const BAND_BYTES: usize = 1 << 20;
const LANES: usize = 16;
/// GPTQ can add more noise to a row than the row has weight. Damage scales or replaces the row instead, so in a
/// quantized row, the error that is uncorrelated with the source counts for this much.
const NOISE_SHARE: f64 = 0.25;

/// Multipliers for the candidate's values. Empty means ones.
#[derive(Clone, Debug, Default)]
pub(super) struct Factors {
    pub rows: Vec<f32>,
    pub columns: Vec<f32>,
}

impl Factors {
    pub fn is_none(&self) -> bool {
        self.rows.is_empty() && self.columns.is_empty()
    }
}

/// Norms of differences, relative to the source's. Infinite where the candidate is not finite.
#[derive(Clone, Debug, Default)]
pub(super) struct Difference {
    pub whole: f64,
    /// That of the worst row or block. A part that is weaker than the average counts as average.
    pub part: f64,
    /// The same with a row's noise discounted, which is what the gate judges.
    pub judged_part: f64,
    pub place: String,
}

/// Sums of squares over some values.
#[derive(Clone, Copy, Default)]
struct Sums {
    error: f64,
    source: f64,
    /// The sum of the source's values times their errors.
    along: f64,
    values: usize,
}

impl Sums {
    fn add(&mut self, other: Self) {
        *self = Self {
            error: self.error + other.error,
            source: self.source + other.source,
            along: self.along + other.along,
            values: self.values + other.values,
        };
    }
}

/// The sums of each row, unless a row is one value, and of each block.
type Parts = [Vec<Sums>; 2];

pub(super) struct Measure<'a> {
    pub models: [&'a RunnableModel<'a>; 2],
    pub kernels: Kernels,
}

impl Measure<'_> {
    /// Fails if the source is not finite.
    pub fn difference(&self, weights: [&Weight; 2], factors: &Factors) -> Result<Difference, Error> {
        let is_numeric =
            |weight: &&Weight| weight.values() > 0 && (weight.is_quantized() || element_of(weight.dtype).is_some());
        if !weights.iter().all(is_numeric) {
            let [source, candidate] = [0, 1].map(|side| self.models[side].model.checkpoint.map(weights[side].data));
            return Ok(Difference { whole: if *source? == *candidate? { 0.0 } else { 1.0 }, ..Difference::default() });
        }
        let bands = Vec::from_iter(weights[usize::from(weights[1].transposed)].bands(BAND_BYTES));
        let bands = bands
            .into_par_iter()
            .map(|rows| self.band(weights, rows, factors))
            .collect::<Result<Vec<Parts>, Error>>()?;
        let [rows, blocks] = [0, 1].map(|kind| bands.iter().flat_map(move |parts| &parts[kind]));
        let mut total = Sums::default();
        blocks.clone().for_each(|block| total.add(*block));
        if !total.source.is_finite() {
            let problem = "has a NaN, infinite or enormous value. Download or export the checkpoint again";
            return Err(self.models[0].model.fault(weights[0], problem).into());
        }

        let relative = |sums: &Sums| {
            let average = total.source * sums.values as f64 / total.values as f64;
            if sums.error == 0.0 {
                0.0
            } else {
                (sums.error / sums.source.max(average).max(f64::MIN_POSITIVE)).sqrt().min(f64::INFINITY)
            }
        };
        let noise_share = if weights[1].is_quantized() { NOISE_SHARE } else { 1.0 };
        let [(row, row_error, row_judged), (block, block_error, _)] =
            [(rows, noise_share), (blocks, 1.0)].map(|(parts, share)| {
                let discounted = |sums: &Sums| {
                    let along = sums.along.powi(2) / sums.source.max(f64::MIN_POSITIVE);
                    relative(&Sums { error: along + (sums.error - along) * share * share, ..*sums })
                };
                let judged = parts.enumerate().map(|(place, sums)| (place, relative(sums), discounted(sums)));
                judged.max_by(|left, right| left.2.total_cmp(&right.2)).unwrap_or_default()
            });
        let is_row = row_judged > block_error;
        let judged_part = row_judged.max(block_error);
        let across = weights[0].matrix()[1].div_ceil(BLOCK);
        let place = match weights[0].spec.shape.len() {
            2 if is_row => format!("row {row}"),
            2 => format!("the block at row {}, column {}", block / across * BLOCK, block % across * BLOCK),
            _ => format!("the {BLOCK} values from {} on", block * BLOCK),
        };
        Ok(Difference {
            whole: relative(&total),
            part: if is_row { row_error } else { block_error },
            judged_part,
            place,
        })
    }

    fn band(&self, weights: [&Weight; 2], rows: Range<usize>, factors: &Factors) -> Result<Parts, Error> {
        let columns = weights[0].matrix()[1];
        let first = rows.start;
        let across = columns.div_ceil(BLOCK);
        let mut by_row = Vec::new();
        let mut by_block = vec![Sums::default(); rows.len().div_ceil(BLOCK) * across];
        let mut rescaled = Vec::new();
        self.each_row(weights, rows, |row, source, candidate| {
            if !factors.is_none() {
                let factor =
                    |column: usize| factors.rows.get(row).unwrap_or(&1.0) * factors.columns.get(column).unwrap_or(&1.0);
                rescaled.clear();
                rescaled.extend(candidate.iter().enumerate().map(|(column, value)| value * factor(column)));
            }
            let candidate = if factors.is_none() { candidate } else { &rescaled };
            let mut whole_row = Sums::default();
            let blocks = &mut by_block[(row - first) / BLOCK * across..];
            for ((source, candidate), block) in source.chunks(BLOCK).zip(candidate.chunks(BLOCK)).zip(blocks) {
                let sums = squares(source, candidate);
                block.add(sums);
                whole_row.add(sums);
            }
            by_row.extend((columns > 1).then_some(whole_row));
        })?;
        Ok([by_row, by_block])
    }

    /// Visits rows of the source and the candidate, in order.
    pub fn each_row(
        &self,
        weights: [&Weight; 2],
        rows: Range<usize>,
        mut visit: impl FnMut(usize, &[f32], &[f32]),
    ) -> Result<(), Error> {
        let [source, candidate] =
            [0, 1].map(|side| self.models[side].model.unchecked_band(weights[side], rows.clone()));
        let source = source?;
        let candidate = candidate?;
        let columns = weights[0].matrix()[1];
        let [mut source_scratch, mut scratch]: [Scratch; 2] = Default::default();
        for strip in tiles(rows, 32) {
            let source = source.decode(strip.clone(), self.kernels, &mut source_scratch).chunks(columns);
            let candidate = candidate.decode(strip.clone(), self.kernels, &mut scratch).chunks(columns);
            strip.zip(source.zip(candidate)).for_each(|(row, (source, candidate))| visit(row, source, candidate));
        }
        Ok(())
    }
}

fn squares(source: &[f32], candidate: &[f32]) -> Sums {
    let [mut error, mut energy, mut along] = [[0f32; LANES]; 3];
    let mut add = |lane: usize, source: f32, candidate: f32| {
        error[lane] += (candidate - source) * (candidate - source);
        energy[lane] += source * source;
        along[lane] += (candidate - source) * source;
    };
    let (whole, rest) = source.as_chunks::<LANES>();
    let (candidate_whole, candidate_rest) = candidate.as_chunks::<LANES>();
    for (source, candidate) in whole.iter().zip(candidate_whole) {
        for lane in 0..LANES {
            add(lane, source[lane], candidate[lane]);
        }
    }
    rest.iter().zip(candidate_rest).for_each(|(&source, &candidate)| add(0, source, candidate));
    let [error, energy, along] = [error, energy, along].map(|lanes| lanes.iter().sum::<f32>().into());
    Sums { error, source: energy, along, values: source.len() }
}
