//! Describes a checkpoint from its config and headers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use narrowcast_checkpoint::{Checkpoint, Companions};
use schemars::JsonSchema;
use serde::Serialize;

use super::tally::RoleTally;
use super::{RoleSummary, SkippedFile};
use crate::{Error, Source};

/// What a checkpoint holds.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct InspectReport {
    /// The version of this report's format: 1.
    pub version: u32,
    /// The folder or Hub id.
    pub model: String,
    /// The config's `model_type`.
    pub model_type: Option<String>,
    /// The family, or null for an unknown architecture, whose roles are guessed from names.
    pub family: Option<String>,
    /// The config's `quant_method`, or `unquantized`.
    pub spelling: String,
    /// Decoder layers.
    pub layers: u64,
    /// Multi-token-prediction layers that are present.
    pub mtp_layers: u64,
    /// Routed experts in a layer.
    pub experts: u64,
    /// Whether they are stored in 3-D stacks, rather than one by one.
    pub stacked_experts: bool,
    /// The layout of its experts, as `--layout` names it, if it has any.
    pub layout: Option<String>,
    /// Files of weights.
    pub shards: u64,
    /// Stored tensors, scales included.
    pub tensors: u64,
    /// Values, without scales.
    pub parameters: u64,
    /// The size of all stored tensors.
    pub weight_bytes: u64,
    /// The stored tensors by type.
    pub dtypes: Vec<DtypeSummary>,
    /// The weights by role and format.
    pub roles: Vec<RoleSummary>,
    /// The files that a conversion would copy.
    pub copied_files: Vec<String>,
    /// The files that it would leave out.
    pub skipped_files: Vec<SkippedFile>,
}

/// The stored tensors of one type.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct DtypeSummary {
    /// The safetensors name of the type.
    pub dtype: String,
    /// How many there are.
    pub tensors: u64,
    /// Their size.
    pub bytes: u64,
}

/// Reads no tensor data, and downloads none.
pub(crate) fn inspect(path: &Path) -> Result<InspectReport, Error> {
    let source = Source::with_adapters(path, &[], &crate::Resources::default())?;
    let model = source.model()?;
    let checkpoint = &model.checkpoint;
    let companions = Companions::choose(checkpoint, &[]).map_err(narrowcast_plan::Error::from)?;

    let mut layers = BTreeSet::new();
    let mut mtp_layers = BTreeSet::new();
    let mut experts = BTreeSet::new();
    let mut roles = RoleTally::default();
    for weight in &model.weights {
        let site = weight.spec.site;
        if site.draft {
            mtp_layers.extend(site.layer);
        } else {
            layers.extend(site.layer);
        }
        experts.extend(site.expert);
        roles.add(weight, weight.storage(), weight.bytes());
    }

    let mut layout = checkpoint.layout.clone();
    if layout.is_none() && !experts.is_empty() {
        layout = Some(if model.stacked_experts { "stacked" } else { "per-expert" }.to_owned());
    }
    let dtypes = by_dtype(checkpoint);
    Ok(InspectReport {
        version: 1,
        model: path.display().to_string(),
        model_type: model.config().text("model_type").map(str::to_owned),
        family: model.family.map(|family| family.model_type.to_owned()),
        spelling: model.quant_method().unwrap_or("unquantized").to_owned(),
        layers: layers.len() as u64,
        mtp_layers: mtp_layers.len() as u64,
        experts: experts.len() as u64,
        stacked_experts: model.stacked_experts,
        layout,
        shards: checkpoint.shards.len() as u64,
        tensors: checkpoint.tensors.len() as u64,
        parameters: model.weights.iter().map(|weight| weight.values() as u64).sum(),
        weight_bytes: dtypes.iter().map(|row| row.bytes).sum(),
        dtypes,
        roles: roles.into_rows(),
        copied_files: companions.copied.iter().map(|companion| companion.file.clone()).collect(),
        skipped_files: SkippedFile::all(&companions),
    })
}

fn by_dtype(checkpoint: &Checkpoint) -> Vec<DtypeSummary> {
    let mut rows = BTreeMap::new();
    for tensor in &checkpoint.tensors {
        let empty_row = || DtypeSummary { dtype: tensor.dtype.to_string(), tensors: 0, bytes: 0 };
        let row = rows.entry(tensor.dtype).or_insert_with(empty_row);
        row.tensors += 1;
        row.bytes += tensor.span.len as u64;
    }
    rows.into_values().collect()
}
