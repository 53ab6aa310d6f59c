//! A tensor that both models have, and whether it passes.

use narrowcast_weights::Weight;

use super::difference::{Difference, Factors};

/// How much further than the whole tensor one row or block may be off.
const PART_ALLOWANCE: f64 = 2.5;

pub(super) struct Pair<'a> {
    /// The source's, then the candidate's.
    pub weights: [&'a Weight; 2],
    /// The largest relative error that passes.
    pub limit: f64,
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

    /// What is wrong with it, if anything.
    pub fn fault(&self) -> Option<String> {
        let Difference { whole, part, judged_part, ref place } = self.difference;
        let part_limit = PART_ALLOWANCE * self.limit;
        if !whole.is_finite() {
            Some("has NaN, infinite or enormous values".to_owned())
        } else if whole > self.limit {
            Some(over_limit(whole, self.limit))
        } else if judged_part > part_limit {
            Some(format!("{}, in {place}", over_limit(part, part_limit)))
        } else {
            None
        }
    }
}

fn over_limit(error: f64, limit: f64) -> String {
    format!("differs from the source by {:.1}%, over the limit of {:.1}%", 100.0 * error, 100.0 * limit)
}
