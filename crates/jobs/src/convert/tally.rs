//! Adds weights up by role and format.

use std::collections::BTreeMap;

use narrowcast_arch::Role;
use narrowcast_weights::Weight;
use schemars::JsonSchema;
use serde::Serialize;

/// The tensors that have one role and one format.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct RoleSummary {
    /// The role, as recipes and `--keep-role` take it.
    pub role: String,
    /// The wider name that also selects it.
    pub group: String,
    /// How they are stored: `bf16`, `fp8-block`, `mxfp4` and so on.
    pub format: String,
    /// How many there are, counting each expert's matrix as one.
    pub tensors: u64,
    /// How many values they hold.
    pub parameters: u64,
    /// Their size on disk, scales included.
    pub bytes: u64,
    /// The name of the first.
    pub example: String,
}

/// A row for each role and format that has been seen.
#[derive(Default)]
pub(super) struct RoleTally {
    rows: BTreeMap<(Role, String), RoleSummary>,
}

impl RoleTally {
    /// Counts a weight that takes so many bytes in this format.
    pub fn add(&mut self, weight: &Weight, format: String, bytes: u64) {
        let role = weight.spec.role;
        let row = self.rows.entry((role, format)).or_insert_with_key(|(_, stored_as)| RoleSummary {
            role: role.name().to_owned(),
            group: role.group().to_owned(),
            format: stored_as.clone(),
            tensors: 0,
            parameters: 0,
            bytes: 0,
            example: weight.spec.name.clone(),
        });
        row.tensors += 1;
        row.parameters += weight.values() as u64;
        row.bytes += bytes;
    }

    pub fn into_rows(self) -> Vec<RoleSummary> {
        self.rows.into_values().collect()
    }
}
