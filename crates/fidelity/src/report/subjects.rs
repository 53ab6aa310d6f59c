//! What a report says of the two things that were compared.

use narrowcast_checkpoint::SourceHashes;
use schemars::JsonSchema;
use serde::Serialize;

/// Exactly what a side was.
#[derive(Clone, Debug, Default, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct JudgedModel {
    /// `org/name@commit`, or the name of the folder, the file or the served model.
    pub name: String,
    /// The adapters that were merged into it, named likewise.
    pub adapters: Vec<String>,
    /// Its weights, and the other files that a loader reads.
    #[serde(flatten)]
    pub hashes: SourceHashes,
}

/// A comparison with a server, which gives only its likeliest tokens.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct ServerReport {
    /// How many it gave after each token.
    pub top_logprobs: u64,
    /// The mean share of the source's probability that those have, from 0 to 1.
    pub covered_mass: f64,
    /// The part of `mean_kl` that is exact. The rest is an estimate for the other tokens.
    #[schemars(with = "Option<f64>")]
    pub least_kl: f64,
}
