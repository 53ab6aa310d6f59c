//! Calibrates each block of a layer in turn, on what the quantized blocks before it give.

use narrowcast_arch::{Branch, Experts, Mixer, Mlp, Visitor};
use narrowcast_compute::{Backend, Gate};
use narrowcast_decoder::Batch;

use super::context::{BothModels, LayerCalibration, SOURCE};
use super::norm_output::BranchInputs;
use super::sublayer::{Sublayer, SublayerKind};
use crate::Error;
use crate::gptq::{ErrorPropagation, Solver};
use crate::smoothing::Rescaling;

const ON_GRID: &str = "rounded to nearest: the source is on the format's grid";

impl<'a, B: Backend> LayerCalibration<'a, '_, B> {
    /// Calibrates the layer, and takes the streams through it. Gives each expert's load.
    pub fn run(&self, streams: &mut BothModels<'a, B>) -> Result<Vec<u64>, Error> {
        let mut nearest = Solver::new(self.backend, self.setup, None);
        for matrix in self.weights.iter().filter(|matrix| matrix.is_on_grid) {
            self.quantize(&mut nearest, matrix, Rescaling::default(), ErrorPropagation::None)?;
            self.findings().record_fallback(ON_GRID, matrix.weight);
        }
        let mut walk = LayerWalk { calibration: self, streams, loads: Vec::new() };
        self.setup.layer(self.index).walk(&mut walk)?;
        Ok(walk.loads)
    }

    /// A sublayer that every token visits.
    fn dense_sublayer(&self, branch: &Branch, kind: SublayerKind, output_weights: Vec<f32>) -> Sublayer {
        Sublayer {
            kind,
            expert: None,
            output_norm: branch.output_norm(),
            is_alone: branch.blocks().len() == 1,
            tokens: Vec::from_iter(0..output_weights.len()),
            output_weights,
            chunks: self.chunks.to_vec(),
        }
    }

    /// The weight that the source gives a feed-forward's output at each token.
    fn output_weights(&self, mlp: &Mlp, inputs: &BranchInputs<B>) -> Result<Vec<f32>, Error> {
        if mlp.output_gate.is_none() {
            return Ok(vec![1.0; inputs.token_count()]);
        }
        let backend = self.backend;
        let mut weights = Vec::new();
        for Batch { tokens, .. } in self.chunks {
            let ones = backend.upload(vec![1.0; tokens.len()], 1)?;
            let logits = self.source.output_gate_logits(mlp, inputs.values[SOURCE].read(tokens.clone())?.view())?;
            let gates = match logits {
                Some(logits) => backend.gate(Gate::Sigmoid, logits.view(), ones.view())?,
                None => ones,
            };
            weights.extend(backend.download(gates.view())?);
        }
        Ok(weights)
    }
}

struct LayerWalk<'w, 'a, 'b, B: Backend> {
    calibration: &'w LayerCalibration<'a, 'b, B>,
    streams: &'w mut BothModels<'a, B>,
    /// How many tokens visited each expert.
    loads: Vec<u64>,
}

impl<'a, B: Backend> Visitor for LayerWalk<'_, 'a, '_, B> {
    type Input = BranchInputs<'a, B>;
    type Error = Error;

    fn normalize(&mut self, branch: &Branch) -> Result<Self::Input, Error> {
        self.calibration.branch_inputs(branch.input_norm(), self.streams)
    }

    fn mixer(&mut self, branch: &Branch, mixer: &Mixer, inputs: &Self::Input) -> Result<(), Error> {
        let output_weights = vec![1.0; inputs.token_count()];
        let sublayer = self.calibration.dense_sublayer(branch, SublayerKind::Mixer(mixer.clone()), output_weights);
        self.calibration.calibrate_sublayers(&[sublayer], inputs, self.streams)
    }

    fn mlp(&mut self, branch: &Branch, mlp: &Mlp, inputs: &Self::Input) -> Result<(), Error> {
        let output_weights = self.calibration.output_weights(mlp, inputs)?;
        let sublayer = self.calibration.dense_sublayer(branch, SublayerKind::Mlp(*mlp), output_weights);
        self.calibration.calibrate_sublayers(&[sublayer], inputs, self.streams)
    }

    fn experts(&mut self, experts: &Experts, inputs: &Self::Input) -> Result<(), Error> {
        self.loads = self.calibration.calibrate_experts(experts, inputs, self.streams)?;
        Ok(())
    }
}
