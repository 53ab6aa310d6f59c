//! What every step of a layer's calibration shares.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

use narrowcast_arch::{Parameter, Role, SmoothingSite};
use narrowcast_codec::Rounding;
use narrowcast_compute::{Backend, Matrix, RowFormat};
use narrowcast_decoder::{ActivationPool, ActivationStore, Batch, Decoder, LayerRunner};
use narrowcast_weights::Weight;

use crate::gptq::{ErrorPropagation, GptqTask, SmoothedWeight, Solver};
use crate::smoothing::Rescaling;
use crate::survey::LayerWeight;
use crate::{CalibrationSetup, Error, Findings, Phase, Treatment};

/// The source's activations, then the quantized model's.
pub(crate) type BothModels<B> = [ActivationStore<B>; 2];

pub(super) const SOURCE: usize = 0;
pub(super) const QUANTIZED: usize = 1;

pub(crate) struct LayerCalibration<'a, 'b, B: Backend> {
    /// At the setup's precision.
    pub backend: &'b B,
    pub pool: &'b Arc<ActivationPool<B>>,
    pub setup: &'a CalibrationSetup<'a>,
    /// The layer's number.
    pub index: usize,
    pub weights: &'b [LayerWeight<'a>],
    pub sites: Vec<SmoothingSite>,
    /// The runs of tokens that pass together.
    pub chunks: &'b [Batch],
    /// Every token's id.
    pub ids: &'b [u32],
    /// For each slot that layers share, a store for each model.
    pub shared: Mutex<&'b mut [Vec<ActivationStore<B>>]>,
    /// The source, and the model as far as it has been quantized.
    pub decoders: [&'b Decoder<'a, B>; 2],
    /// Those two at this layer.
    pub layers: [LayerRunner<'b, B>; 2],
    pub findings: Mutex<&'b mut Findings>,
}

impl<'a, 'b, B: Backend> LayerCalibration<'a, 'b, B> {
    pub(super) fn find_weight(
        &self,
        expert: Option<usize>,
        role: Role,
        parameter: Parameter,
    ) -> Option<&'b LayerWeight<'a>> {
        self.weights.iter().find(|candidate| {
            let spec = &candidate.weight.spec;
            spec.site.expert == expert && spec.role == role && spec.parameter == parameter
        })
    }

    /// Quantizes a stack of matrices that are treated alike into the stash, and records any fallback.
    pub(super) fn quantize(
        &self,
        solver: &mut Solver<B>,
        matrices: &[(&LayerWeight, Rescaling)],
        propagation: ErrorPropagation<B>,
    ) -> Result<(), Error> {
        let Treatment::Quantize(format, rule) = matrices[0].0.treatment else { return Ok(()) };
        self.begin(Phase::Gptq);
        let matrices = Vec::from_iter(
            matrices.iter().map(|&(matrix, rescaling)| SmoothedWeight { weight: matrix.weight, rescaling }),
        );
        let fallbacks =
            solver.quantize(&GptqTask { matrices: &matrices, rounding: Rounding { format, rule }, propagation })?;
        for (SmoothedWeight { weight, .. }, fallback) in matrices.into_iter().zip(fallbacks) {
            self.record_rounded(weight, fallback);
        }
        Ok(())
    }

    pub(super) fn record_rounded(&self, weight: &Weight, fallback: Option<&str>) {
        if let Some(reason) = fallback {
            self.findings().record_fallback(reason, weight);
        }
        (self.setup.progress)(weight.bytes());
    }

    /// A store for each model, with the rows that `rows_of` gives for that model and some tokens.
    pub(super) fn stores_of(
        &self,
        width: usize,
        rows_of: impl Fn(usize, Range<usize>) -> Result<Matrix<B>, Error>,
    ) -> Result<BothModels<B>, Error> {
        let filled = |model| {
            let mut store = ActivationStore::new(self.pool, self.ids.len(), RowFormat::f32(width))?;
            for Batch { tokens, .. } in self.chunks {
                store.write(tokens.start, rows_of(model, tokens.clone())?.view())?;
            }
            Ok::<_, Error>(store)
        };
        Ok([filled(SOURCE)?, filled(QUANTIZED)?])
    }

    pub(super) fn zero_stores(&self, width: usize) -> Result<BothModels<B>, Error> {
        self.stores_of(width, |_, tokens| Ok(self.backend.zeros(tokens.len(), width)?))
    }

    /// Has `change` alter each model's store, some tokens at a time.
    pub(super) fn change_stores(
        &self,
        stores: &mut BothModels<B>,
        change: impl Fn(usize, Range<usize>, &mut Matrix<B>) -> Result<(), Error>,
    ) -> Result<(), Error> {
        for (model, store) in stores.iter_mut().enumerate() {
            for Batch { tokens, .. } in self.chunks {
                let mut values = store.read(tokens.clone())?;
                change(model, tokens.clone(), &mut values)?;
                store.write(tokens.start, values.view())?;
            }
        }
        Ok(())
    }

    pub(super) fn begin(&self, phase: Phase) {
        (self.setup.begin_phase)(phase);
    }

    pub(super) fn findings(&self) -> MutexGuard<'_, &'b mut Findings> {
        self.findings.lock().expect("nothing panics under this lock")
    }
}
