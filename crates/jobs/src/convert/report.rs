//! What a conversion did, or would do.

use std::collections::BTreeMap;
use std::path::Path;

use crate::DeviceReport;
use narrowcast_checkpoint::{ADAPTER_CONFIG, Companions, Dtype, PLACEMENT};
use narrowcast_engines::{Engine, Launch, Verdict};
use narrowcast_plan::{Action, Balance, Fallback, Placement, Plan, Recipe};
use narrowcast_writer::{CalibrationRecord, Destination, Ended, Manifest, Part, Replacement, Settings, TensorRecord};
use schemars::JsonSchema;
use serde::Serialize;

use crate::convert::calibrated::{Prepared, proof_warning};
use crate::convert::{RoleSummary, tally};

const WORST_TENSORS: usize = 5;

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
    /// The bound on resident memory that the run keeps to.
    pub memory_bytes: u64,
    /// The most that activations take in the scratch folder.
    pub scratch_bytes: u64,
    /// Wall-clock time.
    pub seconds: f64,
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
    /// The shell command that serves the output, if the engine is a server that takes it.
    pub command: Option<String>,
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
    pub(crate) fn all(companions: &Companions) -> Vec<Self> {
        companions
            .skipped
            .iter()
            .map(|skipped| Self { file: skipped.file.clone(), reason: skipped.reason.to_owned() })
            .collect()
    }
}

impl ConvertReport {
    pub(crate) fn planned(plan: &Plan, output: &Path, settings: Settings) -> Self {
        let checkpoint = &plan.model.checkpoint;
        let planned = || plan.model.weights.iter().zip(plan.actions.iter().copied());
        let source_bytes: u64 = checkpoint.tensors.iter().map(|tensor| tensor.span.len as u64).sum();
        // A repack copies the codes of all but the experts as plain tensors.
        let quantized: u64 = planned()
            .filter(|&(weight, action)| {
                action.format().is_some()
                    || (action == Action::Copy && weight.dtype == Dtype::F8_E4M3)
                    || weight.spec.name.ends_with("_packed")
            })
            .map(|(weight, _)| weight.bytes())
            .sum();
        let items = plan.shards.iter().flat_map(|shard| &shard.items);
        let stored = items.flat_map(|item| {
            let share = item.bytes() / item.weights.len() as u64;
            item.weights
                .iter()
                .map(move |&index| (&plan.model.weights[index], item.storage(plan.actions[index]), share))
        });
        let own = settings.shards(plan);
        let part =
            settings.part.map(|part| PartReport { part, shards: own.iter().map(|shard| shard.file.clone()).collect() });
        let idle = own.is_empty().then(|| {
            format!(
                "this part has none of the {} shards. Use fewer parts, or a smaller --shard-size",
                plan.shards.len()
            )
        });
        Self {
            version: 1,
            outcome: Outcome::Planned,
            source: checkpoint.store.name().to_owned(),
            output: output.display().to_string(),
            family: plan.model.family.map(|family| family.model_type.to_owned()),
            recipe: plan.recipe.clone(),
            spelling: plan.convention.name().to_owned(),
            source_bytes,
            weight_bytes: plan.weight_bytes(),
            quantized_share: quantized as f64 / source_bytes.max(1) as f64,
            shards: plan.shards.len() as u64,
            reused_shards: 0,
            reused_layers: 0,
            calibration: None,
            device: None,
            balance: plan.placement.as_ref().and_then(|placement| placement.balance.clone()),
            scratch_bytes: 0,
            roles: tally::by_role(stored),
            worst_tensors: Vec::new(),
            changed_values: None,
            engines: engine_reports(plan, output),
            part,
            fallbacks: plan.notes.fallbacks.clone(),
            assumptions: plan.notes.assumptions.clone(),
            warnings: plan.notes.warnings.iter().cloned().chain(idle).collect(),
            copied_files: plan.companions.copied.iter().map(|companion| companion.file.clone()).collect(),
            skipped_files: SkippedFile::all(&plan.companions),
            files_without_local_paths: plan.notes.without_local_paths.clone(),
            removed_files: Vec::new(),
            renamed_files: BTreeMap::new(),
            kernels: settings.kernels.name().to_owned(),
            memory_bytes: settings.budget.peak,
            seconds: 0.0,
        }
    }

    pub(crate) fn add_calibration(&mut self, prepared: &Prepared) {
        self.memory_bytes = prepared.needs.peak_bytes as u64;
        self.scratch_bytes = prepared.needs.scratch_bytes as u64;
        self.calibration = Some(prepared.record().clone());
        self.device = Some(prepared.compute.report.clone());
        self.warnings.extend(prepared.warnings());
    }

    pub(crate) fn add_results(&mut self, ended: &Ended) {
        let tensors = match ended {
            Ended::Part(tensors) => tensors,
            Ended::Whole(manifest) => {
                self.warnings.extend(manifest.calibration.as_ref().and_then(proof_warning));
                self.fallbacks = manifest.fallbacks.clone();
                self.calibration = manifest.calibration.clone();
                &manifest.tensors
            }
        };
        let mut changed: Vec<_> = tensors.iter().filter(|tensor| tensor.changed_values > 0).collect();
        self.changed_values = Some(changed.iter().map(|tensor| tensor.changed_values).sum());
        changed.sort_by(|left, right| right.relative_error.total_cmp(&left.relative_error));
        self.worst_tensors = changed.into_iter().take(WORST_TENSORS).cloned().collect();
    }

    pub(crate) fn add_replacement(&mut self, Replacement { removed, renamed }: Replacement) {
        self.removed_files = removed;
        self.renamed_files = renamed;
    }

    /// What else is in and beside the finished folder.
    pub(crate) fn add_folder_warnings(&mut self, destination: &Destination, manifest: &Manifest) {
        let failure = manifest.verification.as_ref().and_then(|verification| verification.failures.first());
        self.warnings.extend(failure.map(|failure| format!("{} FAILED verification: {failure}", self.output)));
        if destination.path().join(ADAPTER_CONFIG).exists() {
            self.warnings.push(format!(
                "{} also holds a LoRA adapter, which transformers applies when it loads the folder",
                self.output
            ));
        }
        self.warnings.extend(destination.leftover_warning());
    }
}

/// Each engine's verdict, with the command that serves `folder`.
pub(crate) fn engine_reports(plan: &Plan, folder: &Path) -> Vec<EngineReport> {
    let outline = plan.outline();
    let report = |verdict: &Verdict| {
        let engine = verdict.engine;
        let parallel = plan.parallel;
        let fp8_cache = plan.recipe.kv_scales == Some(true) && outline.has_kv_scales_for(engine);
        let flags = [verdict.flags.clone(), placement_flags(plan, engine, folder)].concat();
        let command = folder.to_str().filter(|_| verdict.status.is_usable()).and_then(|folder| {
            outline.command(
                &Launch { engine, folder, parallel, pp: 1, fp8_cache, context: None, memory_fraction: None },
                &flags,
            )
        });
        EngineReport { verdict: verdict.clone(), command }
    };
    plan.verdicts.iter().map(report).collect()
}

fn placement_flags(plan: &Plan, engine: Engine, output: &Path) -> Vec<String> {
    let map = output.join(PLACEMENT).display().to_string();
    let redundant = plan.recipe.redundant.unwrap_or(0);
    let quoted = shlex::try_quote(&map)
        .ok()
        .filter(|_| engine == Engine::Sglang && plan.placement.as_ref().and_then(Placement::map).is_some());
    Vec::from_iter(quoted.map(|map| format!("--init-expert-location {map} --ep-num-redundant-experts {redundant}")))
}
