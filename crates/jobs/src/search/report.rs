//! What a search found. Every divergence is a mean KL from the source in nats, of the weights alone under plain rounding.

use narrowcast_compute::DeviceReport;
use narrowcast_fidelity::TextReport;
use narrowcast_plan::{Recipe, Scheme};
use schemars::JsonSchema;
use serde::Serialize;

use crate::Setup;

/// The recipe that loses least within a budget.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct SearchReport {
    /// The version of this format: 1.
    pub version: u32,
    /// The source, as it was given.
    pub source: String,
    /// The recipe's file.
    pub output: String,
    /// Its content.
    pub recipe: Recipe,
    /// The size of all tensors that a conversion with it writes.
    pub weight_bytes: u64,
    /// The size that was allowed, if one was given.
    pub budget_bytes: Option<u64>,
    /// The mean KL divergence that plain rounding is predicted to have on this text, for the weights alone.
    pub predicted_kl: f64,
    /// How it fits on the GPUs, if any were named.
    pub setup: Option<Setup>,
    /// The groups of matrices that engines fuse, in the order of their layers.
    pub groups: Vec<SearchGroup>,
    /// The least divergence that is predicted at other sizes, from the smallest on.
    pub curve: Vec<CurvePoint>,
    /// The text that was read.
    pub text: TextReport,
    /// The file that holds the measurements.
    pub measurements: String,
    /// Whether they were there already.
    pub reused_measurements: bool,
    /// Where the model ran, if it did.
    pub device: Option<DeviceReport>,
    /// The most memory that this was planned to take.
    pub memory_bytes: Option<u64>,
    /// What the user should know.
    pub warnings: Vec<String>,
    /// How long it took.
    pub seconds: f64,
}

/// The matrices of a layer that get one format together.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct SearchGroup {
    /// The layer, from 0.
    pub layer: u64,
    /// The roles, as a rule names them.
    pub roles: Vec<String>,
    /// How many tokens it was measured on. That is 0 if text does not run it, or no scheme changes it.
    pub tokens: u64,
    /// What the recipe gives it.
    pub chosen: SchemeLoss,
    /// All that it could have had, from the smallest on.
    pub schemes: Vec<SchemeLoss>,
}

/// A group in one scheme.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct SchemeLoss {
    /// The scheme.
    pub scheme: Scheme,
    /// The group's size.
    pub bytes: u64,
    /// What it adds to `predicted_kl`.
    pub kl: f64,
    /// The divergence with all other groups exact.
    pub kl_alone: f64,
}

/// The best recipe of one size.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct CurvePoint {
    /// Its size.
    pub weight_bytes: u64,
    /// Its predicted divergence.
    pub predicted_kl: f64,
}
