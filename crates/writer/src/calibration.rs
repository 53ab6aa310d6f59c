//! What a manifest says of a calibration.

use narrowcast_checkpoint::FileHash;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a calibration ran on, and what it gained.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct CalibrationRecord {
    /// The names of the data without their paths, or `the built-in text`.
    pub data: String,
    /// The files of it that were read. A dry run lists none, and a pipe has no hash.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileHash>,
    /// A SHA-256 over the token ids, those held out included.
    pub fingerprint: String,
    /// The sequences that it calibrated on.
    pub sequences: u64,
    /// Their tokens.
    pub tokens: u64,
    /// How many records were cut at the length.
    pub cut_records: u64,
    /// How many records were empty, and were skipped.
    #[serde(default)]
    pub empty_records: u64,
    /// How many built-in chats went in as plain text, for want of a template that takes them.
    pub plain_chats: u64,
    /// How many sets of channels were rescaled.
    pub folds: u64,
    /// The fewest, the median and the most tokens that visited a routed expert.
    pub expert_tokens: Option<[u64; 3]>,
    /// The result on sequences that it did not calibrate on.
    pub held_out: Option<HeldOut>,
}

/// The calibrated model and plain rounding, each against the source. Activations are not rounded.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct HeldOut {
    /// How many sequences were held out.
    pub sequences: u64,
    /// Their tokens that the figures are of.
    pub tokens: u64,
    /// Their other tokens, which the calibration data has in the same context.
    #[serde(default)]
    pub repeated_tokens: u64,
    /// The calibrated model's mean KL divergence, in nats.
    pub mean_kl: f64,
    /// Its top-1 agreement.
    pub top1: f64,
    /// Plain rounding's mean KL divergence.
    pub rtn_mean_kl: f64,
    /// Its top-1 agreement.
    pub rtn_top1: f64,
    /// The standard error of the difference between the two mean KLs, which are of the same tokens.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gap_standard_error: Option<f64>,
    /// Whether calibration was worse by more than that, so that the output has plain rounding's weights instead.
    #[serde(default)]
    pub rejected: bool,
}
