//! Calibrates the matrices of a sublayer: those that read its input, then its output projection.

use narrowcast_arch::{Mixer, Norm, Parameter};
use narrowcast_compute::{Axis, Backend, Matrix, View};
use narrowcast_decoder::{ActivationStore, Batch};
use rayon::prelude::*;

use super::context::{BothModels, LayerCalibration, QUANTIZED, SOURCE};
use super::norm_output::{BranchInputs, InputStatistics};
use super::smooth::OutputSmoothing;
use super::sublayer::{Sublayer, SublayerKind};
use crate::Error;
use crate::gptq::{ErrorPropagation, Hessian, Solver};
use crate::matrix::add_scaled;
use crate::smoothing::Rescaling;

/// An expert's Hessian gets a prior: this many tokens' worth of the whole layer's.
const PRIOR_TOKENS: usize = 512;
/// The prior rests on all of the layer's tokens, so for damping it counts as more tokens than its weight alone would.
const PRIOR_TOKENS_FOR_DAMPING: usize = 8 * PRIOR_TOKENS;

/// The weighted least-squares problem of an output projection, with a row for each token of its sublayer.
struct ProjectionSamples<'s, 'a, B: Backend> {
    /// What it reads in the quantized model.
    inputs: &'s ActivationStore<'a, B>,
    /// What it gives in the source.
    source_outputs: &'s ActivationStore<'a, B>,
    token_weights: &'s [f32],
}

impl<'a, B: Backend> LayerCalibration<'a, '_, B> {
    /// Calibrates sublayers side by side, and adds their outputs to the streams in order.
    pub(super) fn calibrate_sublayers(
        &self,
        sublayers: &[Sublayer],
        inputs: &BranchInputs<B>,
        streams: &mut BothModels<B>,
    ) -> Result<(), Error> {
        let results: Vec<_> = sublayers
            .par_iter()
            .with_max_len(1)
            .map(|sublayer| self.calibrate_sublayer(sublayer, inputs, streams))
            .collect();
        for (sublayer, result) in sublayers.iter().zip(results) {
            for (stream, outputs) in streams.iter_mut().zip(result?) {
                self.add_to_stream(sublayer, &outputs, stream)?;
            }
        }
        Ok(())
    }

    fn add_to_stream(
        &self,
        sublayer: &Sublayer,
        outputs: &ActivationStore<B>,
        stream: &mut ActivationStore<B>,
    ) -> Result<(), Error> {
        let branch_scale = self.setup.runnable.settings.branch_scale;
        for chunk in &sublayer.chunks {
            let mut output = outputs.read(chunk.tokens.clone())?;
            if let Some(norm) = sublayer.output_norm {
                output = self.source.norm(norm, output.view())?;
            }
            let output_weights = &sublayer.output_weights[chunk.tokens.clone()];
            let factors: Vec<f32> = output_weights.iter().map(|weight| weight * branch_scale).collect();
            stream.scatter_add(output.view(), sublayer.tokens_in(chunk), &factors)?;
        }
        Ok(())
    }

    /// Gives the sublayer's output in both models.
    fn calibrate_sublayer(
        &self,
        sublayer: &Sublayer,
        inputs: &BranchInputs<B>,
        streams: &BothModels<B>,
    ) -> Result<BothModels<'a, B>, Error> {
        let backend = self.backend;
        let role = sublayer.output_role();
        let projection =
            self.find_weight(sublayer.expert, role, Parameter::Weight).expect("every sublayer has a projection");
        let [hidden, width] = projection.weight.matrix();
        let new_store = |columns| self.setup.activation_store(backend, [sublayer.tokens.len(), columns]);
        let visits = sublayer.tokens.iter().zip(&sublayer.output_weights);
        let token_weights: Vec<f32> = visits.map(|(&token, weight)| weight * inputs.token_weights[token]).collect();

        // The source runs first, since its activations decide the smoothing of the output projection's input.
        let mut source_outputs = new_store(hidden)?;
        let mut input_squares = vec![0.0; width];
        for chunk in &sublayer.chunks {
            let input = inputs.values[SOURCE].gather(sublayer.tokens_in(chunk))?;
            let mut activated = sublayer.activate(&self.source, input, chunk)?;
            let output = self.source.project_in(sublayer.expert, role, activated.view())?;
            source_outputs.write(chunk.tokens.start, output.view())?;
            drop(output);
            backend.rescale(&mut activated, Axis::Rows, &token_weights[chunk.tokens.clone()])?;
            for (total, squares) in input_squares.iter_mut().zip(backend.squares(activated.view(), Axis::Columns)?) {
                *total += squares;
            }
        }
        let smoothing = if sublayer.tokens.is_empty() {
            OutputSmoothing::default()
        } else {
            self.smooth_projection_input(projection, &input_squares)?
        };
        self.calibrate_input_projections(sublayer, inputs, &smoothing)?;

        // The output projection is calibrated on what those quantized matrices give.
        let mut projection_inputs = new_store(width)?;
        for chunk in &sublayer.chunks {
            let input = inputs.smoothed(backend, sublayer.tokens_in(chunk))?;
            let activated = sublayer.activate(&self.quantized, input, chunk)?;
            projection_inputs.write(chunk.tokens.start, activated.view())?;
        }
        if projection.uses_gptq() {
            let samples = ProjectionSamples {
                inputs: &projection_inputs,
                source_outputs: &source_outputs,
                token_weights: &token_weights,
            };
            let (hessian, cross_moments) = self.output_moments(sublayer, &samples, streams)?;
            let mut solver = Solver::new(backend, self.setup, (hessian.tokens > 0).then_some(&hessian));
            let rescaling = Rescaling { rows: &[], columns: &smoothing.columns };
            self.quantize(&mut solver, projection, rescaling, ErrorPropagation::ThroughOutputs(&cross_moments))?;
        }

        let mut quantized_outputs = new_store(hidden)?;
        for Batch { tokens, .. } in &sublayer.chunks {
            let activated = projection_inputs.read(tokens.clone())?;
            let output = self.quantized.project_in(sublayer.expert, role, activated.view())?;
            quantized_outputs.write(tokens.start, output.view())?;
        }
        Ok([source_outputs, quantized_outputs])
    }

    /// Calibrates every matrix before the output projection.
    fn calibrate_input_projections(
        &self,
        sublayer: &Sublayer,
        inputs: &BranchInputs<B>,
        smoothing: &OutputSmoothing,
    ) -> Result<(), Error> {
        if sublayer.expert.is_some() {
            let hessian = self.expert_hessian(sublayer, inputs)?;
            return self.calibrate_consumers(sublayer, &inputs.statistics, hessian.as_ref(), smoothing);
        }
        self.calibrate_consumers(sublayer, &inputs.statistics, inputs.statistics.hessian.as_ref(), smoothing)?;
        if matches!(sublayer.kind, SublayerKind::Mixer(Mixer::Latent(_))) {
            self.calibrate_latent_consumers(sublayer, Norm::QueryLatent, inputs, smoothing)?;
            self.calibrate_latent_consumers(sublayer, Norm::KvLatent, inputs, smoothing)?;
        }
        Ok(())
    }

    /// Calibrates the matrices that read one of the norms inside latent attention.
    fn calibrate_latent_consumers(
        &self,
        sublayer: &Sublayer,
        norm: Norm,
        inputs: &BranchInputs<B>,
        smoothing: &OutputSmoothing,
    ) -> Result<(), Error> {
        let backend = self.backend;
        let Some(mut moments) = self.empty_moments(norm)? else { return Ok(()) };
        for chunk in &sublayer.chunks {
            let source = self.source.latent(norm, inputs.values[SOURCE].read(chunk.tokens.clone())?.view())?;
            let quantized = self.quantized.latent(norm, inputs.smoothed(backend, sublayer.tokens_in(chunk))?.view())?;
            moments.add(backend, source, quantized)?;
        }
        let statistics = self.smooth_and_summarize(norm, Some(moments))?;
        self.calibrate_consumers(sublayer, &statistics, statistics.hessian.as_ref(), smoothing)
    }

    /// Calibrates the sublayer's matrices that read one norm's output.
    fn calibrate_consumers(
        &self,
        sublayer: &Sublayer,
        statistics: &InputStatistics<B>,
        hessian: Option<&Hessian<B>>,
        smoothing: &OutputSmoothing,
    ) -> Result<(), Error> {
        let mut solver = Solver::new(self.backend, self.setup, hessian);
        for matrix in self.weights {
            let role = matrix.weight.spec.role;
            if !(sublayer.owns(matrix.weight) && statistics.consumers.contains(&role) && matrix.uses_gptq()) {
                continue;
            }
            let rescaling = Rescaling { rows: smoothing.rows_of(role), columns: &statistics.smoothing_scales };
            let propagation = match &statistics.input_correction {
                Some(input_correction) => ErrorPropagation::ThroughInputs(input_correction),
                None => ErrorPropagation::None,
            };
            self.quantize(&mut solver, matrix, rescaling, propagation)?;
        }
        Ok(())
    }

    /// The Hessian of an expert's input, in which each token counts by its routing weight.
    fn expert_hessian(&self, expert: &Sublayer, inputs: &BranchInputs<B>) -> Result<Option<Hessian<B>>, Error> {
        let Some(layer_hessian) = &inputs.statistics.hessian else { return Ok(None) };
        let visits = expert.tokens.len();
        if visits == 0 {
            return Ok(None);
        }
        // Routing weights are divided by their root mean square, so that a typical visit counts as one token.
        let mean_square = expert.output_weights.iter().map(|weight| weight * weight).sum::<f32>() / visits as f32;
        let typical_weight = mean_square.sqrt().max(f32::MIN_POSITIVE);

        let backend = self.backend;
        let size = layer_hessian.matrix.rows;
        let mut matrix = backend.zeros(size, size)?;
        for chunk in &expert.chunks {
            let mut input = inputs.smoothed(backend, expert.tokens_in(chunk))?;
            let routing_weights = &expert.output_weights[chunk.tokens.clone()];
            let relative_weights: Vec<f32> = routing_weights.iter().map(|weight| weight / typical_weight).collect();
            backend.rescale(&mut input, Axis::Rows, &relative_weights)?;
            backend.gram(&mut matrix, input.view())?;
        }
        backend.mirror(&mut matrix)?;

        let prior_share = PRIOR_TOKENS as f32 / layer_hessian.tokens as f32;
        add_scaled(backend, &mut matrix, layer_hessian.matrix.view(), prior_share)?;
        Ok(Some(Hessian { matrix, tokens: layer_hessian.tokens.min(visits + PRIOR_TOKENS_FOR_DAMPING) }))
    }

    /// The output projection's Hessian, and the products of its inputs with the outputs that it should give.
    fn output_moments(
        &self,
        sublayer: &Sublayer,
        samples: &ProjectionSamples<B>,
        streams: &BothModels<B>,
    ) -> Result<(Hessian<B>, Matrix<B>), Error> {
        let backend = self.backend;
        let [_, width] = samples.inputs.shape;
        let [_, hidden] = samples.source_outputs.shape;
        let mut hessian = backend.zeros(width, width)?;
        let mut cross_moments = backend.zeros(width, hidden)?;
        // The projection of zeros is its bias, which the weights need not give.
        let bias = self.source.project_in(sublayer.expert, sublayer.output_role(), backend.zeros(1, width)?.view())?;
        // A sublayer that alone adds straight to the stream can also make up for the stream's own error.
        let corrects_stream = sublayer.is_alone && sublayer.output_norm.is_none();
        let stream_to_output = self.setup.runnable.settings.branch_scale.recip();
        for Batch { tokens, .. } in &sublayer.chunks {
            let mut inputs = samples.inputs.read(tokens.clone())?;
            let mut outputs = samples.source_outputs.read(tokens.clone())?;
            let bias_in_each_row = View { rows: outputs.rows, stride: 0, ..bias.view() };
            add_scaled(backend, &mut outputs, bias_in_each_row, -1.0)?;
            if corrects_stream {
                add_scaled(backend, &mut outputs, streams[SOURCE].read(tokens.clone())?.view(), stream_to_output)?;
                add_scaled(backend, &mut outputs, streams[QUANTIZED].read(tokens.clone())?.view(), -stream_to_output)?;
            }
            let token_weights = &samples.token_weights[tokens.clone()];
            backend.rescale(&mut inputs, Axis::Rows, token_weights)?;
            backend.rescale(&mut outputs, Axis::Rows, token_weights)?;
            backend.gram(&mut hessian, inputs.view())?;
            backend.cross(&mut cross_moments, inputs.view(), outputs.view(), 1.0)?;
        }
        backend.mirror(&mut hessian)?;
        Ok((Hessian { matrix: hessian, tokens: sublayer.tokens.len() }, cross_moments))
    }
}
