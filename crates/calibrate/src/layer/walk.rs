//! Calibrates each block of a layer in turn, on what the quantized blocks before it give.

use narrowcast_arch::{Branch, Connection, Experts, Mixer, Mlp, Norm, ResidualRule, Visitor};
use narrowcast_compute::{Backend, Gate};
use narrowcast_decoder::{ActivationStore, Batch};

use super::context::{BothModels, LayerCalibration, SOURCE};
use super::norm_output::BranchInputs;
use super::output_projections::PendingOutputs;
use super::stack::{Chunk, ChunkTokens, Member, Stack, SublayerKind};
use crate::gptq::{ErrorPropagation, Solver};
use crate::smoothing::Rescaling;
use crate::{Error, Phase};

const ON_GRID: &str = "rounded to nearest: the source is on the format's grid";

impl<B: Backend> LayerCalibration<'_, '_, B> {
    /// Calibrates the layer, and takes the streams through it. Gives each expert's load.
    pub fn run(&self, streams: &mut BothModels<B>) -> Result<Vec<u64>, Error> {
        let mut nearest = Solver::new(self.backend, self.setup, None);
        for matrix in self.weights.iter().filter(|matrix| matrix.is_on_grid) {
            self.quantize(&mut nearest, &[(matrix, Rescaling::default())], ErrorPropagation::None)?;
            self.findings().record_fallback(ON_GRID, matrix.weight);
        }
        let mut walk = LayerWalk {
            calibration: self,
            streams,
            collapsed: None,
            sums: None,
            pending: Vec::new(),
            expert_sums: None,
            loads: Vec::new(),
        };
        self.setup.layer(self.index).walk(&mut walk)?;
        if self.layers[SOURCE].has_ending() {
            self.change_stores(walk.streams, |model, tokens, stream| {
                self.layers[model].end(stream, &self.ids[tokens])
            })?;
        }
        Ok(walk.loads)
    }

    /// A sublayer that every token visits. `output_weights` has one for each token, or none.
    fn dense_stack(&self, branch: &Branch, kind: SublayerKind, output_weights: &[f32]) -> Stack {
        let chunk_of = |batch: &Batch| Chunk {
            tokens: ChunkTokens::Sequences(batch.clone()),
            rows: batch.tokens.clone(),
            members: 1,
            output_weights: output_weights.get(batch.tokens.clone()).unwrap_or_default().to_vec(),
            input_weights: Vec::new(),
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
    /// What the connection in progress reads, unless that is the streams.
    collapsed: Option<BothModels<B>>,
    /// The sums of its outputs, unless they go straight to the streams.
    sums: Option<BothModels<B>>,
    /// Those of the branch in progress.
    pending: Vec<PendingOutputs<B>>,
    /// The sums of that branch's routed experts, if something follows them.
    expert_sums: Option<(Branch, Experts, BothModels<B>)>,
    /// How many tokens visited each expert.
    loads: Vec<u64>,
}

impl<B: Backend> LayerWalk<'_, '_, '_, B> {
    /// What the branch in progress normalizes.
    fn sources(&self) -> &BothModels<B> {
        self.collapsed.as_ref().unwrap_or(self.streams)
    }

    /// What it adds to.
    fn targets(&mut self) -> &mut BothModels<B> {
        self.sums.as_mut().unwrap_or(self.streams)
    }

    fn dense(
        &mut self,
        branch: &Branch,
        kind: SublayerKind,
        output_weights: &[f32],
        inputs: &BranchInputs<B>,
    ) -> Result<(), Error> {
        let stack = self.calibration.dense_stack(branch, kind, output_weights);
        if branch.blocks().len() == 1 && self.sums.is_none() {
            return self.calibration.calibrate_alone(&stack, inputs, self.streams);
        }
        self.pending.push(self.calibration.calibrate_beside_others(stack, inputs, self.sources())?);
        Ok(())
    }
}

impl<B: Backend> Visitor for LayerWalk<'_, '_, '_, B> {
    type Input = BranchInputs<B>;
    type Error = Error;

    fn open(&mut self, connection: &Connection) -> Result<(), Error> {
        let calibration = self.calibration;
        let hidden = calibration.setup.runnable.architecture.hidden;
        if let ResidualRule::Hyper(_) = connection.rule {
            calibration.begin(Phase::InputStatistics);
            self.collapsed = Some(calibration.stores_of(hidden, |model, tokens| {
                let collapsed = calibration.layers[model].read(connection, self.streams[model].read(tokens)?.view())?;
                Ok(collapsed.expect("a hyper-connection reads a sum of the streams"))
            })?);
        }
        if connection.rule != ResidualRule::Add {
            self.sums = Some(calibration.zero_stores(hidden)?);
        }
        Ok(())
    }

    fn normalize(&mut self, branch: &Branch) -> Result<Self::Input, Error> {
        self.calibration.branch_inputs(branch.input_norm(), self.sources())
    }

    fn mixer(&mut self, branch: &Branch, mixer: &Mixer, inputs: &Self::Input) -> Result<(), Error> {
        self.dense(branch, SublayerKind::Mixer(mixer.clone()), &[], inputs)
    }

    fn mlp(&mut self, branch: &Branch, mlp: &Mlp, inputs: &Self::Input) -> Result<(), Error> {
        let output_weights = self.calibration.output_weights(mlp, branch.input_norm(), &self.sources()[SOURCE])?;
        self.dense(branch, SublayerKind::Mlp(*mlp), &output_weights, inputs)
    }

    fn experts(&mut self, branch: &Branch, experts: &Experts, inputs: &Self::Input) -> Result<(), Error> {
        let calibration = self.calibration;
        let sources = self.sources();
        let visits = calibration.route(experts, inputs, &sources[SOURCE])?;
        let width = experts.hidden(calibration.setup.runnable.architecture.hidden);
        let (pending, loads) = if experts.latent.is_some() {
            let latents = calibration.stores_of(width, |model, tokens| {
                let layer = &calibration.layers[model];
                let input = layer.norm(branch.input_norm(), sources[model].read(tokens)?.view())?;
                Ok(layer.expert_input(experts, input.view())?.expect("these experts have a latent"))
            })?;
            let consumers = experts.mlp.input_projections().iter().map(|(projection, _)| projection.role).collect();
            calibration.calibrate_experts(
                experts,
                visits,
                &calibration.latent_inputs(consumers, &latents, inputs)?,
                &latents,
            )?
        } else {
            calibration.calibrate_experts(experts, visits, inputs, sources)?
        };
        self.loads = loads;
        if branch.sums_apart(experts) {
            let mut sums = calibration.zero_stores(width)?;
            calibration.add_pending(&pending, &mut sums)?;
            self.expert_sums = Some((branch.clone(), *experts, sums));
        } else {
            self.pending.extend(pending);
        }
        Ok(())
    }

    fn finish(&mut self, inputs: Self::Input) -> Result<(), Error> {
        drop(inputs);
        let calibration = self.calibration;
        if let Some((branch, experts, sums)) = self.expert_sums.take() {
            calibration.change_stores(self.targets(), |model, tokens, target| {
                let output = calibration.layers[model].expert_output(&branch, &experts, sums[model].read(tokens)?)?;
                Ok(calibration.backend.add_scaled(target, output.view(), 1.0)?)
            })?;
        }
        calibration.add_pending(&std::mem::take(&mut self.pending), self.targets())
    }

    fn close(&mut self, connection: &Connection) -> Result<(), Error> {
        let calibration = self.calibration;
        self.collapsed = None;
        let Some(sums) = self.sums.take() else { return Ok(()) };
        calibration.change_stores(self.streams, |model, tokens, stream| {
            calibration.layers[model].join(connection, stream, sums[model].read(tokens)?.view())
        })
    }
}
