//! What a calibration is given.

use std::path::Path;

use narrowcast_arch::Layer;
use narrowcast_codec::{Format, Kernels, ScaleRule};
use narrowcast_compute::Backend;
use narrowcast_decoder::{ActivationStore, Batch, Decoder, LayerCosts, RunnableModel, StageLimits, pack};
use narrowcast_weights::{Stash, Weight};

use crate::{Error, MemoryPlan};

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
    /// Other tokens, to judge the result on.
    pub held_out: &'a [Vec<u32>],
    /// The numbers of those among them that count.
    pub counted_held_out: &'a [usize],
    /// Without it, weights are rounded to nearest, and the run only measures.
    pub gptq: bool,
    /// Whether smoothing scales may be merged into the weights.
    pub smooth: bool,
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
}

impl<'a> CalibrationSetup<'a> {
    pub(crate) fn weights(&self) -> impl Iterator<Item = (&'a Weight, Treatment)> + use<'a> {
        self.runnable.model.weights.iter().zip(self.treatments.iter().copied())
    }

    pub(crate) fn layer(&self, index: usize) -> &'a Layer {
        &self.runnable.architecture.layers[index]
    }

    pub(crate) fn decoder<B: Backend>(&self, backend: &'a B) -> Decoder<'a, B> {
        let limits = StageLimits::of(B::BATCH_TOKENS, &LayerCosts::of(self.runnable.architecture));
        Decoder::new(self.runnable, backend, limits, false)
    }

    pub(crate) fn activation_store<B: Backend>(
        &self,
        backend: &'a B,
        shape: [usize; 2],
    ) -> Result<ActivationStore<'a, B>, Error> {
        ActivationStore::new(backend, shape, self.memory.spills.then_some(self.scratch))
    }

    /// Writes the residual stream of some sequences before the first layer.
    pub(crate) fn embed<B: Backend>(
        &self,
        decoder: &Decoder<B>,
        sequences: &[Vec<u32>],
        stream: &mut ActivationStore<B>,
    ) -> Result<(), Error> {
        let ids = sequences.concat();
        for Batch { tokens, .. } in chunks::<B>(sequences) {
            stream.write(tokens.start, decoder.embed(&ids[tokens])?.view())?;
        }
        Ok(())
    }

    pub(crate) fn overflow(&self) -> Error {
        let problem = "describes a model that overflows f32 on the calibration text. Check its scales and its settings";
        narrowcast_weights::Error::config(&self.runnable.model.checkpoint, problem).into()
    }
}

/// The runs of tokens that pass together. They depend on no setting, so that no setting changes a sum.
pub(crate) fn chunks<B: Backend>(sequences: &[Vec<u32>]) -> Vec<Batch> {
    let lengths: Vec<_> = sequences.iter().map(Vec::len).collect();
    pack(&lengths, B::BATCH_TOKENS)
}
