//! What a calibration has learned so far, apart from the weights.

use std::collections::{BTreeMap, BTreeSet};

use narrowcast_weights::Weight;
use serde::{Deserialize, Serialize};

/// The record of the finished layers.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Findings {
    /// For each layer, a digest of its source weights.
    pub(crate) digests: Vec<u64>,
    /// For each layer, how many tokens visited each expert. Empty for a dense layer.
    pub loads: Vec<Vec<u64>>,
    /// The tensors that were not treated in full, by the reason.
    pub fallbacks: BTreeMap<String, BTreeSet<String>>,
    /// How many sites were smoothed. The serialized names are those in a released stash, which a rerun resumes.
    #[serde(rename = "folds")]
    pub smoothed_sites: u64,
    /// The result on the held-out tokens, after the last layer.
    #[serde(rename = "proof")]
    pub held_out: Option<HeldOutResult>,
}

/// Each figure is for the calibrated model, then for plain rounding.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HeldOutResult {
    /// The mean divergence from the source.
    pub mean_kl: [f64; 2],
    /// The share of tokens that keep the source's first choice.
    pub top1: [f64; 2],
    /// The standard error of the difference between the two divergences, token by token.
    pub gap_standard_error: f64,
}

impl HeldOutResult {
    /// Whether calibration is worse than plain rounding by more than the error bar.
    pub fn is_worse(&self) -> bool {
        let [calibrated_kl, plain_kl] = self.mean_kl;
        calibrated_kl - plain_kl > self.gap_standard_error
    }
}

impl Findings {
    /// How many layers are finished.
    pub fn layers(&self) -> usize {
        self.loads.len()
    }

    pub(crate) fn record_fallback(&mut self, reason: &str, weight: &Weight) {
        self.fallbacks.entry(reason.to_owned()).or_default().insert(weight.spec.name.clone());
    }
}
