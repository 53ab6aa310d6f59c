//! Sums of squares and products over a tensor's rows, blocks and groups.

use narrowcast_codec::{FP8_BLOCK as BLOCK, MX_GROUP as GROUP};

use super::read::Row;

/// Errors are summed in this many lanes, which the compiler can vectorize.
const LANES: usize = 8;
/// A group with less than this share of its row's mean square counts as having that much.
const WEAK_GROUP: f64 = 0.5;
/// A group is far off if so much of it is lost or added. A group of zeros has 1, and so has a doubled one.
const FAR_OFF: f64 = 0.85;

/// Sums over some values.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Sums {
    pub error_squares: f64,
    pub source_squares: f64,
    pub error_times_source: f64,
    pub count: usize,
}

impl Sums {
    #[inline(always)]
    pub fn of(source: &[f32], candidate: &[f32]) -> Self {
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

    /// Adds other sums, whose values count with a weight.
    pub fn add(&mut self, other: &Self, weight: f64) {
        self.error_squares += weight * other.error_squares;
        self.source_squares += weight * other.source_squares;
        self.error_times_source += weight * other.error_times_source;
        self.count += other.count;
    }

    /// By what share the values have grown, as a least-squares fit has it.
    pub fn gain(&self) -> f64 {
        self.error_times_source / self.source_squares.max(f64::MIN_POSITIVE)
    }

    /// The relative error of this part of a tensor. A part that is weaker than the average counts as average.
    pub fn relative_error(&self, tensor: &Self) -> f64 {
        if self.error_squares == 0.0 {
            return 0.0;
        }
        let average_squares = tensor.source_squares * self.count as f64 / tensor.count as f64;
        let reference = self.source_squares.max(average_squares).max(f64::MIN_POSITIVE);
        // `min` turns NaN into infinity.
        (self.error_squares / reference).sqrt().min(f64::INFINITY)
    }

    /// The same sums, with only a share of the error that is uncorrelated with the source.
    pub fn with_noise_discounted(&self, noise_share: f64) -> Self {
        let correlated = self.error_times_source * self.gain();
        let noise = self.error_squares - correlated;
        Self { error_squares: correlated + noise * noise_share * noise_share, ..*self }
    }
}

/// The group of a row that is furthest off by one measure.
#[derive(Clone, Copy, Default)]
pub(super) struct WorstGroup {
    pub first_column: usize,
    /// The square of its relative error.
    pub square: f64,
}

impl WorstGroup {
    fn note(&mut self, first_column: usize, square: f64) {
        if square > self.square {
            *self = Self { first_column, square };
        }
    }
}

#[derive(Clone, Default)]
pub(super) struct RowSums {
    pub candidate: Sums,
    pub baseline: Sums,
    /// The sum of squares of the candidate's differences from the baseline.
    pub apart_squares: f64,
    /// How many of its values are in groups that equal the baseline's.
    pub plain_values: usize,
    /// By the error beyond the baseline's.
    pub worst_excess: WorstGroup,
    /// By the error that follows the source's values, as it does where they were scaled or lost.
    pub worst_gain: WorstGroup,
    /// How many groups are far off by that measure.
    pub far_groups: usize,
    /// The first column of a group that is all zeros, and is not weak in the source.
    pub lost_group: Option<usize>,
}

impl RowSums {
    /// Also adds the row to the sums of the blocks that it crosses.
    pub fn of(row: &Row, blocks: &mut [Sums]) -> Self {
        pulp::Arch::new().dispatch(
            #[inline(always)]
            || Self::sum(row, blocks),
        )
    }

    #[inline(always)]
    fn sum(row: &Row, blocks: &mut [Sums]) -> Self {
        let Row { source, candidate, .. } = *row;
        let mut sums = Self::default();
        let Some(baseline) = row.baseline else {
            for ((source_run, candidate_run), block) in source.chunks(BLOCK).zip(candidate.chunks(BLOCK)).zip(blocks) {
                let run = Sums::of(source_run, candidate_run);
                block.add(&run, 1.0);
                sums.candidate.add(&run, 1.0);
            }
            return Self { baseline: sums.candidate, plain_values: source.len(), ..sums };
        };
        sums.baseline = Sums::of(source, baseline);
        sums.apart_squares = Sums::of(baseline, candidate).error_squares;
        let weak_squares =
            WEAK_GROUP * sums.baseline.source_squares * GROUP.min(source.len()) as f64 / source.len() as f64;
        for first in (0..source.len()).step_by(GROUP) {
            let columns = first..source.len().min(first + GROUP);
            let [source_group, candidate_group, baseline_group] =
                [source, candidate, baseline].map(|values| &values[columns.clone()]);
            let group = Sums::of(source_group, candidate_group);
            blocks[first / BLOCK].add(&group, 1.0);
            sums.candidate.add(&group, 1.0);
            if candidate_group == baseline_group {
                sums.plain_values += columns.len();
                continue;
            }
            let reference = group.source_squares.max(weak_squares).max(f64::MIN_POSITIVE);
            let gain_square = group.error_times_source * group.gain() / reference;
            sums.worst_gain.note(first, gain_square);
            if gain_square > FAR_OFF * FAR_OFF {
                sums.far_groups += 1;
                if candidate_group.iter().all(|&value| value == 0.0) {
                    sums.lost_group.get_or_insert(first);
                }
            }
            if group.error_squares > sums.worst_excess.square * reference {
                let excess = group.error_squares - Sums::of(source_group, baseline_group).error_squares;
                sums.worst_excess.note(first, excess / reference);
            }
        }
        sums
    }
}
