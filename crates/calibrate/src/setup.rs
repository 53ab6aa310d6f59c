//! What a calibration is given.

use std::path::Path;

use narrowcast_arch::Layer;
use narrowcast_codec::{Format, Kernels, ScaleRule};
use narrowcast_compute::{Backend, Precision, RowFormat};
use narrowcast_decoder::{Batch, Decoder, RunnableModel, pack};
use narrowcast_weights::{Overrides, RoundedWeights, Stash, Weight};

use crate::{Error, MemoryPlan, Phase};

/// What may become of a weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Treatment {
    /// It is rounded to a format.
    Quantize(Format, ScaleRule),
    /// It keeps its float type, and smoothing may rescale it.
    Rescalable,
    /// It keeps its values.
    Fixed,
}

/// Everything but the device.
pub struct CalibrationSetup<'a> {
    /// The source.
    pub runnable: &'a RunnableModel<'a>,
    /// One for each of its weights.
    pub treatments: &'a [Treatment],
    /// The tokens to calibrate on.
    pub sequences: &'a [Vec<u32>],
    /// How many of those, from the first on, count towards the experts' loads.
    pub load_tokens: usize,
    /// Other tokens, to judge the result on.
    pub held_out: &'a [Vec<u32>],
    /// The numbers of those among them that count.
    pub counted_held_out: &'a [usize],
    /// Without it, weights are rounded to nearest, and the run only measures.
    pub gptq: bool,
    /// Whether smoothing scales may be merged into the weights.
    pub smooth: bool,
    /// That of the forward passes and of the sums over tokens. Factorizations and GPTQ itself are always f32.
    pub precision: Precision,
    /// How the memory is divided.
    pub memory: MemoryPlan,
    /// For activations, if they spill.
    pub scratch: &'a Path,
    /// For the results.
    pub stash: &'a Stash,
    /// For rounding to nearest.
    pub kernels: Kernels,
    /// Is called with the source's size of each weight that has been quantized.
    pub progress: &'a (dyn Fn(u64) + Sync),
    /// Is called at the start of each phase. Where a CPU has several experts in progress, their phases overlap.
    pub begin_phase: &'a (dyn Fn(Phase) + Sync),
}

impl<'a> CalibrationSetup<'a> {
    pub(crate) fn weights(&self) -> impl Iterator<Item = (&'a Weight, Treatment)> + use<'a> {
        self.runnable.model.weights.iter().zip(self.treatments.iter().copied())
    }

    /// One layer's weights, rounded to nearest.
    pub(crate) fn plain_rounding(&self, layer: usize) -> RoundedWeights<'a> {
        let of_layer = self.weights().filter(|(weight, _)| weight.spec.site.layer == Some(layer));
        let roundings = of_layer.filter_map(|(weight, treatment)| match treatment {
            Treatment::Quantize(format, rule) => Some((weight, (format, rule))),
            Treatment::Rescalable | Treatment::Fixed => None,
        });
        RoundedWeights::new(self.runnable.model, roundings, self.kernels)
    }

    pub(crate) fn layer(&self, index: usize) -> &'a Layer {
        &self.runnable.architecture.layers[index]
    }

    /// The widths of the matrices that each model passes from layer to layer.
    pub(crate) fn state_widths(&self) -> Vec<usize> {
        self.runnable.state_widths(self.sequences.iter().chain(self.held_out).map(Vec::len).max().unwrap_or(0))
    }

    pub(crate) fn source_decoder<B: Backend>(&self, backend: &B) -> Decoder<'a, B> {
        Decoder::new(self.runnable, backend, self.memory.sizes.limits, false)
    }

    /// It rounds the inputs that the output declares to be rounded under static scales.
    pub(crate) fn quantized_decoder<'b, B: Backend>(
        &'b self,
        backend: &B,
        weights: &'b dyn Overrides,
    ) -> Decoder<'b, B> {
        Decoder::new(self.runnable, backend, self.memory.sizes.limits, true).with_overrides(weights)
    }

    /// The runs of sequences that pass together.
    pub(crate) fn chunks(&self, sequences: &[Vec<u32>]) -> Vec<Batch> {
        pack(&Vec::from_iter(sequences.iter().map(Vec::len)), self.memory.sizes.chunk_tokens)
    }

    /// The same for a plain forward pass.
    pub(crate) fn passes(&self, sequences: &[Vec<u32>]) -> Vec<Batch> {
        pack(&Vec::from_iter(sequences.iter().map(Vec::len)), self.memory.sizes.pass_tokens)
    }

    pub(crate) fn overflow(&self) -> Error {
        let problem = "describes a model that overflows f32 on the calibration text. Check its scales and its settings";
        narrowcast_weights::Error::config(&self.runnable.model.checkpoint, problem).into()
    }
}

/// How the input of an output projection waits. An engine has it in BF16 too. The streams are sums over all layers, and
/// stay in f32.
pub(crate) fn projection_inputs(width: usize, precision: Precision) -> RowFormat {
    RowFormat { columns: width, is_bf16: precision == Precision::Mixed }
}
