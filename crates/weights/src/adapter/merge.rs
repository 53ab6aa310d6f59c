//! The rows of a weight with its adapters merged, in f32. Sums have one order, so every CPU gives the same bits.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use narrowcast_codec::Kernels;

use super::view::View;
use crate::band::ReadSpan;
use crate::{Error, Model, Weight};

/// So many columns' sums stay in registers while the ranks pass.
const TILE_COLUMNS: usize = 64;
/// About how much of a weight is merged at once to find the norms of its columns.
const NORM_BAND_BYTES: usize = 4 << 20;

/// What adapters do to one weight.
#[derive(Clone, Debug)]
pub struct Merge {
    /// The weight as the checkpoint has it.
    pub(crate) stored: Weight,
    /// What takes its place before the first step.
    replacement: Option<View>,
    steps: Vec<Step>,
}

#[derive(Clone, Debug)]
pub(super) enum Step {
    /// Adds `scale * left * right`.
    AddProduct { left: View, right: View, scale: f32 },
    /// Adds a multiple of some values.
    Add { values: View, scale: f32 },
    /// Puts the rows of `values` in the place of those with these numbers.
    ReplaceRows { rows: Arc<[usize]>, values: View },
    /// Gives each row its norm, as DoRA does in a linear layer.
    SetRowNorms(View),
    /// Gives each column its norm, as DoRA does in an embedding. The factors are found once, since they need every row.
    SetColumnNorms { norms: View, factors: Arc<Mutex<Vec<f32>>> },
}

impl Weight {
    /// Adds a step after all that it has.
    pub(super) fn add_step(&mut self, step: Step) {
        self.merge_mut().steps.push(step);
    }

    /// Gives it other values, and keeps its type.
    pub(super) fn replace(&mut self, values: View) {
        let merge = self.merge_mut();
        merge.replacement = Some(values);
        merge.steps.clear();
    }

    fn merge_mut(&mut self) -> &mut Merge {
        if self.merge.is_none() {
            let stored = self.clone();
            *self = Self::unquantized(stored.spec.clone(), stored.source, stored.unquantized_dtype(), stored.data);
            self.merge = Some(Arc::new(Merge { stored, replacement: None, steps: Vec::new() }));
        }
        Arc::make_mut(self.merge.as_mut().expect("it has just been given one"))
    }
}

impl Merge {
    /// The most memory that merging so many rows of so many columns takes, beside the stored rows.
    pub fn memory(&self, rows: usize, columns: usize) -> usize {
        let of_step = |step: &Step| match step {
            Step::AddProduct { left, right, .. } => left.memory(rows) + right.memory(left.columns),
            Step::Add { values, .. } | Step::ReplaceRows { values, .. } | Step::SetRowNorms(values) => {
                values.memory(rows)
            }
            Step::SetColumnNorms { .. } => 2 * NORM_BAND_BYTES,
        };
        let merged = rows * columns * size_of::<f32>();
        let start = match &self.replacement {
            Some(values) => values.memory(rows),
            None if self.stored.transposed => 2 * merged + self.stored.data.len,
            None => merged,
        };
        start + self.steps.iter().map(of_step).max().unwrap_or(0)
    }

    /// Some rows of its weight, row-major.
    pub(crate) fn values(
        &self,
        model: &Model,
        weight: &Weight,
        rows: Range<usize>,
        read: ReadSpan,
    ) -> Result<Vec<f32>, Error> {
        Reading { merge: self, model, weight, read }.after(self.steps.len(), rows)
    }
}

struct Reading<'a> {
    merge: &'a Merge,
    model: &'a Model<'a>,
    weight: &'a Weight,
    read: ReadSpan<'a>,
}

impl Reading<'_> {
    /// Some rows, after the first `steps` steps.
    fn after(&self, steps: usize, rows: Range<usize>) -> Result<Vec<f32>, Error> {
        let mut values = match &self.merge.replacement {
            Some(replacement) => self.rows_of(replacement, rows.clone())?,
            None => self.model.read_band(&self.merge.stored, rows.clone(), self.read)?.values(Kernels::best()),
        };
        for step in 0..steps {
            self.apply(step, rows.clone(), &mut values)?;
        }
        Ok(values)
    }

    fn rows_of(&self, view: &View, rows: Range<usize>) -> Result<Vec<f32>, Error> {
        view.read(&self.model.checkpoint, rows, self.read)
    }

    fn apply(&self, step: usize, rows: Range<usize>, values: &mut [f32]) -> Result<(), Error> {
        let [_, columns] = self.weight.matrix();
        match &self.merge.steps[step] {
            Step::AddProduct { left, right, scale } => {
                let left_values = self.rows_of(left, rows)?;
                let right_values = self.rows_of(right, 0..left.columns)?;
                pulp::Arch::new().dispatch(
                    #[inline(always)]
                    || add_product(values, columns, &left_values, &right_values, *scale),
                );
            }
            Step::Add { values: addend, scale } => {
                for (value, added) in values.iter_mut().zip(self.rows_of(addend, rows)?) {
                    *value += scale * added;
                }
            }
            Step::ReplaceRows { rows: numbers, values: replacements } => {
                for (index, number) in numbers.iter().enumerate().filter(|(_, number)| rows.contains(number)) {
                    let replacement = self.rows_of(replacements, index..index + 1)?;
                    values[(number - rows.start) * columns..][..columns].copy_from_slice(&replacement);
                }
            }
            Step::SetRowNorms(norms) => {
                for (row, norm) in values.chunks_mut(columns).zip(self.rows_of(norms, rows)?) {
                    let factor = factor_to_norm(norm, row.iter().map(|&value| f64::from(value).powi(2)).sum());
                    row.iter_mut().for_each(|value| *value *= factor);
                }
            }
            Step::SetColumnNorms { norms, factors } => {
                let mut factors = factors.lock().expect("nothing panics under this lock");
                if factors.is_empty() {
                    *factors = self.column_factors(step, norms)?;
                }
                for row in values.chunks_mut(columns) {
                    row.iter_mut().zip(factors.iter()).for_each(|(value, factor)| *value *= factor);
                }
            }
        }
        Ok(())
    }

    /// What gives each column its norm, as the weight is before a step.
    fn column_factors(&self, step: usize, norms: &View) -> Result<Vec<f32>, Error> {
        let [_, columns] = self.weight.matrix();
        let mut squares = vec![0.0; columns];
        for rows in self.weight.bands(NORM_BAND_BYTES) {
            for row in self.after(step, rows)?.chunks(columns) {
                squares.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value).powi(2));
            }
        }
        Ok(self
            .rows_of(norms, 0..columns)?
            .into_iter()
            .zip(squares)
            .map(|(norm, sum)| factor_to_norm(norm, sum))
            .collect())
    }
}

/// Zeros have no direction, and stay as they are.
fn factor_to_norm(norm: f32, sum_of_squares: f64) -> f32 {
    if sum_of_squares == 0.0 { 1.0 } else { (f64::from(norm) / sum_of_squares.sqrt()) as f32 }
}

/// Adds `scale * left * right` to `values`. All three are row-major.
#[inline(always)]
fn add_product(values: &mut [f32], columns: usize, left: &[f32], right: &[f32], scale: f32) {
    let rank = right.len() / columns;
    let mut tile = vec![[0.0; TILE_COLUMNS]; rank];
    for first in (0..columns).step_by(TILE_COLUMNS) {
        let width = TILE_COLUMNS.min(columns - first);
        for (packed, right_row) in tile.iter_mut().zip(right.chunks(columns)) {
            packed[..width].copy_from_slice(&right_row[first..][..width]);
        }
        for (row, left_row) in values.chunks_mut(columns).zip(left.chunks(rank)) {
            let mut sums = [0.0; TILE_COLUMNS];
            for (factor, packed) in left_row.iter().zip(&tile) {
                for column in 0..TILE_COLUMNS {
                    sums[column] += factor * packed[column];
                }
            }
            for (value, sum) in row[first..][..width].iter_mut().zip(sums) {
                *value += scale * sum;
            }
        }
    }
}
