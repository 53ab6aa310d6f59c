//! What a report says of the device.

use schemars::JsonSchema;
use serde::Serialize;

/// Where a model was run.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct DeviceReport {
    /// `cpu`, or `cuda:N` and the GPU's name.
    pub name: String,
    /// Why that one.
    pub reason: String,
}

impl DeviceReport {
    #[doc(hidden)]
    pub fn new(name: String, reason: String) -> Self {
        Self { name, reason }
    }
}
