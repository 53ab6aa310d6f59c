//! What every step of a layer's calibration shares.

use std::sync::{Mutex, MutexGuard};

use narrowcast_arch::{Parameter, Role, SmoothingSite};
use narrowcast_compute::Backend;
use narrowcast_decoder::{ActivationStore, Batch, LayerRunner};

use crate::gptq::{ErrorPropagation, GptqTask, Solver};
use crate::smoothing::Rescaling;
use crate::survey::LayerWeight;
use crate::{CalibrationSetup, Error, Findings, Treatment};

/// The source's activations, then the quantized model's.
pub(crate) type BothModels<'a, B> = [ActivationStore<'a, B>; 2];

pub(super) const SOURCE: usize = 0;
pub(super) const QUANTIZED: usize = 1;

pub(crate) struct LayerCalibration<'a, 'b, B: Backend> {
    pub backend: &'a B,
    pub setup: &'a CalibrationSetup<'a>,
    /// The layer's number.
    pub index: usize,
    pub weights: &'b [LayerWeight<'a>],
    pub sites: Vec<SmoothingSite>,
    /// The runs of tokens that pass together.
    pub chunks: &'b [Batch],
    pub source: LayerRunner<'b, B>,
    /// The layer as far as it has been quantized.
    pub quantized: LayerRunner<'b, B>,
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

    /// Quantizes a matrix into the stash, and records any fallback.
    pub(super) fn quantize(
        &self,
        solver: &mut Solver<B>,
        matrix: &LayerWeight,
        rescaling: Rescaling,
        propagation: ErrorPropagation<B>,
    ) -> Result<(), Error> {
        let Treatment::Quantize(format, rule) = matrix.treatment else { return Ok(()) };
        let weight = matrix.weight;
        if let Some(reason) = solver.quantize(&GptqTask { weight, format, rule, rescaling, propagation })? {
            self.findings().record_fallback(reason, weight);
        }
        (self.setup.progress)(weight.bytes());
        Ok(())
    }

    pub(super) fn findings(&self) -> MutexGuard<'_, &'b mut Findings> {
        self.findings.lock().expect("nothing panics under this lock")
    }
}
