//! Collects a weight's codes and scales, and measures them against the source.

use std::ops::Range;

use narrowcast_codec::{Format, Loss, Rounding, ScaleRule};
use narrowcast_weights::{Band, Error, Scratch, StashedWeight, Weight};
use rayon::prelude::*;

use super::limits;
use super::task::SmoothedWeight;
use crate::CalibrationSetup;
use crate::smoothing::{Rescaling, reciprocals};

/// Errors are summed in this many lanes, which the compiler can vectorize.
const SUMMED_LANES: usize = 128;
/// About how much of a weight is rounded to nearest at once.
const BAND_BYTES: usize = 1 << 20;

pub(super) struct Collector<'a> {
    setup: &'a CalibrationSetup<'a>,
    weight: &'a Weight,
    format: Format,
    rule: ScaleRule,
    rescaling: Rescaling<'a>,
    codes: Vec<u8>,
    scales: Vec<u8>,
    /// The loss of each row so far, with the smoothing undone.
    row_losses: Vec<Loss>,
}

impl<'a> Collector<'a> {
    pub fn new(setup: &'a CalibrationSetup<'a>, matrix: SmoothedWeight<'a>, rounding: Rounding) -> Self {
        let SmoothedWeight { weight, rescaling } = matrix;
        let Rounding { format, rule } = rounding;
        let [rows, columns] = weight.matrix();
        let codes = Vec::with_capacity(format.code_bytes(rows, columns));
        Self { setup, weight, format, rule, rescaling, codes, scales: Vec::new(), row_losses: Vec::new() }
    }

    /// Takes GPTQ's codes for the next rows, with their scales as `[row, group]`.
    pub fn add_codes(&mut self, source: &Band, rows: Range<usize>, codes: Vec<u8>, scales: &[f32]) {
        let scale_type = self.format.encoded_scale_type();
        let groups_per_row = scales.len() / rows.len();
        let [group_height, _] = self.format.group_shape(1);
        let mut scale_bytes = Vec::new();
        // The rows of one block have the same scales, which are stored once.
        for &scale in scales.chunks(groups_per_row).step_by(group_height).flatten() {
            scale_type.write(scale, &mut scale_bytes);
        }
        self.add_band(source, &Band::encoded(self.weight, self.format, rows, [codes, scale_bytes]));
    }

    /// Rounds the whole smoothed weight to nearest.
    pub fn round_to_nearest(mut self) -> Result<StashedWeight, Error> {
        let model = self.setup.runnable.model;
        let kernels = self.setup.kernels;
        let [_, columns] = self.weight.matrix();
        for rows in self.weight.bands(BAND_BYTES) {
            let source = model.band(self.weight, rows.clone())?;
            let mut values = source.values(kernels);
            for (row, row_values) in rows.clone().zip(values.chunks_mut(columns)) {
                self.rescaling.apply(row, row_values);
            }
            let rounded =
                Band::of_values(self.weight, rows, values).rounded(self.weight, (self.format, self.rule), kernels);
            self.add_band(&source, &rounded.map_err(|_| model.not_finite(self.weight))?);
        }
        Ok(self.finish())
    }

    fn add_band(&mut self, source: &Band, quantized: &Band) {
        self.row_losses.extend(self.measure_rows(source, quantized));
        self.codes.extend(quantized.data());
        self.scales.extend(quantized.scale_bytes());
    }

    /// The loss of each row of a band, with the smoothing undone.
    fn measure_rows(&self, source: &Band, quantized: &Band) -> Vec<Loss> {
        let kernels = self.setup.kernels;
        let [_, width] = self.weight.matrix();
        let undo = Rescaling { rows: &reciprocals(self.rescaling.rows), columns: &reciprocals(self.rescaling.columns) };
        let measure_strip = |[source_scratch, quantized_scratch]: &mut [Scratch; 2], strip: Range<usize>| {
            let source_rows = source.decode(strip.clone(), kernels, source_scratch).chunks(width);
            let quantized_rows = quantized.decode(strip.clone(), kernels, quantized_scratch).chunks(width);
            let mut unsmoothed = vec![0.0; width];
            let mut losses = Vec::with_capacity(strip.len());
            for (row, (source_row, quantized_row)) in strip.zip(source_rows.zip(quantized_rows)) {
                unsmoothed.copy_from_slice(quantized_row);
                undo.apply(row, &mut unsmoothed);
                losses.push(row_loss(source_row, &unsmoothed));
            }
            losses
        };
        let strips = Vec::from_iter(quantized.strips());
        let by_strip: Vec<_> = strips.into_par_iter().map_init(Default::default, measure_strip).collect();
        by_strip.concat()
    }

    /// Whether the whole and each row stay clear of the default limits of verification.
    pub fn is_near_source(&self) -> bool {
        let total = self.total_loss();
        let limit = limits::of(self.format).furthest_result;
        let row_limit = limits::ROW_ALLOWANCE * limit;
        // As in verification, a row that is weaker than the average counts as average.
        let average_energy = total.energy / self.row_losses.len() as f64;
        let row_is_near = |row: &Loss| row.error <= row_limit.powi(2) * row.energy.max(average_energy);
        total.error <= limit.powi(2) * total.energy && self.row_losses.iter().all(row_is_near)
    }

    pub fn finish(self) -> StashedWeight {
        StashedWeight { format: Some(self.format), loss: self.total_loss(), data: self.codes, scales: self.scales }
    }

    fn total_loss(&self) -> Loss {
        let mut total = Loss::default();
        for &row in &self.row_losses {
            total += row;
        }
        total
    }
}

fn row_loss(source: &[f32], rounded: &[f32]) -> Loss {
    let mut errors = [0f32; SUMMED_LANES];
    let mut energies = [0f32; SUMMED_LANES];
    let mut changed = 0u32;
    for (source_run, rounded_run) in source.chunks(SUMMED_LANES).zip(rounded.chunks(SUMMED_LANES)) {
        let lanes = errors.iter_mut().zip(&mut energies);
        for (((error, energy), before), after) in lanes.zip(source_run).zip(rounded_run) {
            *error += (before - after) * (before - after);
            *energy += before * before;
            changed += u32::from(before != after);
        }
    }
    Loss {
        error: errors.iter().sum::<f32>().into(),
        energy: energies.iter().sum::<f32>().into(),
        changed: changed.into(),
    }
}
