//! What a manifest says of a checkpoint's gate.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How a checkpoint fared against its source. A figure that is not finite is null.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct Verification {
    /// Whether it met every limit.
    pub passed: bool,
    /// Each limit that it missed.
    pub failures: Vec<String>,
    /// What it was compared with, named as a manifest's source is.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// The program that judged it, with its version and commit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub program: Option<String>,
    /// The text's name.
    pub text: String,
    /// Its length.
    pub tokens: u64,
    /// Whether activations were rounded as an engine will.
    pub activations: bool,
    /// The mean KL divergence from the source, in nats.
    pub mean_kl: Option<f64>,
    /// Its standard error.
    pub kl_standard_error: Option<f64>,
    /// That of plain rounding to the same formats.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub baseline_kl: Option<f64>,
    /// The share of a fine-tune's change in predictions that it keeps, if a base was known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub update_kept: Option<f64>,
    /// How much it has lost, in words.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub loss: Option<String>,
    /// The share of tokens at which both models rank the same token first.
    pub top1: f64,
    /// The checkpoint's perplexity.
    pub perplexity: Option<f64>,
    /// The source's.
    pub source_perplexity: Option<f64>,
    /// The limit on `mean_kl`.
    pub max_kl: f64,
    /// The limit on `top1`.
    pub min_top1: f64,
    /// Tells one text, gate and program from another. It is opaque, and empty unless a batch has judged this checkpoint.
    pub fingerprint: String,
    /// Ties the verdict to what was judged: a SHA-256 over the names and hashes of all files but the card and the
    /// notice of a failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub checkpoint_sha256: Option<String>,
    /// The same for the checkpoint that was measured, if this one is a repack of that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub measured_sha256: Option<String>,
}
