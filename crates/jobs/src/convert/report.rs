//! What a conversion did, or would do.

use std::collections::BTreeMap;

use narrowcast_checkpoint::Companions;
use narrowcast_compute::DeviceReport;
use narrowcast_engines::Verdict;
use narrowcast_plan::{Balance, Fallback, Recipe};
use narrowcast_writer::{CalibrationRecord, Part, TensorRecord};
use schemars::JsonSchema;
use serde::Serialize;

use super::RoleSummary;

/// How a conversion ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Outcome {
    /// A dry run: nothing was written.
    Planned,
    /// The output was written, from the start or from where an earlier run stopped.
    Written,
    /// The folder already held this conversion, whole.
    UpToDate,
    /// One part was written. The folder loads once `finish` has joined them all.
    PartWritten,
}

/// What a conversion did, or would do.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct ConvertReport {
    /// The version of this report's format: 1.
    pub version: u32,
    /// How it ended.
    pub outcome: Outcome,
    /// The folder or Hub id that was converted.
    pub source: String,
    /// The same as a manifest records it: `org/name@commit`, or the folder's name. For an adapter, its base's.
    pub pinned_source: String,
    /// The adapters that were merged into it.
    pub adapters: Vec<String>,
    /// The output folder.
    pub output: String,
    /// The family, or null for an unknown architecture.
    pub family: Option<String>,
    /// What was asked for.
    pub recipe: Recipe,
    /// How the quantized tensors are named and declared.
    pub spelling: String,
    /// The size of the source's tensors.
    pub source_bytes: u64,
    /// The size of the output's tensors.
    pub weight_bytes: u64,
    /// The share of `source_bytes` that is quantized in the output, from 0 to 1.
    pub quantized_share: f64,
    /// Files of weights in the output.
    pub shards: u64,
    /// This run's share of them, if it is one part of several.
    pub part: Option<PartReport>,
    /// Those of this run that an earlier one had already written.
    pub reused_shards: u64,
    /// The layers that an earlier run had already calibrated.
    pub reused_layers: u64,
    /// The data that the model is run on, if any, and the gain.
    pub calibration: Option<CalibrationRecord>,
    /// How evenly the experts load the ranks, if they were placed.
    pub balance: Option<Balance>,
    /// Where the model is run, if it is.
    pub device: Option<DeviceReport>,
    /// The output's weights by role and format.
    pub roles: Vec<RoleSummary>,
    /// The tensors with the largest relative error.
    pub worst_tensors: Vec<TensorRecord>,
    /// How many values differ from the source's. Null for a dry run.
    pub changed_values: Option<u64>,
    /// What each engine makes of the output.
    pub engines: Vec<EngineReport>,
    /// Whether the output, or the source that it is made from, has failed a verification that is on record.
    pub failed_verification: bool,
    /// Counted departures from the recipe.
    pub fallbacks: Vec<Fallback>,
    /// What was taken on trust about an unknown architecture.
    pub assumptions: Vec<String>,
    /// Anything else that the user should know.
    pub warnings: Vec<String>,
    /// Files of the source that are copied beside the weights.
    pub copied_files: Vec<String>,
    /// Files of the source that are left out.
    pub skipped_files: Vec<SkippedFile>,
    /// Files of the output from which the paths of the source's machine were removed.
    pub files_without_local_paths: Vec<String>,
    /// The files of the checkpoint that the output folder held, which were removed or replaced.
    pub removed_files: Vec<String>,
    /// Other files there that could not keep their names, each with its new one.
    pub renamed_files: BTreeMap<String, String>,
    /// The instruction set that the encoders use.
    pub kernels: String,
    /// The limit on resident memory that the run keeps to.
    pub memory_bytes: u64,
    /// The most that activations take in the scratch folder.
    pub scratch_bytes: u64,
    /// The GPU's memory and the activations' places, if the model is run.
    pub calibration_memory: Option<CalibrationMemory>,
    /// Wall-clock time.
    pub seconds: f64,
}

/// What a calibration takes of a GPU, and where its activations wait unless they are in the scratch folder.
#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct CalibrationMemory {
    /// The most that the run takes of the GPU's memory. It is 0 on a CPU.
    pub device_bytes: u64,
    /// The most of that which activations take.
    pub activations_on_device: u64,
    /// The most that they take of the host's memory.
    pub activations_on_host: u64,
}

/// One run's share of a conversion.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct PartReport {
    /// Which part it is.
    #[serde(flatten)]
    pub part: Part,
    /// The files that it writes.
    pub shards: Vec<String>,
}

/// An engine's verdict, and how to start it.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct EngineReport {
    /// The verdict.
    #[serde(flatten)]
    pub verdict: Verdict,
    /// The shell command that serves the output, if the engine is a server that takes it. On several nodes, the head's.
    pub command: Option<String>,
    /// The command of each node, the head's first. `HEAD_NODE` in it stands for the head's address.
    pub commands: Vec<String>,
}

/// A file of the source that is left out of the output.
#[derive(Clone, Debug, Serialize, JsonSchema)]
#[non_exhaustive]
pub struct SkippedFile {
    /// Its name in the source.
    pub file: String,
    /// Why it is left out.
    pub reason: String,
}

impl SkippedFile {
    pub(super) fn all(companions: &Companions) -> Vec<Self> {
        companions
            .skipped
            .iter()
            .map(|skipped| Self { file: skipped.file.clone(), reason: skipped.reason.to_owned() })
            .collect()
    }
}
