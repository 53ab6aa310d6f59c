//! One layer: attention, then the feed-forward, each calibrated on what the quantized model before it gives.

mod experts;
mod inputs;
mod sublayer;

use std::sync::{Mutex, MutexGuard};

use narrowcast_arch::{Branch, Experts, Mixer, Mlp, Norm, Parameter, Role, SmoothingSite, Visitor};
use narrowcast_compute::{Axis, Backend, Gate, Matrix};
use narrowcast_decoder::{ActivationStore, Batch, LayerRunner};

use self::inputs::InputStatistics;
use self::sublayer::{Sublayer, SublayerKind};
use crate::gptq::{ErrorPropagation, GptqTask, Solver};
use crate::smoothing::Rescaling;
use crate::survey::LayerWeight;
use crate::{CalibrationSetup, Error, Findings, Treatment};

/// The source's activations, then the quantized model's.
pub(crate) type BothModels<'a, B> = [ActivationStore<'a, B>; 2];

pub(crate) struct LayerCalibration<'a, 'b, B: Backend> {
    pub backend: &'a B,
    pub setup: &'a CalibrationSetup<'a>,
    pub index: usize,
    pub members: &'b [LayerWeight<'a>],
    pub sites: Vec<SmoothingSite>,
    pub chunks: &'b [Batch],
    pub source: LayerRunner<'b, B>,
    /// The layer as far as it has been calibrated.
    pub revised: LayerRunner<'b, B>,
    pub findings: Mutex<&'b mut Findings>,
}

/// A norm's output in both models, before any fold, and what is known of it.
struct BranchInputs<'a, B: Backend> {
    values: BothModels<'a, B>,
    site: InputStatistics<B>,
    /// How much an error in each token's stream counts: the next norm divides it by the stream's size.
    token_weights: Vec<f32>,
}

impl<'a, 'b, B: Backend> LayerCalibration<'a, 'b, B> {
    /// Calibrates the layer, and takes the streams through it. Gives each expert's load.
    pub fn run(&self, streams: &mut BothModels<'a, B>) -> Result<Vec<u64>, Error> {
        let mut nearest = Solver::new(self.backend, self.setup, None);
        for member in self.members.iter().filter(|member| member.is_on_grid) {
            self.quantize(&mut nearest, member, Rescaling::default(), ErrorPropagation::None)?;
            self.findings()
                .fall_back("rounded to nearest: the source is on the format's grid, or nearly so", member.weight);
        }
        let mut walk = LayerWalk { calibration: self, streams, loads: Vec::new() };
        self.setup.layer(self.index).walk(&mut walk)?;
        Ok(walk.loads)
    }

    /// A block that every token visits, with the weight on its output at each.
    fn visited_by_all(&self, branch: &Branch, kind: SublayerKind, weights: Vec<f32>) -> Sublayer {
        Sublayer {
            kind,
            expert: None,
            output_norm: branch.output_norm(),
            is_alone: branch.blocks().len() == 1,
            tokens: Vec::from_iter(0..weights.len()),
            weights,
            chunks: self.chunks.to_vec(),
        }
    }

    fn normalize(&self, norm: Norm, streams: &BothModels<'a, B>) -> Result<BranchInputs<'a, B>, Error> {
        let activation_store = || self.setup.activation_store(self.backend, streams[0].shape);
        let mut values = [activation_store()?, activation_store()?];
        let mut sizes = Vec::new();
        let mut moments = self.moments(norm)?;
        for Batch { tokens, .. } in self.chunks {
            let mut normalize = |side: usize| {
                let stream = streams[side].read(tokens.clone())?;
                if side == 0 {
                    sizes.extend(self.backend.squares(stream.view(), Axis::Rows)?);
                }
                let normed = self.source.norm(norm, stream.view())?;
                values[side].write(tokens.start, normed.view()).map(|()| normed)
            };
            let normed = [normalize(0)?, normalize(1)?];
            moments.as_mut().map_or(Ok(()), |moments| moments.add(self.backend, normed))?;
        }
        if !sizes.iter().all(|size| size.is_finite()) {
            return Err(self.setup.overflow());
        }
        let mut sorted = sizes.clone();
        let median = *sorted.select_nth_unstable_by(sizes.len() / 2, f32::total_cmp).1;

        let token_weights = sizes.iter().map(|size| (median / size).sqrt().min(2.0)).collect();
        Ok(BranchInputs { values, site: self.settle(norm, moments)?, token_weights })
    }

    /// The weight that the source gives a feed-forward's output at each token.
    fn output_weights(&self, mlp: &Mlp, inputs: &BranchInputs<B>) -> Result<Vec<f32>, Error> {
        if mlp.output_gate.is_none() {
            return Ok(vec![1.0; inputs.token_weights.len()]);
        }
        let mut weights = Vec::new();
        for Batch { tokens, .. } in self.chunks {
            let ones = self.backend.upload(vec![1.0; tokens.len()], 1)?;
            let logits = self.source.output_gate_logits(mlp, inputs.values[0].read(tokens.clone())?.view())?;
            let gated =
                logits.map(|logits| self.backend.gate(Gate::Sigmoid, logits.view(), ones.view())).transpose()?;
            weights.extend(self.backend.download(gated.as_ref().unwrap_or(&ones).view())?);
        }
        Ok(weights)
    }

    fn member(&self, expert: Option<usize>, role: Role, part: Parameter) -> Option<&'b LayerWeight<'a>> {
        self.members.iter().find(|LayerWeight { weight, .. }| {
            (weight.spec.site.expert, weight.spec.role, weight.spec.parameter) == (expert, role, part)
        })
    }

    fn quantize(
        &self,
        solver: &mut Solver<B>,
        member: &LayerWeight,
        rescaling: Rescaling,
        propagation: ErrorPropagation<B>,
    ) -> Result<(), Error> {
        let LayerWeight { weight, treatment: Treatment::Quantize(format, rule), .. } = *member else { return Ok(()) };
        if let Some(reason) = solver.quantize(&GptqTask { weight, format, rule, rescaling, propagation })? {
            self.findings().fall_back(reason, weight);
        }
        (self.setup.progress)(weight.bytes());
        Ok(())
    }

    /// Some tokens' input to a sublayer of the quantized model.
    fn smoothed_input(&self, inputs: &BranchInputs<B>, tokens: &[usize]) -> Result<Matrix<B>, Error> {
        let mut input = inputs.values[1].gather(tokens)?;
        if !inputs.site.factors.is_empty() {
            self.backend.rescale(&mut input, Axis::Columns, &crate::smoothing::reciprocals(&inputs.site.factors))?;
        }
        Ok(input)
    }

    fn findings(&self) -> MutexGuard<'_, &'b mut Findings> {
        self.findings.lock().expect("nothing panics under this lock")
    }
}

/// Calibrates each block of a layer in turn, on what the quantized blocks before it give.
struct LayerWalk<'w, 'a, 'b, B: Backend> {
    calibration: &'w LayerCalibration<'a, 'b, B>,
    streams: &'w mut BothModels<'a, B>,
    loads: Vec<u64>,
}

impl<'a, B: Backend> Visitor for LayerWalk<'_, 'a, '_, B> {
    type Input = BranchInputs<'a, B>;
    type Error = Error;

    fn normalize(&mut self, branch: &Branch) -> Result<Self::Input, Error> {
        self.calibration.normalize(branch.input_norm(), self.streams)
    }

    fn mixer(&mut self, branch: &Branch, mixer: &Mixer, inputs: &Self::Input) -> Result<(), Error> {
        let weights = vec![1.0; inputs.token_weights.len()];
        let sublayer = self.calibration.visited_by_all(branch, SublayerKind::Mixer(mixer.clone()), weights);
        self.calibration.add_sublayers(&[sublayer], inputs, self.streams)
    }

    fn mlp(&mut self, branch: &Branch, mlp: &Mlp, inputs: &Self::Input) -> Result<(), Error> {
        let weights = self.calibration.output_weights(mlp, inputs)?;
        let sublayer = self.calibration.visited_by_all(branch, SublayerKind::Mlp(*mlp), weights);
        self.calibration.add_sublayers(&[sublayer], inputs, self.streams)
    }

    fn experts(&mut self, experts: &Experts, inputs: &Self::Input) -> Result<(), Error> {
        self.loads = self.calibration.add_experts(experts, inputs, self.streams)?;
        Ok(())
    }
}
