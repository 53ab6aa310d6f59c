//! Reads the rows of a tensor in the source, in the candidate, and plainly rounded.

use std::ops::Range;

use narrowcast_checkpoint::element_of;
use narrowcast_codec::{FP8_BLOCK as BLOCK, Kernels};
use narrowcast_compute::tiles;
use narrowcast_decoder::RunnableModel;
use narrowcast_weights::{Scratch, Weight};
use rayon::prelude::*;

use crate::Error;
use crate::baseline::PlainRounding;

/// About how much of a tensor is read at once.
const BAND_BYTES: usize = 1 << 20;
/// How many rows of a band are decoded at once.
const DECODED_ROWS: usize = 32;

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

    /// Applies them to whole rows, from `first_row` on.
    fn apply(&self, values: &mut [f32], first_row: usize, columns: usize) {
        for (row, row_values) in (first_row..).zip(values.chunks_mut(columns)) {
            let of_row = self.rows.get(row).unwrap_or(&1.0);
            for (column, value) in row_values.iter_mut().enumerate() {
                *value *= of_row * self.columns.get(column).unwrap_or(&1.0);
            }
        }
    }
}

/// A row of a matrix, or a run of any other tensor's values.
pub(super) struct Row<'a> {
    /// The number of the row, or of the run's first value.
    pub first: usize,
    pub source: &'a [f32],
    /// With its factors applied.
    pub candidate: &'a [f32],
    /// `None` where the candidate is plain rounding, bit for bit.
    pub baseline: Option<&'a [f32]>,
}

/// Reads tensors of two models. Each pair of weights is the source's, then the candidate's.
pub(super) struct Measure<'a> {
    pub source: &'a RunnableModel<'a>,
    pub candidate: &'a RunnableModel<'a>,
    pub kernels: Kernels,
    /// The user's limit on a tensor's relative error.
    pub limit: Option<f64>,
}

/// The bands in which a pair is read. A transposed weight can be read only as one.
pub(super) fn bands([source, candidate]: [&Weight; 2]) -> Vec<Range<usize>> {
    if candidate.transposed { candidate } else { source }.bands(BAND_BYTES).collect()
}

impl Measure<'_> {
    /// Gives `visit` each row of one of the [`bands`], in order.
    pub fn each_row(
        &self,
        weights: [&Weight; 2],
        rows: Range<usize>,
        factors: &Factors,
        mut visit: impl FnMut(Row),
    ) -> Result<(), Error> {
        let [source, candidate] = weights;
        let source_band = self.source.model.unchecked_band(source, rows.clone())?;
        let candidate_band = self.candidate.model.unchecked_band(candidate, rows.clone())?;
        let rounded = PlainRounding::like(weights, [&source_band, &candidate_band], self.kernels);
        let baseline_band = rounded.as_ref().unwrap_or(&source_band);
        let is_plain = factors.is_identity() && baseline_band.is_same_as(&candidate_band);

        let [_, columns] = source.matrix();
        let rows_in_run = if columns == 1 { BLOCK } else { 1 };
        let [mut source_scratch, mut candidate_scratch, mut baseline_scratch] = [(); 3].map(|()| Scratch::default());
        let mut rescaled = Vec::new();
        for tile in tiles(rows, DECODED_ROWS * rows_in_run) {
            let source_values = source_band.decode(tile.clone(), self.kernels, &mut source_scratch);
            let mut candidate_values = candidate_band.decode(tile.clone(), self.kernels, &mut candidate_scratch);
            if !factors.is_identity() {
                candidate_values.clone_into(&mut rescaled);
                factors.apply(&mut rescaled, tile.start, columns);
                candidate_values = &rescaled;
            }
            let baseline_values =
                (!is_plain).then(|| baseline_band.decode(tile.clone(), self.kernels, &mut baseline_scratch));
            for run in tiles(0..source_values.len(), rows_in_run * columns) {
                visit(Row {
                    first: tile.start + run.start / columns,
                    source: &source_values[run.clone()],
                    candidate: &candidate_values[run.clone()],
                    baseline: baseline_values.map(|values| &values[run]),
                });
            }
        }
        Ok(())
    }
}

/// Other tensors are compared byte for byte.
pub(super) fn is_numeric(weight: &Weight) -> bool {
    weight.values() > 0 && (weight.is_quantized() || element_of(weight.dtype).is_some())
}

/// Why a model's own logits are not finite: its first such tensor, if it has one.
pub(crate) fn not_finite(runnable: &RunnableModel, kernels: Kernels) -> Error {
    // Measuring a tensor against itself fails if it is not finite.
    let measure = Measure { source: runnable, candidate: runnable, kernels, limit: None };
    let weights = runnable.model.weights.par_iter();
    let fault = weights.find_map_first(|weight| measure.difference([weight; 2], &Factors::default()).err());
    let problem = "overflows f32 on this text, though its weights are finite. Check its scales and its config";
    fault.unwrap_or_else(|| Error::input(runnable.model.checkpoint.store.name(), problem))
}
