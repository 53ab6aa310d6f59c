//! Adds weights up by role and format.

use std::collections::BTreeMap;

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

/// Takes each weight with its format and size.
pub(crate) fn by_role<'a>(weights: impl Iterator<Item = (&'a Weight, String, u64)>) -> Vec<RoleSummary> {
    let mut rows = BTreeMap::new();
    for (weight, format, bytes) in weights {
        let role = weight.spec.role;
        let row = rows.entry((role, format)).or_insert_with_key(|(_, format)| RoleSummary {
            role: role.name().to_owned(),
            group: role.group().to_owned(),
            format: format.clone(),
            tensors: 0,
            parameters: 0,
            bytes: 0,
            example: weight.spec.name.clone(),
        });
        row.tensors += 1;
        row.parameters += weight.values() as u64;
        row.bytes += bytes;
    }
    rows.into_values().collect()
}
