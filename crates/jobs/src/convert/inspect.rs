//! Describes a checkpoint from its config and headers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::Source;
use narrowcast_checkpoint::Companions;
use narrowcast_weights::Model;
use schemars::JsonSchema;
use serde::Serialize;

use crate::Error;
use crate::convert::{RoleSummary, SkippedFile, tally};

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
    /// `per-expert`, `stacked`, `grouped` or `grouped-sm100`, if there are experts.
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
pub fn inspect(model: &Path) -> Result<InspectReport, Error> {
    let source = Source::open(model)?;
    let opened = Model::open(&source)?;
    let checkpoint = &opened.checkpoint;
    let weights = &opened.weights;
    let companions = Companions::choose(checkpoint, &[]).map_err(narrowcast_plan::Error::from)?;
    let mut dtypes = BTreeMap::new();
    for tensor in &checkpoint.tensors {
        let row = dtypes.entry(tensor.dtype).or_insert_with(|| DtypeSummary {
            dtype: tensor.dtype.to_string(),
            tensors: 0,
            bytes: 0,
        });
        row.tensors += 1;
        row.bytes += tensor.span.len as u64;
    }
    let sites = || weights.iter().map(|weight| weight.spec.site);
    let layers = |draft| {
        BTreeSet::from_iter(sites().filter(|site| site.draft == draft).filter_map(|site| site.layer)).len() as u64
    };
    Ok(InspectReport {
        version: 1,
        model: model.display().to_string(),
        model_type: opened.config().text("model_type").map(str::to_owned),
        family: opened.family.map(|family| family.model_type.to_owned()),
        spelling: opened.quant_method().unwrap_or("unquantized").to_owned(),
        layers: layers(false),
        mtp_layers: layers(true),
        experts: BTreeSet::from_iter(sites().filter_map(|site| site.expert)).len() as u64,
        stacked_experts: opened.stacked_experts,
        layout: checkpoint.layout.clone().or(sites()
            .any(|site| site.expert.is_some())
            .then(|| if opened.stacked_experts { "stacked" } else { "per-expert" }.to_owned())),
        shards: checkpoint.shards.len() as u64,
        tensors: checkpoint.tensors.len() as u64,
        parameters: weights.iter().map(|weight| weight.values() as u64).sum(),
        weight_bytes: dtypes.values().map(|row| row.bytes).sum(),
        dtypes: dtypes.into_values().collect(),
        roles: tally::by_role(weights.iter().map(|weight| (weight, weight.storage(), weight.bytes()))),
        copied_files: companions.copied.iter().map(|companion| companion.file.clone()).collect(),
        skipped_files: SkippedFile::all(&companions),
    })
}
