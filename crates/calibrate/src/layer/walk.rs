//! Calibrates each block of a layer in turn, on what the quantized blocks before it give.

use narrowcast_arch::{Branch, Experts, Mixer, Mlp, Norm, Visitor};
use narrowcast_compute::{Backend, Gate};
use narrowcast_decoder::{ActivationStore, Batch};

use super::context::{BothModels, LayerCalibration, SOURCE};
use super::norm_output::BranchInputs;
use super::output_projections::PendingOutputs;
use super::stack::{Chunk, ChunkTokens, Member, Stack, SublayerKind};
use crate::Error;
use crate::gptq::{ErrorPropagation, Solver};
use crate::smoothing::Rescaling;

const ON_GRID: &str = "rounded to nearest: the source is on the format's grid";

impl<B: Backend> LayerCalibration<'_, '_, B> {
    /// Calibrates the layer, and takes the streams through it. Gives each expert's load.
    pub fn run(&self, streams: &mut BothModels<B>) -> Result<Vec<u64>, Error> {
        let mut nearest = Solver::new(self.backend, self.setup, None);
        for matrix in self.weights.iter().filter(|matrix| matrix.is_on_grid) {
            self.quantize(&mut nearest, &[(matrix, Rescaling::default())], ErrorPropagation::None)?;
            self.findings().record_fallback(ON_GRID, matrix.weight);
        }
        let mut walk = LayerWalk { calibration: self, streams, pending: Vec::new(), loads: Vec::new() };
        self.setup.layer(self.index).walk(&mut walk)?;
        Ok(walk.loads)
    }

    /// A sublayer that every token visits. `output_weights` has one for each token, or none.
    fn dense_stack(&self, branch: &Branch, kind: SublayerKind, output_weights: &[f32]) -> Stack {
        let chunk_of = |batch: &Batch| Chunk {
            tokens: ChunkTokens::Sequences(batch.clone()),
            rows: batch.tokens.clone(),
            members: 1,
            output_weights: output_weights.get(batch.tokens.clone()).unwrap_or_default().to_vec(),
        };
        let visits = self.chunks.last().map_or(0, |last| last.tokens.end);
        Stack {
            kind,
            members: vec![Member { expert: None, visits, typical_weight: 1.0 }],
            output_norm: branch.output_norm(),
            chunks: self.chunks.iter().map(chunk_of).collect(),
        }
    }

    /// The weight that the source gives a feed-forward's output at each token. Empty if it has no gate for that.
    fn output_weights(&self, mlp: &Mlp, norm: Norm, stream: &ActivationStore<B>) -> Result<Vec<f32>, Error> {
        if mlp.output_gate.is_none() {
            return Ok(Vec::new());
        }
        let backend = self.backend;
        let source = &self.layers[SOURCE];
        let mut all_logits = backend.allocate(stream.rows, 1)?;
        for Batch { tokens, .. } in self.chunks {
            let logits =
                source.output_gate_logits(mlp, source.norm(norm, stream.read(tokens.clone())?.view())?.view())?;
            backend.place(&mut all_logits, tokens.start, logits.expect("it has a gate").view())?;
        }
        let ones = backend.upload(vec![1.0; stream.rows], 1)?;
        Ok(backend.download(backend.gate(Gate::Sigmoid, all_logits.view(), ones.view())?.view())?)
    }
}

struct LayerWalk<'w, 'a, 'b, B: Backend> {
    calibration: &'w LayerCalibration<'a, 'b, B>,
    streams: &'w mut BothModels<B>,
    /// Those of the branch in progress.
    pending: Vec<PendingOutputs<B>>,
    /// How many tokens visited each expert.
    loads: Vec<u64>,
}

impl<B: Backend> LayerWalk<'_, '_, '_, B> {
    fn dense(
        &mut self,
        branch: &Branch,
        kind: SublayerKind,
        output_weights: &[f32],
        inputs: &BranchInputs<B>,
    ) -> Result<(), Error> {
        let stack = self.calibration.dense_stack(branch, kind, output_weights);
        if branch.blocks().len() == 1 {
            return self.calibration.calibrate_alone(&stack, inputs, self.streams);
        }
        self.pending.push(self.calibration.calibrate_beside_others(stack, inputs, self.streams)?);
        Ok(())
    }
}

impl<B: Backend> Visitor for LayerWalk<'_, '_, '_, B> {
    type Input = BranchInputs<B>;
    type Error = Error;

    fn normalize(&mut self, branch: &Branch) -> Result<Self::Input, Error> {
        self.calibration.branch_inputs(branch.input_norm(), self.streams)
    }

    fn mixer(&mut self, branch: &Branch, mixer: &Mixer, inputs: &Self::Input) -> Result<(), Error> {
        self.dense(branch, SublayerKind::Mixer(mixer.clone()), &[], inputs)
    }

    fn mlp(&mut self, branch: &Branch, mlp: &Mlp, inputs: &Self::Input) -> Result<(), Error> {
        let output_weights = self.calibration.output_weights(mlp, inputs.norm, &self.streams[SOURCE])?;
        self.dense(branch, SublayerKind::Mlp(*mlp), &output_weights, inputs)
    }

    fn experts(&mut self, experts: &Experts, inputs: &Self::Input) -> Result<(), Error> {
        let (pending, loads) = self.calibration.calibrate_experts(experts, inputs, self.streams)?;
        self.pending.extend(pending);
        self.loads = loads;
        Ok(())
    }

    fn finish(&mut self, inputs: Self::Input) -> Result<(), Error> {
        drop(inputs);
        self.calibration.add_pending(&std::mem::take(&mut self.pending), self.streams)
    }
}
