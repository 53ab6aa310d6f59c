//! The factors of a fold, and the tensors that it rewrites without quantizing them.

use narrowcast_checkpoint::element_of;
use narrowcast_codec::{Loss, MX_GROUP};
use narrowcast_weights::{Error, Scratch, StashedWeight, Weight};

use crate::CalibrationSetup;

/// No channel grows or shrinks by more than this.
const LARGEST_FACTOR: f32 = 8.0;

/// What multiplies a weight's rows and columns. Empty means ones.
#[derive(Clone, Copy, Default)]
pub(crate) struct Rescaling<'a> {
    pub rows: &'a [f32],
    pub columns: &'a [f32],
}

impl Rescaling<'_> {
    /// Applies it to one row.
    pub fn apply(&self, row: usize, values: &mut [f32]) {
        values.iter_mut().zip(self.columns).for_each(|(value, factor)| *value *= factor);
        if let Some(factor) = self.rows.get(row) {
            values.iter_mut().for_each(|value| *value *= factor);
        }
    }

    pub fn inverse(&self) -> [Vec<f32>; 2] {
        [self.rows, self.columns].map(reciprocals)
    }
}

pub(crate) fn reciprocals(factors: &[f32]) -> Vec<f32> {
    factors.iter().map(|factor| factor.recip()).collect()
}

/// A factor for each of a producer's channels. Columns that matter, or that are small, get more of their group's range.
///
/// For each column of the consumers, `needs` is the variance of its input and `squares` the sum of squares of its weights.
pub(crate) fn factors(needs: &[f32], squares: &[f32], channels: &[usize], count: usize) -> Vec<f32> {
    let logarithms =
        Vec::from_iter(needs.iter().zip(squares).map(|(need, squares)| need.log2() / 8.0 - squares.log2() / 4.0));
    let mut sums = vec![(0.0, 0.0); count];
    for (group, channels) in logarithms.chunks(MX_GROUP).zip(channels.chunks(MX_GROUP)) {
        let live = || group.iter().zip(channels).filter(|(logarithm, _)| logarithm.is_finite());
        let mean = live().map(|(logarithm, _)| logarithm).sum::<f32>() / live().count() as f32;
        for (logarithm, &channel) in live() {
            sums[channel] = (sums[channel].0 + logarithm - mean, sums[channel].1 + 1.0);
        }
    }
    let factor =
        |(sum, columns): (f32, f32)| (sum / columns.max(1.0)).exp2().clamp(LARGEST_FACTOR.recip(), LARGEST_FACTOR);
    sums.into_iter().map(factor).collect()
}

/// The nearest quarter of an octave. A verifier must tell a matrix's row factors from its rounding noise.
pub(crate) fn coarse(factor: f32) -> f32 {
    ((4.0 * factor.log2()).round() / 4.0).exp2()
}

/// Divides a norm's output by `factors`, which become the ratios that its stored weights really have.
pub(crate) fn divide_norm(
    setup: &CalibrationSetup,
    norm: &Weight,
    offset: f32,
    factors: &mut [f32],
) -> Result<(), Error> {
    let element = element_of(norm.dtype).expect("only floats are foldable");
    let mut data = Vec::new();
    let mut loss = Loss::default();
    for (value, factor) in values_of(setup, norm)?.into_iter().zip(factors) {
        let divided = element.write((offset + value) / *factor - offset, &mut Vec::new());
        let ratio = (offset + value) / (offset + divided);
        // Near zero, the stored type may have no such value.
        let is_near = (0.8..1.25).contains(&(ratio / *factor));
        *factor = if is_near { ratio } else { 1.0 };
        loss.changed += u64::from(element.write(if is_near { divided } else { value }, &mut data) != value);
    }
    setup.stash.put(norm, &StashedWeight { format: None, data, scales: Vec::new(), loss })
}

/// Rescales a router, a gate or a bias, with one rounding to its own type.
pub(crate) fn rescale_floats(setup: &CalibrationSetup, weight: &Weight, rescaling: Rescaling) -> Result<(), Error> {
    let element = element_of(weight.dtype).expect("only floats are foldable");
    let mut data = Vec::new();
    let mut loss = Loss::default();
    for (row, source) in values_of(setup, weight)?.chunks(weight.matrix()[1]).enumerate() {
        let mut factors = vec![1.0; source.len()];
        rescaling.apply(row, &mut factors);
        for (&value, factor) in source.iter().zip(factors) {
            let stored = element.write(value * factor, &mut data);
            let [error, energy] = [stored / factor - value, value].map(|part| f64::from(part).powi(2));
            loss += Loss { error, energy, changed: u64::from(stored != value) };
        }
    }
    setup.stash.put(weight, &StashedWeight { format: None, data, scales: Vec::new(), loss })
}

fn values_of(setup: &CalibrationSetup, weight: &Weight) -> Result<Vec<f32>, Error> {
    let rows = 0..weight.matrix()[0];
    Ok(setup.runnable.model.band(weight, rows.clone())?.decode(rows, setup.kernels, &mut Scratch::default()).to_vec())
}
