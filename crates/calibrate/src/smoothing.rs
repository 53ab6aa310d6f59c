//! Per-channel smoothing scales, and the tensors that they rewrite without quantizing them.
//!
//! A smoothing scale multiplies an input column of some matrices, the consumers, and divides the same channel of the
//! norm or matrix before them, the producer. The unquantized model then computes the same function.

use std::ops::Range;

use narrowcast_checkpoint::element_of;
use narrowcast_codec::{Element, Loss, MX_GROUP};
use narrowcast_weights::{Error, Scratch, StashedWeight, Weight};

use crate::CalibrationSetup;

/// No channel grows or shrinks by more than this.
const LARGEST_SCALE: f32 = 8.0;
/// A scale grows as this root of its input's variance.
const VARIANCE_ROOT: f32 = 8.0;
/// A scale shrinks as this root of its column's sum of squares.
const WEIGHT_ROOT: f32 = 4.0;
/// Scales that go into a matrix's rows are coarse, so that a verifier can tell them from rounding noise.
const STEPS_PER_OCTAVE: f32 = 4.0;
/// The scale that a norm's stored weight achieves, over the intended one. Outside this, the channel is not smoothed.
const ACCEPTED_RATIOS: Range<f32> = 0.8..1.25;

/// What multiplies a weight's rows and columns. Empty means ones.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rescaling<'a> {
    pub rows: &'a [f32],
    pub columns: &'a [f32],
}

impl Rescaling<'_> {
    /// Applies it to one row.
    pub fn apply(&self, row: usize, values: &mut [f32]) {
        for (value, factor) in values.iter_mut().zip(self.columns) {
            *value *= factor;
        }
        if let Some(factor) = self.rows.get(row) {
            for value in values {
                *value *= factor;
            }
        }
    }
}

pub(crate) fn reciprocals(values: &[f32]) -> Vec<f32> {
    values.iter().map(|value| value.recip()).collect()
}

/// A smoothing scale for each of a producer's channels. Columns whose input varies much, or whose weights are small,
/// get more of their group's range.
///
/// The slices have an entry for each column of the consumers: the variance of its input, the sum of squares of its
/// weights, and the producer's channel that feeds it.
pub(crate) fn choose_scales(
    input_variances: &[f32],
    column_squares: &[f32],
    channels: &[usize],
    channel_count: usize,
) -> Vec<f32> {
    let log_scales: Vec<f32> = input_variances
        .iter()
        .zip(column_squares)
        .map(|(variance, squares)| variance.log2() / VARIANCE_ROOT - squares.log2() / WEIGHT_ROOT)
        .collect();

    // Only ratios within a quantization group matter, so each group is centred. A channel that feeds several columns
    // takes their mean.
    let mut log_sums = vec![0.0f32; channel_count];
    let mut column_counts = vec![0.0f32; channel_count];
    for (group, group_channels) in log_scales.chunks(MX_GROUP).zip(channels.chunks(MX_GROUP)) {
        let live = || group.iter().zip(group_channels).filter(|(log_scale, _)| log_scale.is_finite());
        let group_mean = live().map(|(log_scale, _)| log_scale).sum::<f32>() / live().count() as f32;
        for (log_scale, &channel) in live() {
            log_sums[channel] = log_sums[channel] + log_scale - group_mean;
            column_counts[channel] += 1.0;
        }
    }
    let mean_logs = log_sums.iter().zip(column_counts).map(|(sum, count)| sum / count.max(1.0));
    mean_logs.map(|mean_log| mean_log.exp2().clamp(LARGEST_SCALE.recip(), LARGEST_SCALE)).collect()
}

/// Rounds a scale to the nearest of the [`STEPS_PER_OCTAVE`].
pub(crate) fn coarsen(scale: f32) -> f32 {
    ((STEPS_PER_OCTAVE * scale.log2()).round() / STEPS_PER_OCTAVE).exp2()
}

/// Divides the output of a norm, which multiplies by `offset + weight`, by `scales`. Those become the ratios that the
/// stored weights really achieve.
pub(crate) fn merge_into_norm(
    setup: &CalibrationSetup,
    norm: &Weight,
    offset: f32,
    scales: &mut [f32],
) -> Result<(), Error> {
    let element = float_type(norm);
    let mut data = Vec::new();
    let mut loss = Loss::default();
    for (value, scale) in values_of(setup, norm)?.into_iter().zip(scales) {
        let divided = element.write((offset + value) / *scale - offset, &mut Vec::new());
        let achieved = (offset + value) / (offset + divided);
        // Near zero, the stored type may have no such value.
        let is_accepted = ACCEPTED_RATIOS.contains(&(achieved / *scale));
        *scale = if is_accepted { achieved } else { 1.0 };
        let stored = element.write(if is_accepted { divided } else { value }, &mut data);
        loss.changed += u64::from(stored != value);
    }
    setup.stash.put(norm, &StashedWeight { format: None, data, scales: Vec::new(), loss })
}

/// Rescales a router, a gate or a bias, with one rounding to its own type.
pub(crate) fn rescale_floats(setup: &CalibrationSetup, weight: &Weight, rescaling: Rescaling) -> Result<(), Error> {
    let element = float_type(weight);
    let [_, columns] = weight.matrix();
    let mut data = Vec::new();
    let mut loss = Loss::default();
    for (row, source) in values_of(setup, weight)?.chunks(columns).enumerate() {
        let mut factors = vec![1.0; source.len()];
        rescaling.apply(row, &mut factors);
        for (&value, factor) in source.iter().zip(factors) {
            let stored = element.write(value * factor, &mut data);
            loss += Loss {
                error: f64::from(stored / factor - value).powi(2),
                energy: f64::from(value).powi(2),
                changed: u64::from(stored != value),
            };
        }
    }
    setup.stash.put(weight, &StashedWeight { format: None, data, scales: Vec::new(), loss })
}

fn float_type(weight: &Weight) -> Element {
    element_of(weight.dtype).expect("only floats are rescalable")
}

fn values_of(setup: &CalibrationSetup, weight: &Weight) -> Result<Vec<f32>, Error> {
    let [rows, _] = weight.matrix();
    let band = setup.runnable.model.band(weight, 0..rows)?;
    Ok(band.decode(0..rows, setup.kernels, &mut Scratch::default()).to_vec())
}
