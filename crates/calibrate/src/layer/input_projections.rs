//! Runs the source through a stack, and calibrates every matrix that comes before its output projections.

use narrowcast_arch::{Mixer, Norm};
use narrowcast_compute::{Axis, Backend, Matrix};
use narrowcast_decoder::ActivationStore;

use super::context::{BothModels, LayerCalibration, QUANTIZED, SOURCE};
use super::norm_output::{BranchInputs, InputStatistics};
use super::smooth::OutputSmoothing;
use super::stack::{Member, Stack, SublayerKind};
use crate::gptq::{ErrorPropagation, Hessians, Solver};
use crate::smoothing::Rescaling;
use crate::{Error, Phase};

/// An expert's Hessian gets a prior: this many tokens' worth of the whole layer's.
const PRIOR_TOKENS: usize = 512;
/// The prior rests on all of the layer's tokens, so for damping it counts as more tokens than its weight alone would.
const PRIOR_TOKENS_FOR_DAMPING: usize = 8 * PRIOR_TOKENS;

/// What a stack's output projections read in the source.
pub(super) struct SourceActivations<B: Backend> {
    /// Before smoothing.
    pub values: ActivationStore<B>,
    /// For each member.
    pub smoothing: Vec<OutputSmoothing>,
}

impl<B: Backend> LayerCalibration<'_, '_, B> {
    /// The source runs first, since its activations decide the smoothing scales that go into these matrices' rows.
    pub(super) fn calibrate_input_projections(
        &self,
        stack: &Stack,
        inputs: &BranchInputs<B>,
        streams: &BothModels<B>,
    ) -> Result<SourceActivations<B>, Error> {
        let source = self.run_source(stack, inputs, &streams[SOURCE])?;
        let statistics = &inputs.statistics;
        if stack.members[0].expert.is_some() {
            let matrices = self.expert_hessians(stack, inputs, &streams[QUANTIZED])?;
            let tokens_of = |member: &Member| statistics.tokens.min(member.visits + PRIOR_TOKENS_FOR_DAMPING);
            let tokens = Vec::from_iter(stack.members.iter().map(tokens_of));
            let hessians = matrices.as_ref().map(|matrices| Hessians { matrices: matrices.view(), tokens: &tokens });
            self.calibrate_consumers(stack, statistics, hessians, &source.smoothing)?;
            return Ok(source);
        }
        self.calibrate_consumers(stack, statistics, statistics.hessians(), &source.smoothing)?;
        if matches!(stack.kind, SublayerKind::Mixer(Mixer::Latent(_) | Mixer::Compressed(_))) {
            for norm in [Norm::QueryLatent, Norm::KvLatent] {
                let statistics = self.latent_statistics(stack, inputs, norm, streams)?;
                self.calibrate_consumers(stack, &statistics, statistics.hessians(), &source.smoothing)?;
            }
        }
        if let SublayerKind::Mixer(Mixer::Compressed(attention)) = &stack.kind {
            self.calibrate_grouped(stack, attention, inputs, &streams[QUANTIZED], &source.smoothing[0])?;
        }
        Ok(source)
    }

    fn run_source(
        &self,
        stack: &Stack,
        inputs: &BranchInputs<B>,
        stream: &ActivationStore<B>,
    ) -> Result<SourceActivations<B>, Error> {
        self.begin(Phase::SourcePass);
        let backend = self.backend;
        let mut values = self.new_store(stack)?;
        if stack.chunks.is_empty() {
            let smoothing = stack.members.iter().map(|_| OutputSmoothing::default()).collect();
            return Ok(SourceActivations { values, smoothing });
        }
        let width = values.format.columns;
        let mut squares = backend.zeros(stack.members.len(), width)?;
        self.with_staged(SOURCE, stack, &self.input_roles(stack), || {
            for chunk in &stack.chunks {
                let mut activated =
                    self.activate(SOURCE, stack, chunk, self.input(SOURCE, chunk, inputs.norm, stream)?)?;
                values.write(chunk.rows.start, activated.view())?;
                backend.rescale(&mut activated, Axis::Rows, &chunk.row_weights(inputs))?;
                backend.add_column_squares(&mut squares, activated.view(), chunk.members)?;
            }
            Ok(())
        })?;
        let squares = backend.download(squares.view())?;
        let projections = self.matrices(stack, stack.output_role()).into_iter().zip(squares.chunks(width));
        let smoothing = projections.map(|(projection, squares)| self.smooth_projection_input(projection, squares));
        Ok(SourceActivations { values, smoothing: smoothing.collect::<Result<_, _>>()? })
    }

    /// Those of one of the norms inside latent or compressed attention, which is then smoothed.
    fn latent_statistics(
        &self,
        stack: &Stack,
        inputs: &BranchInputs<B>,
        norm: Norm,
        streams: &BothModels<B>,
    ) -> Result<InputStatistics<B>, Error> {
        self.begin(Phase::InputStatistics);
        let mut moments = self.empty_moments(norm)?;
        if let Some(moments) = &mut moments {
            for chunk in &stack.chunks {
                let latent = |model: usize| {
                    self.layers[model].latent(norm, self.input(model, chunk, inputs.norm, &streams[model])?.view())
                };
                moments.add(self.backend, latent(SOURCE)?, latent(QUANTIZED)?)?;
            }
        }
        self.smooth_and_summarize(norm, moments)
    }

    /// Calibrates the stack's matrices that read one norm's output.
    fn calibrate_consumers(
        &self,
        stack: &Stack,
        statistics: &InputStatistics<B>,
        hessians: Option<Hessians<B>>,
        smoothing: &[OutputSmoothing],
    ) -> Result<(), Error> {
        let mut solver = Solver::new(self.backend, self.setup, hessians);
        for role in self.input_roles(stack).into_iter().filter(|role| statistics.consumers.contains(role)) {
            let matrices = self.matrices(stack, role);
            if !matrices[0].uses_gptq() {
                continue;
            }
            let rescalings = smoothing
                .iter()
                .map(|own| Rescaling { rows: own.rows_of(role), columns: &statistics.smoothing_scales });
            let propagation = match &statistics.input_correction {
                Some(input_correction) => ErrorPropagation::SharedCorrection(input_correction.view()),
                None => ErrorPropagation::None,
            };
            self.quantize(&mut solver, &Vec::from_iter(matrices.into_iter().zip(rescalings)), propagation)?;
        }
        Ok(())
    }

    /// The Hessian of each expert's input, in which each token counts by its routing weight.
    fn expert_hessians(
        &self,
        stack: &Stack,
        inputs: &BranchInputs<B>,
        stream: &ActivationStore<B>,
    ) -> Result<Option<Matrix<B>>, Error> {
        let Some(layer_hessian) = inputs.statistics.hessian.as_ref().filter(|_| !stack.chunks.is_empty()) else {
            return Ok(None);
        };
        self.begin(Phase::InputStatistics);
        let backend = self.backend;
        let mut hessians = backend.zeros(stack.members.len() * layer_hessian.rows, layer_hessian.columns)?;
        for chunk in &stack.chunks {
            // Routing weights are taken relative to their expert's typical one, so that a typical visit counts as one token.
            let mut relative_weights = chunk.output_weights.clone();
            for (group, member) in stack.groups(chunk).into_iter().zip(&stack.members) {
                relative_weights[group.tokens].iter_mut().for_each(|weight| *weight /= member.typical_weight);
            }
            let mut input = self.input(QUANTIZED, chunk, inputs.norm, stream)?;
            backend.rescale(&mut input, Axis::Rows, &relative_weights)?;
            backend.gram(&mut hessians, input.view(), chunk.members)?;
        }
        backend.mirror(&mut hessians)?;
        backend.add_scaled(
            &mut hessians,
            layer_hessian.view(),
            PRIOR_TOKENS as f32 / inputs.statistics.tokens as f32,
        )?;
        Ok(Some(hessians))
    }
}
