//! A tensor that both models have, and whether it passes.

use narrowcast_weights::Weight;

use super::Tolerance;
use super::difference::Difference;
use super::read::Factors;

/// How many times plain rounding's error a tensor may have, if most of it is plain rounding, and if it is calibrated.
/// A calibration moves weights further, in directions that the model's inputs seldom take.
const PLAIN_MARGIN: f64 = 1.25;
const CALIBRATED_MARGIN: f64 = 3.3;
/// Plain rounding's error counts as at least the format's usual one, since calibration moves a weight as far if it
/// starts near the grid. It counts as at most this many times that, so that a fault in an encoder cannot excuse itself.
const LARGEST_BASELINE: f64 = 2.5;
/// How much further than the whole tensor one row or block may be off.
const PART_ALLOWANCE: f64 = 2.5;
/// The most gain that a calibration may bring, in multiples of the format's usual error. It is as far as error
/// propagation moves a row.
const LARGEST_CALIBRATED_GAIN: f64 = 1.5;
/// Noise in a small tensor looks like a gain, up to so many standard errors.
const GAIN_STANDARD_ERRORS: f64 = 5.0;
/// Where a row's inputs are nearly silent, GPTQ takes a few of its groups far off. No more than this share of a tensor's.
const MOST_FAR_GROUPS: f64 = 0.005;

pub(super) struct Pair<'a> {
    /// The source's, then the candidate's.
    pub weights: [&'a Weight; 2],
    /// The user's limit on the relative error, which takes the place of all others.
    pub given_limit: Option<f64>,
    pub tolerance: &'static Tolerance,
    /// What undoes the smoothing that has been accepted.
    pub factors: Factors,
    pub difference: Difference,
}

impl<'a> Pair<'a> {
    pub fn source(&self) -> &'a Weight {
        self.weights[0]
    }

    pub fn candidate(&self) -> &'a Weight {
        self.weights[1]
    }

    /// The relative error that the gate judges.
    pub fn error(&self) -> f64 {
        self.difference.judged.relative_error(&self.difference.judged)
    }

    /// Plain rounding's.
    pub fn baseline_error(&self) -> f64 {
        self.difference.baseline.relative_error(&self.difference.baseline)
    }

    /// The largest relative error that passes.
    pub fn limit(&self) -> f64 {
        self.limit_at(if self.difference.is_plain { PLAIN_MARGIN } else { CALIBRATED_MARGIN })
    }

    fn limit_at(&self, margin: f64) -> f64 {
        let usual = self.tolerance.usual_error;
        self.given_limit.unwrap_or(margin * self.baseline_error().clamp(usual, LARGEST_BASELINE * usual))
    }

    /// What is wrong with it, if anything.
    pub fn fault(&self) -> Option<String> {
        let Difference { whole, ref part, .. } = self.difference;
        if !whole.is_finite() {
            return Some("has NaN, infinite or enormous values".to_owned());
        }
        let part_limit = PART_ALLOWANCE * self.limit_at(CALIBRATED_MARGIN);
        let of_whole = (self.error() > self.limit()).then(|| over_limit(self.error(), self.limit()));
        let of_part = || {
            (part.judged_error > part_limit)
                .then(|| format!("{}, in {}", over_limit(part.error, part_limit), part.place))
        };
        if self.given_limit.is_some() {
            return of_whole.or_else(of_part);
        }
        // A cause that explains the whole is named first, and then the largest part that is at fault.
        let stands_out = part.judged_error > PART_ALLOWANCE * self.error();
        let is_wholly_off = self.error() > self.limit_at(CALIBRATED_MARGIN) && !stands_out;
        let beside_baseline =
            |fault| format!("{fault}, where plain rounding leaves {:.1}%", 100.0 * self.baseline_error());
        match self.gain_fault() {
            Some(fault) => Some(fault),
            None if is_wholly_off => of_whole.map(beside_baseline),
            None => of_part().or_else(|| self.group_fault()).or(of_whole.map(beside_baseline)),
        }
    }

    /// A gain that the other errors do not explain, as wrong scales give. It is small beside them, and adds up over layers.
    fn gain_fault(&self) -> Option<String> {
        let Difference { judged, baseline, .. } = &self.difference;
        let usual = self.tolerance.usual_error;
        let gain = judged.gain() - baseline.gain().clamp(-usual, usual);
        let noise_squares = (self.error().powi(2) - judged.gain().powi(2)).max(0.0);
        // Scales that are too high magnify the rounding error too, which must not pass for a calibration's changes.
        let rounding_error = self.baseline_error() * (1.0 + gain.max(0.0));
        let changes = (noise_squares - rounding_error.powi(2)).max(0.0).sqrt();
        let standard_error = (noise_squares / judged.count as f64).sqrt();
        let of_changes = (self.tolerance.gain_of_changes * changes).min(LARGEST_CALIBRATED_GAIN * usual);
        let limit = self.tolerance.gain + of_changes + GAIN_STANDARD_ERRORS * standard_error;
        // What is mostly noise is no scaled copy of the source.
        let is_scaled_copy = changes < (1.0 + gain).abs() * CALIBRATED_MARGIN * usual;
        (gain.abs() > limit && is_scaled_copy).then(|| {
            format!(
                "is {:.3} times its source throughout, so its scales are wrong: the limit on gain is {:.1}%",
                1.0 + gain,
                100.0 * limit
            )
        })
    }

    fn group_fault(&self) -> Option<String> {
        let Difference { is_plain, ref group, far_groups, ref lost_group, .. } = self.difference;
        let limit = if is_plain { self.tolerance.plain_group } else { self.tolerance.calibrated_group };
        if let Some(place) = lost_group {
            Some(format!("has zeros in the place of {place}"))
        } else if group.judged_error > limit {
            Some(format!("{}, in {}", over_limit(group.error, limit), group.place))
        } else {
            let percent = 100.0 * far_groups;
            (far_groups > MOST_FAR_GROUPS)
                .then(|| format!("has {percent:.1}% of its groups far from the source's, such as {}", group.place))
        }
    }
}

fn over_limit(error: f64, limit: f64) -> String {
    format!("differs from the source by {:.1}%, over the limit of {:.1}%", 100.0 * error, 100.0 * limit)
}
