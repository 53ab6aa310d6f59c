//! How far one tensor is from another, and how far plain rounding is: as a whole, and in its worst row, block or group.

use std::ops::Range;

use narrowcast_codec::{FP8_BLOCK as BLOCK, MX_GROUP as GROUP};
use narrowcast_weights::Weight;
use rayon::prelude::*;

use super::Tolerance;
use super::read::{Factors, Measure, bands, is_numeric};
use super::sums::{RowSums, Sums};
use crate::Error;

/// GPTQ can add more noise to a row than the row has weight. Damage scales or replaces the row instead, so in a
/// quantized row, the error that is uncorrelated with the source counts for this much.
const NOISE_SHARE: f64 = 0.25;
/// A row counts as having at most this many times the median row's sum of squares. A few huge rows would otherwise
/// stand for the whole tensor, and hide the rest.
const STRONGEST_ROW: f64 = 16.0;
/// In a calibrated tensor, the groups of a row with less than this share of the median row's sum of squares are not judged.
const WEAK_ROW: f64 = 0.25;
/// Where plain rounding leaves less than this share of its usual error, even a calibration leaves most groups alone.
const NEAR_GRID: f64 = 0.75;

/// Norms of differences, relative to the source's. Infinite where the candidate is not finite.
#[derive(Clone, Debug, Default)]
pub(super) struct Difference {
    /// In the Frobenius norm.
    pub whole: f64,
    /// The sums that the gate judges, in which no row has an undue weight.
    pub judged: Sums,
    /// The same for plain rounding.
    pub baseline: Sums,
    /// The sum of squares of the candidate's differences from plain rounding, weighted likewise.
    pub apart_squares: f64,
    /// The share of its values that are in groups which equal plain rounding's.
    pub plain_share: f64,
    /// Whether most of it is plain rounding, so that the rest is no work of a calibration.
    pub is_plain: bool,
    /// The worst row or block.
    pub part: Part,
    /// The worst group, by the measure that suits `is_plain`.
    pub group: Part,
    /// The share of its groups that are far off.
    pub far_groups: f64,
    /// The place of a group that has become zeros.
    pub lost_group: Option<String>,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Part {
    pub error: f64,
    /// The same with a row's noise discounted, which is what the gate judges.
    pub judged_error: f64,
    /// Which it is, in words.
    pub place: String,
}

/// The sums of one band.
struct BandSums {
    rows: Vec<RowSums>,
    blocks: Vec<Sums>,
}

impl Measure<'_> {
    /// Fails if the source is not finite.
    pub fn difference(&self, weights: [&Weight; 2], factors: &Factors) -> Result<Difference, Error> {
        let [source, candidate] = weights;
        if !is_numeric(source) || !is_numeric(candidate) {
            let source_bytes = self.source.model.checkpoint.map(source.data)?;
            let candidate_bytes = self.candidate.model.checkpoint.map(candidate.data)?;
            let error = if *source_bytes == *candidate_bytes { 0.0 } else { 1.0 };
            let judged = Sums { error_squares: error, source_squares: 1.0, error_times_source: 0.0, count: 1 };
            return Ok(Difference { whole: error, judged, apart_squares: error, ..Difference::default() });
        }
        let bands: Vec<BandSums> = bands(weights)
            .into_par_iter()
            .map(|rows| self.band_sums(weights, rows, factors))
            .collect::<Result<_, _>>()?;
        let rows: Vec<_> = bands.iter().flat_map(|band| &band.rows).collect();
        let mut row_squares: Vec<_> = rows.iter().map(|row| row.candidate.source_squares).collect();
        if !row_squares.iter().all(|squares| squares.is_finite()) {
            let problem = "has a NaN, infinite or enormous value. Download or export the checkpoint again";
            return Err(self.source.model.fault(source, problem).into());
        }
        let (_, &mut median_squares, _) = row_squares.select_nth_unstable_by(rows.len() / 2, f64::total_cmp);
        // A user's limit is on the Frobenius norm as it is.
        let strongest =
            if self.limit.is_none() && median_squares > 0.0 { STRONGEST_ROW * median_squares } else { f64::MAX };

        let mut difference = Difference::default();
        let mut total = Sums::default();
        for row in &rows {
            let weight = (strongest / row.candidate.source_squares).min(1.0);
            total.add(&row.candidate, 1.0);
            difference.judged.add(&row.candidate, weight);
            difference.baseline.add(&row.baseline, weight);
            difference.apart_squares += weight * row.apart_squares;
        }
        difference.whole = total.relative_error(&total);
        difference.plain_share = rows.iter().map(|row| row.plain_values).sum::<usize>() as f64 / total.count as f64;
        let baseline_share =
            difference.baseline.relative_error(&difference.baseline) / Tolerance::of(candidate).usual_error;
        let is_near_grid = candidate.is_quantized() && 0.0 < baseline_share && baseline_share < NEAR_GRID;
        difference.is_plain = difference.plain_share > 0.5 && !is_near_grid;
        let blocks = bands.iter().flat_map(|band| &band.blocks);
        difference.part = worst_part(weights, &rows, blocks, &difference.judged);
        difference.judge_groups(source, &rows, median_squares);
        Ok(difference)
    }

    fn band_sums(&self, weights: [&Weight; 2], rows: Range<usize>, factors: &Factors) -> Result<BandSums, Error> {
        let [_, columns] = weights[0].matrix();
        let first_row = rows.start;
        let blocks_across = columns.div_ceil(BLOCK);
        let mut by_row = Vec::new();
        let mut by_block = vec![Sums::default(); rows.len().div_ceil(BLOCK) * blocks_across];
        self.each_row(weights, rows, factors, |row| {
            by_row.push(RowSums::of(&row, &mut by_block[(row.first - first_row) / BLOCK * blocks_across..]));
        })?;
        Ok(BandSums { rows: by_row, blocks: by_block })
    }
}

fn worst_part<'a>(
    [source, candidate]: [&Weight; 2],
    rows: &[&RowSums],
    blocks: impl Iterator<Item = &'a Sums>,
    tensor: &Sums,
) -> Part {
    let row_noise_share = if candidate.is_quantized() { NOISE_SHARE } else { 1.0 };
    let (row, of_row) = worst_among(rows.iter().map(|row| &row.candidate), tensor, row_noise_share);
    let (block, of_block) = worst_among(blocks, tensor, 1.0);
    let [_, columns] = source.matrix();
    let blocks_across = columns.div_ceil(BLOCK);
    if columns == 1 {
        Part { place: format!("the {BLOCK} values from {} on", block * BLOCK), ..of_block }
    } else if of_row.judged_error > of_block.judged_error {
        Part { place: format!("row {row}"), ..of_row }
    } else {
        let first_row = block / blocks_across * BLOCK;
        let first_column = block % blocks_across * BLOCK;
        Part { place: format!("the block at row {first_row}, column {first_column}"), ..of_block }
    }
}

/// The one with the largest judged error, and its number.
fn worst_among<'a>(parts: impl Iterator<Item = &'a Sums>, tensor: &Sums, noise_share: f64) -> (usize, Part) {
    let judged = parts.map(|sums| Part {
        error: sums.relative_error(tensor),
        judged_error: sums.with_noise_discounted(noise_share).relative_error(tensor),
        place: String::new(),
    });
    judged
        .enumerate()
        .max_by(|(_, left), (_, right)| left.judged_error.total_cmp(&right.judged_error))
        .unwrap_or_default()
}

impl Difference {
    fn judge_groups(&mut self, source: &Weight, rows: &[&RowSums], median_squares: f64) {
        let place = |row: usize, first_column: usize| match source.matrix() {
            [_, 1] => format!("the {GROUP} values from {} on", row * BLOCK + first_column),
            _ => format!("the {GROUP} values of row {row} from column {first_column} on"),
        };
        let is_plain = self.is_plain;
        let is_judged = |row: &RowSums| is_plain || row.candidate.source_squares >= WEAK_ROW * median_squares;
        let judged = || rows.iter().enumerate().filter(|(_, row)| is_judged(row));
        let worst_of_rows =
            judged().map(|(number, row)| (number, if is_plain { row.worst_excess } else { row.worst_gain }));
        if let Some((row, worst)) = worst_of_rows.max_by(|(_, left), (_, right)| left.square.total_cmp(&right.square)) {
            let error = worst.square.sqrt();
            self.group = Part { error, judged_error: error, place: place(row, worst.first_column) };
        }
        let far_groups: usize = judged().map(|(_, row)| row.far_groups).sum();
        self.far_groups = far_groups as f64 / source.values().div_ceil(GROUP) as f64;
        self.lost_group = judged().find_map(|(number, row)| Some(place(number, row.lost_group?)));
    }
}
