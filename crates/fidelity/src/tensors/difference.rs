//! How far one tensor is from another: as a whole, and in its worst row or block.

use std::ops::Range;

use narrowcast_checkpoint::element_of;
use narrowcast_codec::{FP8_BLOCK as BLOCK, Kernels};
use narrowcast_compute::tiles;
use narrowcast_decoder::RunnableModel;
use narrowcast_weights::{Scratch, Weight};
use rayon::prelude::*;

use crate::Error;

/// About how much of a tensor is read at once.
pub(super) const BAND_BYTES: usize = 1 << 20;
/// How many rows of a band are decoded at once.
const DECODED_ROWS: usize = 32;
/// Errors are summed in this many lanes, which the compiler can vectorize.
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
    pub fn is_identity(&self) -> bool {
        self.rows.is_empty() && self.columns.is_empty()
    }

    fn at(&self, row: usize, column: usize) -> f32 {
        self.rows.get(row).unwrap_or(&1.0) * self.columns.get(column).unwrap_or(&1.0)
    }
}

/// Norms of differences, relative to the source's. Infinite where the candidate is not finite.
#[derive(Clone, Debug, Default)]
pub(super) struct Difference {
    pub whole: f64,
    /// That of the worst row or block.
    pub part: f64,
    /// The same with a row's noise discounted, which is what the gate judges.
    pub judged_part: f64,
    /// Which row or block that is, in words.
    pub place: String,
}

/// Sums over some values.
#[derive(Clone, Copy, Default)]
struct Sums {
    error_squares: f64,
    source_squares: f64,
    error_times_source: f64,
    count: usize,
}

impl Sums {
    fn of(source: &[f32], candidate: &[f32]) -> Self {
        let mut error_squares = [0f32; LANES];
        let mut source_squares = [0f32; LANES];
        let mut error_times_source = [0f32; LANES];
        let mut add = |lane: usize, expected: f32, found: f32| {
            let error = found - expected;
            error_squares[lane] += error * error;
            source_squares[lane] += expected * expected;
            error_times_source[lane] += error * expected;
        };
        let (source_runs, source_rest) = source.as_chunks::<LANES>();
        let (candidate_runs, candidate_rest) = candidate.as_chunks::<LANES>();
        for (source_run, candidate_run) in source_runs.iter().zip(candidate_runs) {
            for lane in 0..LANES {
                add(lane, source_run[lane], candidate_run[lane]);
            }
        }
        for (&expected, &found) in source_rest.iter().zip(candidate_rest) {
            add(0, expected, found);
        }
        let total = |lanes: [f32; LANES]| f64::from(lanes.iter().sum::<f32>());
        Self {
            error_squares: total(error_squares),
            source_squares: total(source_squares),
            error_times_source: total(error_times_source),
            count: source.len(),
        }
    }

    fn add(&mut self, other: Self) {
        self.error_squares += other.error_squares;
        self.source_squares += other.source_squares;
        self.error_times_source += other.error_times_source;
        self.count += other.count;
    }

    /// The relative error of this part of a tensor. A part that is weaker than the average counts as average.
    fn relative_error(&self, tensor: &Self) -> f64 {
        if self.error_squares == 0.0 {
            return 0.0;
        }
        let average_squares = tensor.source_squares * self.count as f64 / tensor.count as f64;
        let reference = self.source_squares.max(average_squares).max(f64::MIN_POSITIVE);
        // `min` turns NaN into infinity.
        (self.error_squares / reference).sqrt().min(f64::INFINITY)
    }

    /// The same sums, with only a share of the error that is uncorrelated with the source.
    fn with_noise_discounted(&self, noise_share: f64) -> Self {
        let correlated = self.error_times_source.powi(2) / self.source_squares.max(f64::MIN_POSITIVE);
        let noise = self.error_squares - correlated;
        Self { error_squares: correlated + noise * noise_share * noise_share, ..*self }
    }
}

/// The sums of one band.
struct BandSums {
    /// Empty if a row is one value.
    rows: Vec<Sums>,
    blocks: Vec<Sums>,
}

/// The row or block with the largest judged error.
#[derive(Default)]
struct WorstPart {
    index: usize,
    error: f64,
    judged_error: f64,
}

impl WorstPart {
    fn among<'a>(parts: impl Iterator<Item = &'a Sums>, tensor: &Sums, noise_share: f64) -> Self {
        let judged = parts.enumerate().map(|(index, sums)| Self {
            index,
            error: sums.relative_error(tensor),
            judged_error: sums.with_noise_discounted(noise_share).relative_error(tensor),
        });
        judged.max_by(|left, right| left.judged_error.total_cmp(&right.judged_error)).unwrap_or_default()
    }
}

/// Reads tensors of two models. Each pair of weights is the source's, then the candidate's.
pub(super) struct Measure<'a> {
    pub source: &'a RunnableModel<'a>,
    pub candidate: &'a RunnableModel<'a>,
    pub kernels: Kernels,
}

impl Measure<'_> {
    /// Fails if the source is not finite.
    pub fn difference(&self, weights: [&Weight; 2], factors: &Factors) -> Result<Difference, Error> {
        let [source, candidate] = weights;
        if !is_numeric(source) || !is_numeric(candidate) {
            let source_bytes = self.source.model.checkpoint.map(source.data)?;
            let candidate_bytes = self.candidate.model.checkpoint.map(candidate.data)?;
            let whole = if *source_bytes == *candidate_bytes { 0.0 } else { 1.0 };
            return Ok(Difference { whole, ..Difference::default() });
        }
        // A transposed weight can be read only as one band.
        let banded = if candidate.transposed { candidate } else { source };
        let bands: Vec<BandSums> = Vec::from_iter(banded.bands(BAND_BYTES))
            .into_par_iter()
            .map(|rows| self.band_sums(weights, rows, factors))
            .collect::<Result<_, _>>()?;
        let blocks = || bands.iter().flat_map(|band| &band.blocks);
        let mut total = Sums::default();
        for &block in blocks() {
            total.add(block);
        }
        if !total.source_squares.is_finite() {
            let problem = "has a NaN, infinite or enormous value. Download or export the checkpoint again";
            return Err(self.source.model.fault(source, problem).into());
        }

        let row_noise_share = if candidate.is_quantized() { NOISE_SHARE } else { 1.0 };
        let row = WorstPart::among(bands.iter().flat_map(|band| &band.rows), &total, row_noise_share);
        let block = WorstPart::among(blocks(), &total, 1.0);
        let row_is_worse = row.judged_error > block.error;
        let [_, columns] = source.matrix();
        let blocks_across = columns.div_ceil(BLOCK);
        let place = if source.spec.shape.len() != 2 {
            format!("the {BLOCK} values from {} on", block.index * BLOCK)
        } else if row_is_worse {
            format!("row {}", row.index)
        } else {
            let first_row = block.index / blocks_across * BLOCK;
            let first_column = block.index % blocks_across * BLOCK;
            format!("the block at row {first_row}, column {first_column}")
        };
        Ok(Difference {
            whole: total.relative_error(&total),
            part: if row_is_worse { row.error } else { block.error },
            judged_part: row.judged_error.max(block.error),
            place,
        })
    }

    fn band_sums(&self, weights: [&Weight; 2], rows: Range<usize>, factors: &Factors) -> Result<BandSums, Error> {
        let [_, columns] = weights[0].matrix();
        let first_row = rows.start;
        let blocks_across = columns.div_ceil(BLOCK);
        let mut by_row = Vec::new();
        let mut by_block = vec![Sums::default(); rows.len().div_ceil(BLOCK) * blocks_across];
        let mut rescaled = Vec::new();
        self.each_row(weights, rows, |row, source, stored| {
            let candidate = if factors.is_identity() {
                stored
            } else {
                rescaled.clear();
                rescaled.extend(stored.iter().enumerate().map(|(column, value)| value * factors.at(row, column)));
                &rescaled
            };
            let mut row_sums = Sums::default();
            let blocks = &mut by_block[(row - first_row) / BLOCK * blocks_across..];
            for ((source_run, candidate_run), block) in source.chunks(BLOCK).zip(candidate.chunks(BLOCK)).zip(blocks) {
                let sums = Sums::of(source_run, candidate_run);
                block.add(sums);
                row_sums.add(sums);
            }
            if columns > 1 {
                by_row.push(row_sums);
            }
        })?;
        Ok(BandSums { rows: by_row, blocks: by_block })
    }

    /// Gives `visit` each row's number and its values in the source and in the candidate, in order.
    pub fn each_row(
        &self,
        [source, candidate]: [&Weight; 2],
        rows: Range<usize>,
        mut visit: impl FnMut(usize, &[f32], &[f32]),
    ) -> Result<(), Error> {
        let source_band = self.source.model.unchecked_band(source, rows.clone())?;
        let candidate_band = self.candidate.model.unchecked_band(candidate, rows.clone())?;
        let [_, columns] = source.matrix();
        let mut source_scratch = Scratch::default();
        let mut candidate_scratch = Scratch::default();
        for run in tiles(rows, DECODED_ROWS) {
            let source_rows = source_band.decode(run.clone(), self.kernels, &mut source_scratch).chunks(columns);
            let candidate_rows =
                candidate_band.decode(run.clone(), self.kernels, &mut candidate_scratch).chunks(columns);
            for (row, (source_row, candidate_row)) in run.zip(source_rows.zip(candidate_rows)) {
                visit(row, source_row, candidate_row);
            }
        }
        Ok(())
    }
}

/// Other tensors are compared byte for byte.
fn is_numeric(weight: &Weight) -> bool {
    weight.values() > 0 && (weight.is_quantized() || element_of(weight.dtype).is_some())
}

/// Why a model's own logits are not finite: its first such tensor, if it has one.
pub(crate) fn not_finite(runnable: &RunnableModel, kernels: Kernels) -> Error {
    // Measuring a tensor against itself fails if it is not finite.
    let measure = Measure { source: runnable, candidate: runnable, kernels };
    let weights = runnable.model.weights.par_iter();
    let fault = weights.find_map_first(|weight| measure.difference([weight; 2], &Factors::default()).err());
    let problem = "overflows f32 on this text, though its weights are finite. Check its scales and its config";
    fault.unwrap_or_else(|| Error::input(runnable.model.checkpoint.store.name(), problem))
}
