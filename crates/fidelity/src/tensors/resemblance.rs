//! How the candidate's tensors, taken together, resemble plain rounding and a fine-tune's base.

use narrowcast_arch::Role;
use rayon::prelude::*;

use super::pair::Pair;
use super::read::{Measure, bands, is_numeric};
use crate::Error;
use crate::baseline::BaseWeights;

/// Another tool's plain rounding has less than this many times the baseline's error, and a calibration more.
const PLAIN_ERROR_RATIO: f64 = 1.05;
/// A source that is stored otherwise than its base differs from it by this much without any tuning.
const ROUNDING_TO_BF16: f64 = 0.003;

#[derive(Default)]
pub(super) struct Resemblance {
    /// Whether a tensor of the forward pass has differed from plain rounding's.
    pub has_left_baseline: bool,
    /// An entry for each quantized tensor that differs from plain rounding's.
    independences: Vec<f64>,
    /// For each quantized tensor, its error over plain rounding's.
    error_ratios: Vec<f64>,
    /// An entry for each tensor that differs from the base's.
    update_shares: Vec<f64>,
}

impl Resemblance {
    pub fn add(&mut self, pair: &Pair) {
        let candidate = pair.candidate();
        let difference = &pair.difference;
        let is_run = !candidate.spec.site.draft && !matches!(candidate.spec.role, Role::Vision | Role::Other);
        self.has_left_baseline |= is_run && (difference.apart_squares != 0.0 || !pair.factors.is_identity());
        if candidate.is_quantized() {
            self.error_ratios.push(pair.error() / pair.baseline_error().max(f64::MIN_POSITIVE));
        }
        if candidate.is_quantized() && difference.apart_squares > 0.0 {
            // Independent errors of one size are twice as far from each other, in squares, as from zero.
            let independent_squares = 2.0 * difference.baseline.error_squares * (1.0 - difference.plain_share);
            self.independences.push((difference.apart_squares / independent_squares).min(1.0));
        }
    }

    pub fn add_updates(&mut self, measure: &Measure, pairs: &[Pair], base: &BaseWeights) -> Result<(), Error> {
        let shares: Vec<_> =
            pairs.par_iter().map(|pair| update_share(measure, pair, base)).collect::<Result<_, _>>()?;
        self.update_shares.extend(shares.into_iter().flatten());
        Ok(())
    }

    pub fn independence(&self) -> f64 {
        self.independences.iter().sum::<f64>() / self.independences.len().max(1) as f64
    }

    pub fn is_plain(&self) -> bool {
        median(self.error_ratios.clone()).is_some_and(|ratio| ratio < PLAIN_ERROR_RATIO)
    }

    pub fn update_kept(&self) -> Option<f64> {
        median(self.update_shares.clone())
    }
}

/// The projection of the candidate's change from the base on the source's. `None` if the tensor was not tuned.
fn update_share(measure: &Measure, pair: &Pair, base: &BaseWeights) -> Result<Option<f64>, Error> {
    let source = pair.source();
    let Some(original) = base.counterpart(source).filter(|_| pair.weights.into_iter().all(is_numeric)) else {
        return Ok(None);
    };
    let [_, columns] = source.matrix();
    let mut update_squares = 0.0;
    let mut kept = 0.0;
    for rows in bands(pair.weights) {
        let base_values = base.read(source, rows.clone())?.values(measure.kernels);
        measure.each_row(pair.weights, rows.clone(), &pair.factors, |row| {
            let base_row = &base_values[(row.first - rows.start) * columns..];
            for ((tuned, converted), original) in row.source.iter().zip(row.candidate).zip(base_row) {
                update_squares += f64::from((tuned - original) * (tuned - original));
                kept += f64::from((tuned - original) * (converted - original));
            }
        })?;
    }
    let is_stored_alike = source.is_merged() || source.storage() == original.storage();
    let untuned = if is_stored_alike { 0.0 } else { ROUNDING_TO_BF16 };
    let is_tuned = update_squares > untuned * untuned * pair.difference.judged.source_squares;
    Ok(is_tuned.then(|| kept / update_squares).filter(|share| share.is_finite()))
}

fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}
