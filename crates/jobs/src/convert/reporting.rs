//! Fills in a [`ConvertReport`]: first from the plan, and then from each step of the run.

use std::collections::BTreeMap;
use std::path::Path;

use narrowcast_checkpoint::{ADAPTER_CONFIG, FAILED};
use narrowcast_plan::Plan;
use narrowcast_writer::{Destination, Ended, Manifest, Replacement, Settings, TensorRecord};

use super::calibrated::{Prepared, held_out_warning};
use super::near_grid::lost_update_warning;
use super::serving::engine_reports;
use super::tally::RoleTally;
use super::{CalibrationMemory, ConvertReport, Outcome, PartReport, RoleSummary, SkippedFile};
use crate::Source;

/// How many of the tensors with the largest error a report names.
const WORST_TENSORS: usize = 5;

impl ConvertReport {
    /// All that the plan settles.
    pub(super) fn planned(plan: &Plan, source: &Source, output: &Path, settings: Settings) -> Self {
        let checkpoint = &plan.model.checkpoint;
        let source_bytes = checkpoint.tensor_bytes();
        let own_shards: Vec<_> = settings.shards(plan).iter().map(|shard| shard.file.clone()).collect();
        let mut warnings = plan.notes.warnings.clone();
        if own_shards.is_empty() {
            warnings.push(format!(
                "this part has none of the {} shards. Use fewer parts, or a smaller --shard-size",
                plan.shards.len()
            ));
        }
        let part = settings.part.map(|part| PartReport { part, shards: own_shards });
        Self {
            version: 1,
            outcome: Outcome::Planned,
            source: checkpoint.store.name().to_owned(),
            pinned_source: source.recorded_name.clone(),
            adapters: checkpoint.store.adapters().iter().map(|adapter| adapter.name.clone()).collect(),
            output: output.display().to_string(),
            family: plan.model.family.map(|family| family.model_type.to_owned()),
            recipe: plan.recipe.clone(),
            spelling: plan.convention.name().to_owned(),
            source_bytes,
            weight_bytes: plan.weight_bytes(),
            quantized_share: plan.quantized_source_bytes as f64 / source_bytes.max(1) as f64,
            shards: plan.shards.len() as u64,
            reused_shards: 0,
            reused_layers: 0,
            calibration: None,
            device: None,
            balance: plan.placement.as_ref().and_then(|placement| placement.balance.clone()),
            scratch_bytes: 0,
            calibration_memory: None,
            roles: output_roles(plan),
            worst_tensors: Vec::new(),
            changed_values: None,
            engines: engine_reports(plan, output),
            part,
            failed_verification: plan.companions.find(FAILED).is_some(),
            fallbacks: plan.notes.fallbacks.clone(),
            assumptions: plan.notes.assumptions.clone(),
            warnings,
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

    pub(super) fn add_calibration(&mut self, prepared: &Prepared) {
        self.memory_bytes = prepared.memory.peak_bytes as u64;
        self.scratch_bytes = prepared.memory.tiers.scratch_bytes as u64;
        let in_memory = prepared.memory.tiers.in_memory;
        let on_device = if prepared.memory.device_bytes > 0 { in_memory.device } else { 0 };
        self.calibration_memory = Some(CalibrationMemory {
            device_bytes: prepared.memory.device_bytes as u64,
            activations_on_device: on_device as u64,
            activations_on_host: (in_memory.device + in_memory.host - on_device) as u64,
        });
        self.calibration = Some(prepared.record().clone());
        self.device = Some(prepared.compute.report.clone());
        self.warnings.extend(prepared.warnings());
    }

    pub(super) fn add_results(&mut self, plan: &Plan, ended: &Ended) {
        let tensors = match ended {
            Ended::Part(tensors) => tensors,
            Ended::Whole(manifest) => {
                self.warnings.extend(manifest.calibration.as_ref().and_then(held_out_warning));
                self.fallbacks = manifest.fallbacks.clone();
                self.calibration = manifest.calibration.clone();
                &manifest.tensors
            }
        };
        self.add_tensor_errors(tensors);
        let held_out = self.calibration.as_ref().and_then(|record| record.held_out.as_ref());
        if !plan.recipe.uses_gptq() || held_out.is_some_and(|comparison| comparison.rejected) {
            self.warnings.extend(lost_update_warning(plan, tensors));
        }
    }

    fn add_tensor_errors(&mut self, tensors: &[TensorRecord]) {
        let mut changed: Vec<_> = tensors.iter().filter(|tensor| tensor.changed_values > 0).collect();
        self.changed_values = Some(changed.iter().map(|tensor| tensor.changed_values).sum());
        changed.sort_by(|left, right| right.relative_error.total_cmp(&left.relative_error));
        self.worst_tensors = changed.into_iter().take(WORST_TENSORS).cloned().collect();
    }

    pub(super) fn add_replacement(&mut self, replacement: Replacement) {
        self.removed_files = replacement.removed;
        self.renamed_files = replacement.renamed;
    }

    /// Warns of what else is in and beside the finished folder.
    pub(super) fn add_folder_warnings(&mut self, destination: &Destination, manifest: &Manifest) {
        if let Some(failure) = manifest.verification.as_ref().and_then(|verification| verification.failures.first()) {
            self.failed_verification = true;
            self.warnings.push(format!("{} FAILED verification: {failure}", self.output));
        }
        if destination.path().join(ADAPTER_CONFIG).exists() {
            self.warnings.push(format!(
                "{} also holds a LoRA adapter, which transformers applies when it loads the folder",
                self.output
            ));
        }
        self.warnings.extend(destination.leftover_warning());
    }
}

fn output_roles(plan: &Plan) -> Vec<RoleSummary> {
    let mut tally = RoleTally::default();
    for item in plan.shards.iter().flat_map(|shard| &shard.items) {
        // The experts of a stack share its bytes equally.
        let bytes_each = item.bytes() / item.weights.len() as u64;
        for &index in &item.weights {
            tally.add(&plan.model.weights[index], item.storage(plan.actions[index]), bytes_each);
        }
    }
    tally.into_rows()
}
