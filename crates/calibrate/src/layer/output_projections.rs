//! Calibrates a stack's output projections on what its quantized matrices give, and adds its outputs to the streams.

use narrowcast_arch::Parameter;
use narrowcast_compute::{Axis, Backend, Matrix};
use narrowcast_decoder::{ActivationStore, TokenGroup};

use super::context::{BothModels, LayerCalibration, QUANTIZED, SOURCE};
use super::input_projections::SourceActivations;
use super::norm_output::BranchInputs;
use super::smooth::OutputSmoothing;
use super::stack::{Chunk, Member, Stack};
use crate::gptq::{ErrorPropagation, Hessians, Solver};
use crate::smoothing::{Rescaling, reciprocals};
use crate::{Error, Phase};

/// Routing weights and gated activations are so uneven that a few visits make up most of an expert's Hessian. In Granite
/// 3.1, its effective sample size is about one in this many.
const VISITS_PER_EFFECTIVE_TOKEN: usize = 4;

/// A calibrated stack whose outputs are not in the streams yet.
pub(super) struct PendingOutputs<B: Backend> {
    stack: Stack,
    /// What its output projections read in each model.
    activations: BothModels<B>,
}

/// What a projection's inputs are multiplied with for error propagation.
#[derive(Clone, Copy, PartialEq)]
enum Crossed {
    /// The outputs that it should give.
    WantedOutputs,
    /// Their own errors. That is less work if the projection has no more inputs than outputs.
    InputErrors,
}

/// The weighted least-squares problems of a stack's output projections.
struct OutputMoments<B: Backend> {
    crossed: Crossed,
    hessians: Matrix<B>,
    cross_moments: Matrix<B>,
}

impl<B: Backend> OutputMoments<B> {
    fn add(
        &mut self,
        backend: &B,
        chunk: &Chunk,
        row_weights: &[f32],
        [mut inputs, mut other]: [Matrix<B>; 2],
    ) -> Result<(), Error> {
        backend.rescale(&mut inputs, Axis::Rows, row_weights)?;
        backend.rescale(&mut other, Axis::Rows, row_weights)?;
        backend.gram(&mut self.hessians, inputs.view(), chunk.members)?;
        let operands = match self.crossed {
            Crossed::WantedOutputs => [inputs.view(), other.view()],
            Crossed::InputErrors => [other.view(), inputs.view()],
        };
        Ok(backend.cross(&mut self.cross_moments, operands, chunk.members, 1.0)?)
    }
}

impl<B: Backend> LayerCalibration<'_, '_, B> {
    /// Calibrates a dense sublayer that has its branch to itself, and takes both streams through it.
    pub(super) fn calibrate_alone(
        &self,
        stack: &Stack,
        inputs: &BranchInputs<B>,
        streams: &mut BothModels<B>,
    ) -> Result<(), Error> {
        let backend = self.backend;
        let SourceActivations { mut values, smoothing } = self.calibrate_input_projections(stack, inputs, streams)?;
        let mut moments = self.empty_output_moments(stack, Crossed::WantedOutputs)?;
        let norm = inputs.norm.expect("only routed experts read no norm");
        let stream_to_output = self.setup.runnable.settings.branch_scale.recip();
        // Nothing reads a chunk of the source again, so its stream goes on, and its store takes the quantized model's values.
        self.quantized_pass(stack, true, |chunk| {
            let mut stream_error = chunk.read(&streams[QUANTIZED])?;
            let activated =
                self.activate(QUANTIZED, stack, chunk, self.layers[QUANTIZED].norm(norm, stream_error.view())?)?;
            let source_output = self.project(SOURCE, stack, chunk, &values.read(chunk.rows.clone())?)?;
            values.write(chunk.rows.start, activated.view())?;
            if let Some(moments) = &mut moments {
                let mut wanted = self.without_bias(stack, chunk, backend.splice(&[source_output.view()])?)?;
                // A sublayer that adds straight to the stream can also make up for the stream's own error.
                if stack.output_norm.is_none() {
                    backend.add_scaled(&mut stream_error, chunk.read(&streams[SOURCE])?.view(), -1.0)?;
                    backend.add_scaled(&mut wanted, stream_error.view(), -stream_to_output)?;
                }
                moments.add(backend, chunk, &chunk.row_weights(inputs), [self.as_read(stack, activated)?, wanted])?;
            }
            self.add_to_stream(stack, chunk, source_output, &mut streams[SOURCE])
        })?;
        self.quantize_output_projections(stack, moments, &smoothing)?;
        self.add_outputs(QUANTIZED, stack, &values, &mut streams[QUANTIZED])
    }

    /// Calibrates a stack while others still need the streams as they are.
    pub(super) fn calibrate_beside_others(
        &self,
        stack: Stack,
        inputs: &BranchInputs<B>,
        streams: &BothModels<B>,
    ) -> Result<PendingOutputs<B>, Error> {
        let backend = self.backend;
        let source = self.calibrate_input_projections(&stack, inputs, streams)?;
        let [outputs, width] = self.matrices(&stack, stack.output_role())[0].weight.matrix();
        let crossed = if width <= outputs { Crossed::InputErrors } else { Crossed::WantedOutputs };
        let inverse_scales = Vec::from_iter(source.smoothing.iter().flat_map(|own| reciprocals(&own.columns)));
        let mut moments = self.empty_output_moments(&stack, crossed)?;
        let mut quantized_values = self.new_store(&stack)?;
        self.quantized_pass(&stack, crossed == Crossed::WantedOutputs, |chunk| {
            let input = self.input(QUANTIZED, chunk, inputs.norm, &streams[QUANTIZED])?;
            let activated = self.activate(QUANTIZED, &stack, chunk, input)?;
            quantized_values.write(chunk.rows.start, activated.view())?;
            let Some(moments) = &mut moments else { return Ok(()) };
            let activated = self.as_read(&stack, activated)?;
            let mut other = source.values.read(chunk.rows.clone())?;
            match crossed {
                Crossed::WantedOutputs => {
                    other = self.without_bias(&stack, chunk, self.project(SOURCE, &stack, chunk, &other)?)?
                }
                Crossed::InputErrors => {
                    if !inverse_scales.is_empty() {
                        backend.rescale(&mut other, Axis::Columns, &inverse_scales[..chunk.members * width])?;
                    }
                    backend.add_scaled(&mut other, activated.view(), -1.0)?;
                }
            }
            moments.add(backend, chunk, &chunk.row_weights(inputs), [activated, other])
        })?;
        self.quantize_output_projections(&stack, moments, &source.smoothing)?;
        Ok(PendingOutputs { stack, activations: [source.values, quantized_values] })
    }

    /// Adds the outputs of a branch's stacks to the streams. Each stream takes them in their order.
    pub(super) fn add_pending(&self, pending: &[PendingOutputs<B>], streams: &mut BothModels<B>) -> Result<(), Error> {
        for (model, stream) in streams.iter_mut().enumerate() {
            for PendingOutputs { stack, activations } in pending {
                self.add_outputs(model, stack, &activations[model], stream)?;
            }
        }
        Ok(())
    }

    fn add_outputs(
        &self,
        model: usize,
        stack: &Stack,
        activations: &ActivationStore<B>,
        stream: &mut ActivationStore<B>,
    ) -> Result<(), Error> {
        self.begin(Phase::Outputs);
        self.with_staged(model, stack, &[stack.output_role()], || {
            for chunk in &stack.chunks {
                let output = self.project(model, stack, chunk, &activations.read(chunk.rows.clone())?)?;
                self.add_to_stream(stack, chunk, output, stream)?;
            }
            Ok(())
        })
    }

    /// The input of a stack's quantized output projections, rounded if the output declares that.
    fn as_read(&self, stack: &Stack, activated: Matrix<B>) -> Result<Matrix<B>, Error> {
        let projection = self.matrices(stack, stack.output_role())[0].weight;
        Ok(self.layers[QUANTIZED].rounded_input(projection, activated.view())?.unwrap_or(activated))
    }

    /// Visits each chunk, with the quantized input projections staged, and the source's output projections if they run.
    fn quantized_pass(
        &self,
        stack: &Stack,
        projects_source: bool,
        visit: impl FnMut(&Chunk) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.begin(Phase::QuantizedPass);
        let source_roles = Vec::from_iter(projects_source.then(|| stack.output_role()));
        self.with_staged(SOURCE, stack, &source_roles, || {
            self.with_staged(QUANTIZED, stack, &self.input_roles(stack), || stack.chunks.iter().try_for_each(visit))
        })
    }

    /// Sums of zero, if GPTQ rounds the projections and has tokens for them.
    fn empty_output_moments(&self, stack: &Stack, crossed: Crossed) -> Result<Option<OutputMoments<B>>, Error> {
        let projection = self.matrices(stack, stack.output_role())[0];
        if !projection.uses_gptq() || stack.chunks.is_empty() {
            return Ok(None);
        }
        let [hidden, width] = projection.weight.matrix();
        let zeros = |columns| self.backend.zeros(stack.members.len() * width, columns);
        let crossed_columns = if crossed == Crossed::WantedOutputs { hidden } else { width };
        Ok(Some(OutputMoments { crossed, hessians: zeros(width)?, cross_moments: zeros(crossed_columns)? }))
    }

    /// The weights need not give the bias.
    fn without_bias(&self, stack: &Stack, chunk: &Chunk, mut outputs: Matrix<B>) -> Result<Matrix<B>, Error> {
        let role = stack.output_role();
        if self.find_weight(None, role, Parameter::Bias).is_none() {
            return Ok(outputs);
        }
        // The projection of zeros is the bias.
        let [_, width] = self.matrices(stack, role)[0].weight.matrix();
        let members = stack.members[..chunk.members].iter().enumerate();
        let groups =
            Vec::from_iter(members.map(|(row, member)| TokenGroup { tokens: row..row + 1, expert: member.expert }));
        let biases =
            self.layers[SOURCE].project_groups(role, self.backend.zeros(chunk.members, width)?.view(), &groups)?;
        let height = outputs.rows / chunk.members;
        let bias_of_each_row =
            self.backend.gather(biases.view(), &Vec::from_iter((0..outputs.rows).map(|row| row / height)))?;
        self.backend.add_scaled(&mut outputs, bias_of_each_row.view(), -1.0)?;
        Ok(outputs)
    }

    fn quantize_output_projections(
        &self,
        stack: &Stack,
        mut moments: Option<OutputMoments<B>>,
        smoothing: &[OutputSmoothing],
    ) -> Result<(), Error> {
        let projections = self.matrices(stack, stack.output_role());
        if !projections[0].uses_gptq() {
            return Ok(());
        }
        if let Some(moments) = &mut moments {
            self.backend.mirror(&mut moments.hessians)?;
        }
        let effective_tokens = |member: &Member| match member.expert {
            Some(_) => member.visits.div_ceil(VISITS_PER_EFFECTIVE_TOKEN),
            None => member.visits,
        };
        let tokens = Vec::from_iter(stack.members.iter().map(effective_tokens));
        let hessians = moments.as_ref().map(|moments| Hessians { matrices: moments.hessians.view(), tokens: &tokens });
        let propagation = moments.as_ref().map_or(ErrorPropagation::None, |moments| match moments.crossed {
            Crossed::WantedOutputs => ErrorPropagation::WantedOutputs(moments.cross_moments.view()),
            Crossed::InputErrors => ErrorPropagation::InputErrors(moments.cross_moments.view()),
        });
        let rescalings = smoothing.iter().map(|own| Rescaling { rows: &[], columns: &own.columns });
        let matrices = Vec::from_iter(projections.into_iter().zip(rescalings));
        self.quantize(&mut Solver::new(self.backend, self.setup, hessians), &matrices, propagation)
    }
}
