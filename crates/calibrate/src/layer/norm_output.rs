//! A norm's output, which is the input of the matrices after it: its values, its Hessian and its smoothing scales.

use narrowcast_arch::{Norm, Parameter, Producer, Role, SmoothingSite};
use narrowcast_compute::{Axis, Backend, Matrix};
use narrowcast_decoder::Batch;

use super::context::{BothModels, LayerCalibration, QUANTIZED, SOURCE};
use crate::Error;
use crate::gptq::{BASE_DAMPING, FactoredHessian, Hessian};
use crate::matrix::add_scaled;
use crate::smoothing::reciprocals;
use crate::survey::LayerWeight;

/// No token counts more than this, however small its stream is. The median token counts 1.
const LARGEST_TOKEN_WEIGHT: f32 = 2.0;

/// Sums over the tokens of a norm's output, which is `X` in the quantized model and `R` in the source.
pub(super) struct Moments<B: Backend> {
    hessian: Hessian<B>,
    /// `X^T (R - X)`.
    cross_moments: Matrix<B>,
}

impl<B: Backend> Moments<B> {
    pub fn add(&mut self, backend: &B, source: Matrix<B>, quantized: Matrix<B>) -> Result<(), Error> {
        self.hessian.tokens += quantized.rows;
        backend.gram(&mut self.hessian.matrix, quantized.view())?;
        let mut difference = source;
        add_scaled(backend, &mut difference, quantized.view(), -1.0)?;
        Ok(backend.cross(&mut self.cross_moments, quantized.view(), difference.view(), 1.0)?)
    }
}

/// What GPTQ needs to know of a norm's output.
pub(super) struct InputStatistics<B: Backend> {
    /// The matrices that read it.
    pub consumers: Vec<Role>,
    /// After smoothing. `None` if GPTQ rounds no consumer.
    pub hessian: Option<Hessian<B>>,
    /// As [`ErrorPropagation::ThroughInputs`](crate::gptq::ErrorPropagation::ThroughInputs) takes it.
    pub input_correction: Option<Matrix<B>>,
    /// What multiplies the consumers' columns. Empty without smoothing.
    pub smoothing_scales: Vec<f32>,
}

/// The output of a branch's input norm.
pub(super) struct BranchInputs<'a, B: Backend> {
    /// Before smoothing.
    pub values: BothModels<'a, B>,
    pub statistics: InputStatistics<B>,
    /// How much an error in each token's stream counts: the next norm divides it by the stream's size.
    pub token_weights: Vec<f32>,
}

impl<B: Backend> BranchInputs<'_, B> {
    pub fn token_count(&self) -> usize {
        self.token_weights.len()
    }

    /// Some tokens' input to a sublayer of the quantized model.
    pub fn smoothed(&self, backend: &B, tokens: &[usize]) -> Result<Matrix<B>, Error> {
        let mut input = self.values[QUANTIZED].gather(tokens)?;
        let scales = &self.statistics.smoothing_scales;
        if !scales.is_empty() {
            backend.rescale(&mut input, Axis::Columns, &reciprocals(scales))?;
        }
        Ok(input)
    }
}

impl<'a, 'b, B: Backend> LayerCalibration<'a, 'b, B> {
    /// Takes both streams through a branch's input norm, gathers the statistics of its output and smooths that.
    pub(super) fn branch_inputs(&self, norm: Norm, streams: &BothModels<'a, B>) -> Result<BranchInputs<'a, B>, Error> {
        let new_store = || self.setup.activation_store(self.backend, streams[SOURCE].shape);
        let mut values = [new_store()?, new_store()?];
        let mut stream_squares = Vec::new();
        let mut moments = self.empty_moments(norm)?;
        for Batch { tokens, .. } in self.chunks {
            // The norm is not smoothed yet, so the source's serves both models.
            let source_stream = streams[SOURCE].read(tokens.clone())?;
            stream_squares.extend(self.backend.squares(source_stream.view(), Axis::Rows)?);
            let source = self.source.norm(norm, source_stream.view())?;
            drop(source_stream);
            values[SOURCE].write(tokens.start, source.view())?;

            let quantized = self.source.norm(norm, streams[QUANTIZED].read(tokens.clone())?.view())?;
            values[QUANTIZED].write(tokens.start, quantized.view())?;

            if let Some(moments) = &mut moments {
                moments.add(self.backend, source, quantized)?;
            }
        }
        if !stream_squares.iter().all(|squares| squares.is_finite()) {
            return Err(self.setup.overflow());
        }
        let token_weights = token_weights(&stream_squares);
        let statistics = self.smooth_and_summarize(norm, moments)?;
        Ok(BranchInputs { values, statistics, token_weights })
    }

    /// Sums of zero, if GPTQ rounds anything that reads the norm.
    pub(super) fn empty_moments(&self, norm: Norm) -> Result<Option<Moments<B>>, Error> {
        let Some(site) = self.site_of(norm) else { return Ok(None) };
        if !self.consumers_of(site).iter().any(|consumer| consumer.uses_gptq()) {
            return Ok(None);
        }
        let zeros = || self.backend.zeros(site.channels.len(), site.channels.len());
        Ok(Some(Moments { hessian: Hessian { matrix: zeros()?, tokens: 0 }, cross_moments: zeros()? }))
    }

    /// Smooths a norm's output, and turns its finished moments into what GPTQ needs.
    pub(super) fn smooth_and_summarize(
        &self,
        norm: Norm,
        moments: Option<Moments<B>>,
    ) -> Result<InputStatistics<B>, Error> {
        let mut statistics = InputStatistics {
            consumers: Vec::new(),
            hessian: None,
            input_correction: None,
            smoothing_scales: Vec::new(),
        };
        let Some(Moments { mut hessian, cross_moments }) = moments else { return Ok(statistics) };
        let site = self.site_of(norm).expect("only a norm with a site has moments");
        let backend = self.backend;
        backend.mirror(&mut hessian.matrix)?;
        if let Some(factored) = FactoredHessian::new(backend, &hessian, BASE_DAMPING)? {
            let inverse = factored.into_inverse(backend)?;
            let mut input_correction = backend.zeros(inverse.rows, inverse.rows)?;
            backend.cross(&mut input_correction, cross_moments.view(), inverse.view(), 1.0)?;
            statistics.input_correction = Some(input_correction);
            statistics.smoothing_scales = self.smooth_norm_output(norm, site, &self.consumers_of(site), &inverse)?;
        }
        if !statistics.smoothing_scales.is_empty() {
            let inverse_scales = reciprocals(&statistics.smoothing_scales);
            backend.rescale(&mut hessian.matrix, Axis::Rows, &inverse_scales)?;
            backend.rescale(&mut hessian.matrix, Axis::Columns, &inverse_scales)?;
        }
        statistics.consumers = site.consumers.clone();
        statistics.hessian = Some(hessian);
        Ok(statistics)
    }

    fn site_of(&self, norm: Norm) -> Option<&SmoothingSite> {
        self.sites.iter().find(|site| site.producer == Producer::Norm(norm))
    }

    fn consumers_of(&self, site: &SmoothingSite) -> Vec<&'b LayerWeight<'a>> {
        let is_consumer = |candidate: &&LayerWeight| {
            let spec = &candidate.weight.spec;
            site.consumers.contains(&spec.role) && spec.parameter == Parameter::Weight
        };
        self.weights.iter().filter(is_consumer).collect()
    }
}

/// Counts each token by the inverse of its stream's size, so that a few huge ones do not decide.
fn token_weights(stream_squares: &[f32]) -> Vec<f32> {
    let mut partitioned = stream_squares.to_vec();
    let (_, &mut median, _) = partitioned.select_nth_unstable_by(stream_squares.len() / 2, f32::total_cmp);
    stream_squares.iter().map(|squares| (median / squares).sqrt().min(LARGEST_TOKEN_WEIGHT)).collect()
}
