//! A calibration before it runs: its data, its memory and disk space, and what becomes of each weight.

use std::path::Path;
use std::sync::Arc;

use narrowcast_calibrate::{CalibrationSize, MemoryPlan, Treatment};
use narrowcast_codec::{Format, Rounding};
use narrowcast_compute::Precision;
use narrowcast_decoder::RunnableModel;
use narrowcast_plan::{Action, OutputShard, Plan};
use narrowcast_weights::Weight;
use narrowcast_writer::{CalibrationRecord, Space};

use super::PhaseClock;
use super::data::Data;
use super::outcome::few_tokens_warning;
use crate::device::Compute;
use crate::{ConvertOptions, Error};

/// The last savepoint stays until the next is whole.
const SAVEPOINTS_ON_DISK: u64 = 2;
/// Saving so many bytes of activations before every shard costs nothing that shows.
const SMALL_STATE_BYTES: usize = 1 << 30;

/// Everything that can be settled from the headers and the data.
pub(in crate::convert) struct Prepared<'a> {
    pub(super) plan: &'a Plan<'a>,
    pub(super) runnable: RunnableModel<'a>,
    /// One for each of the model's weights.
    pub(super) treatments: Vec<Treatment>,
    pub(super) data: Data,
    pub(super) precision: Precision,
    /// Finished shards wait until they have this many bytes, so that the savepoints before them write no more than they do.
    pub(super) deferred_shard_bytes: u64,
    pub(super) clock: Option<Arc<PhaseClock>>,
    pub memory: MemoryPlan,
    pub compute: Compute,
}

impl<'a> Prepared<'a> {
    /// `writer_bytes` is the memory that writing shards takes meanwhile.
    pub fn new(
        plan: &'a Plan<'a>,
        options: &ConvertOptions,
        writer_bytes: u64,
        compute: Compute,
    ) -> Result<Self, Error> {
        let mut runnable =
            RunnableModel::new(plan.model, "Use --method rtn, without --kv-scales or --quantize-inputs")?;
        if plan.recipe.quantizes_inputs() {
            runnable.round_inputs_by(|index, _| {
                (plan.actions[index].format() == Some(Format::Nvfp4)).then_some(Rounding::NVFP4)
            })?;
        }
        let data = Data::read(options, plan.model.checkpoint.store, runnable.architecture.vocab)?;
        let longest = data.sequences.iter().chain(&data.held_out).map(Vec::len).max().unwrap_or(0);
        let planned = plan.model.weights.iter().zip(&plan.actions).zip(plan.kept()?);
        let treatments = planned.map(|((weight, &action), is_kept)| treatment(weight, action, is_kept)).collect();
        let precision = if plan.recipe.full_precision == Some(true) { Precision::F32 } else { Precision::Mixed };
        let size = CalibrationSize {
            architecture: runnable.architecture,
            state_widths: runnable.state_widths(longest),
            tensors: plan.model.weights.iter().map(|weight| &weight.spec).collect(),
            experts_per_token: runnable.settings.routing.map_or(0, |routing| routing.chosen),
            lengths: [&data.sequences, &data.held_out].map(|sequences| sequences.iter().map(Vec::len).collect()),
            precision,
            held_bytes: data.resident_bytes + writer_bytes as usize + runnable.table_bytes(),
        };
        let memory = MemoryPlan::new(&size, compute.budget)?;
        // Downloads are dropped only once their shards are written.
        let defers_shards = memory.state_bytes > SMALL_STATE_BYTES && !options.drop_downloads;
        let deferred_shard_bytes = if defers_shards { memory.state_bytes as u64 } else { 0 };
        let clock = options.clock.clone();
        Ok(Self { plan, runnable, treatments, data, precision, deferred_shard_bytes, clock, memory, compute })
    }

    /// As far as it is known before the run.
    pub fn record(&self) -> &CalibrationRecord {
        &self.data.record
    }

    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = self.data.warnings.clone();
        warnings.extend(self.runnable.warning());
        if self.plan.recipe.uses_gptq() {
            warnings.extend(few_tokens_warning(&self.data, &self.runnable));
        }
        warnings.extend(self.compute.warning.clone());
        warnings
    }

    pub fn layers(&self) -> usize {
        self.runnable.architecture.layers.len()
    }

    /// The source bytes of the weights that calibration quantizes, from a layer on.
    pub fn bytes_to_quantize_from(&self, first_layer: usize) -> u64 {
        let remaining_layers = first_layer..self.layers();
        let mut bytes = 0;
        for (weight, treatment) in self.plan.model.weights.iter().zip(&self.treatments) {
            let is_remaining = weight.spec.site.layer.is_some_and(|layer| remaining_layers.contains(&layer));
            if is_remaining && matches!(treatment, Treatment::Quantize(..)) {
                bytes += weight.bytes();
            }
        }
        bytes
    }

    /// Adds the disk space beside the output: the savepoints, the stashed tensors and the activations.
    pub fn add_space(&self, space: &mut Space, output: &Path, scratch: Option<&Path>) -> Result<(), Error> {
        // No activations are saved after the last layer.
        let savepoint_bytes = SAVEPOINTS_ON_DISK.min(self.layers() as u64 - 1) * self.memory.state_bytes as u64;
        // The stash holds a shard and a layer, but in a grouped layout no rank's file is written before the last layer.
        let shard_sizes = self.plan.shards.iter().map(OutputShard::data_bytes);
        let shard_bytes = if self.plan.grouped.is_some() { shard_sizes.sum() } else { shard_sizes.max().unwrap_or(0) };
        let layer_bytes = self.plan.weight_bytes() / self.layers() as u64;
        space.add(
            output,
            savepoint_bytes + self.deferred_shard_bytes.min(self.plan.weight_bytes()) + shard_bytes + layer_bytes,
        )?;
        space.add(scratch.unwrap_or(output), self.memory.tiers.scratch_bytes as u64)?;
        Ok(())
    }

    /// The source's files that hold the head and the other weights outside the layers. The comparison on held-out text
    /// reads them after their own shard has been written.
    pub fn files_outside_layers(&self) -> Vec<&'a str> {
        let model = self.plan.model;
        let weights = model.weights.iter().filter(|weight| weight.spec.site.layer.is_none());
        let shards = weights.flat_map(Weight::spans).flat_map(|span| model.checkpoint.shards_of(span));
        shards.map(|shard| model.checkpoint.shards[shard].file.as_str()).collect()
    }
}

/// Smoothing scales may be merged into a weight of floats that cannot be quantized, unless the recipe keeps it.
fn treatment(weight: &Weight, action: Action, is_kept: bool) -> Treatment {
    match action {
        Action::Encode(format, rule) => Treatment::Quantize(format, rule),
        Action::Copy | Action::Decode if !is_kept && !weight.is_quantized() && !weight.spec.is_quantizable() => {
            Treatment::Rescalable
        }
        Action::Copy | Action::CopyCodes(_) | Action::Decode => Treatment::Fixed,
    }
}
