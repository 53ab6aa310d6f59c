//! What a report says of the weights.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Every tensor against its source.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TensorsReport {
    /// How many the source has.
    pub compared: u64,
    /// How many have exactly the source's values.
    pub identical: u64,
    /// How many were compared after undoing a rescaling of channels that keeps the function.
    pub rescaled: u64,
    /// How many failed. `failures` lists the first hundred.
    pub failed: u64,
    /// Those nearest to their limits, or furthest past them.
    pub worst: Vec<TensorReport>,
}

/// One tensor against its source.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct TensorReport {
    /// Its published name.
    pub name: String,
    /// How the candidate stores it.
    pub format: String,
    /// The Frobenius norm of the difference, over the source's.
    #[schemars(with = "Option<f64>")]
    pub relative_error: f64,
    /// That of plain rounding.
    pub baseline_error: f64,
    /// The largest that passes.
    pub limit: f64,
}

/// Tensors that played no part, for one reason.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[non_exhaustive]
pub struct UnusedTensors {
    /// Why.
    pub reason: String,
    /// Their published names.
    pub names: Vec<String>,
}

/// Quantized matrices whose inputs are treated alike.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct RoundedInputs {
    /// What the inputs are rounded to, in words.
    pub rounding: String,
    /// How many matrices there are.
    pub tensors: u64,
}
