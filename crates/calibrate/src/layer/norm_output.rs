//! A norm's output, which is the input of the matrices after it: its Hessian and its smoothing scales.

use narrowcast_arch::{Norm, Parameter, Producer, Role, SmoothingSite};
use narrowcast_compute::{Axis, Backend, Matrix, Precision};
use narrowcast_decoder::Batch;

use super::context::{BothModels, LayerCalibration, QUANTIZED, SOURCE};
use crate::gptq::{BASE_DAMPING, FactoredHessians, Hessians};
use crate::smoothing::reciprocals;
use crate::survey::LayerWeight;
use crate::{Error, Phase};

/// No token counts more than this, however small its stream is. The median token counts 1.
const LARGEST_TOKEN_WEIGHT: f32 = 2.0;

/// Sums over the tokens of a norm's output, which is `X` in the quantized model and `R` in the source.
pub(super) struct Moments<B: Backend> {
    hessian: Matrix<B>,
    tokens: usize,
    /// `X^T (R - X)`.
    cross_moments: Matrix<B>,
}

impl<B: Backend> Moments<B> {
    pub fn add(&mut self, backend: &B, source: Matrix<B>, quantized: Matrix<B>) -> Result<(), Error> {
        self.tokens += quantized.rows;
        backend.gram(&mut self.hessian, quantized.view(), 1)?;
        let mut difference = source;
        backend.add_scaled(&mut difference, quantized.view(), -1.0)?;
        Ok(backend.cross(&mut self.cross_moments, [quantized.view(), difference.view()], 1, 1.0)?)
    }
}

/// What GPTQ needs to know of a norm's output.
pub(super) struct InputStatistics<B: Backend> {
    /// The matrices that read it.
    pub consumers: Vec<Role>,
    /// After smoothing. `None` if GPTQ rounds no consumer.
    pub hessian: Option<Matrix<B>>,
    /// How many tokens that rests on.
    pub tokens: usize,
    /// As [`ErrorPropagation::SharedCorrection`](crate::gptq::ErrorPropagation::SharedCorrection) takes it.
    pub input_correction: Option<Matrix<B>>,
    /// What multiplies the consumers' columns. Empty without smoothing.
    pub smoothing_scales: Vec<f32>,
}

impl<B: Backend> InputStatistics<B> {
    /// Its Hessian, as a stack of one.
    pub fn hessians(&self) -> Option<Hessians<'_, B>> {
        let matrices = self.hessian.as_ref()?.view();
        Some(Hessians { matrices, tokens: std::slice::from_ref(&self.tokens) })
    }
}

/// What is known of the input of some blocks.
pub(super) struct BranchInputs<B: Backend> {
    /// What makes it from their stream. Latent experts read theirs as it is.
    pub norm: Option<Norm>,
    pub statistics: InputStatistics<B>,
    /// How much an error in each token's stream counts: the next norm divides it by the stream's size.
    pub token_weights: Vec<f32>,
}

impl<'a, 'b, B: Backend> LayerCalibration<'a, 'b, B> {
    /// Takes both streams through a branch's input norm, gathers the statistics of its output and smooths that.
    pub(super) fn branch_inputs(&self, norm: Norm, streams: &BothModels<B>) -> Result<BranchInputs<B>, Error> {
        self.begin(Phase::InputStatistics);
        let backend = self.backend;
        let mut stream_squares = backend.allocate(streams[SOURCE].rows, 1)?;
        let mut moments = self.empty_moments(norm)?;
        for Batch { tokens, .. } in self.chunks {
            let source_stream = streams[SOURCE].read(tokens.clone())?;
            backend.place(&mut stream_squares, tokens.start, backend.row_squares(source_stream.view())?.view())?;
            if let Some(moments) = &mut moments {
                // The norm is not smoothed yet, so the source's serves both models.
                let normalize = |stream: Matrix<B>| self.layers[SOURCE].norm(norm, stream.view());
                moments.add(
                    backend,
                    normalize(source_stream)?,
                    normalize(streams[QUANTIZED].read(tokens.clone())?)?,
                )?;
            }
        }
        let stream_squares = backend.download(stream_squares.view())?;
        if !stream_squares.iter().all(|squares| squares.is_finite()) {
            return Err(self.setup.overflow());
        }
        let token_weights = token_weights(&stream_squares);
        let statistics = self.smooth_and_summarize(norm, moments)?;
        Ok(BranchInputs { norm: Some(norm), statistics, token_weights })
    }

    /// The same for the latent that routed experts read. Nothing smooths that, since its projection stays as it is.
    pub(super) fn latent_inputs(
        &self,
        consumers: Vec<Role>,
        latents: &BothModels<B>,
        of_branch: &BranchInputs<B>,
    ) -> Result<BranchInputs<B>, Error> {
        let mut moments = self.moments_for(&consumers, latents[SOURCE].format.columns)?;
        if let Some(moments) = &mut moments {
            for Batch { tokens, .. } in self.chunks {
                moments.add(
                    self.backend,
                    latents[SOURCE].read(tokens.clone())?,
                    latents[QUANTIZED].read(tokens.clone())?,
                )?;
            }
        }
        let statistics = self.summarize(consumers, moments, |_| Ok(Vec::new()))?;
        Ok(BranchInputs { norm: None, statistics, token_weights: of_branch.token_weights.clone() })
    }

    /// Sums of zero, if GPTQ rounds anything that reads the norm.
    pub(super) fn empty_moments(&self, norm: Norm) -> Result<Option<Moments<B>>, Error> {
        self.site_of(norm).map_or(Ok(None), |site| self.moments_for(&site.consumers, site.channels.len()))
    }

    fn moments_for(&self, consumers: &[Role], width: usize) -> Result<Option<Moments<B>>, Error> {
        if !self.matrices_with(consumers).iter().any(|consumer| consumer.uses_gptq()) {
            return Ok(None);
        }
        let zeros = || self.backend.zeros(width, width);
        Ok(Some(Moments { hessian: zeros()?, tokens: 0, cross_moments: zeros()? }))
    }

    /// Smooths a norm's output, and turns its finished moments into what GPTQ needs.
    pub(super) fn smooth_and_summarize(
        &self,
        norm: Norm,
        moments: Option<Moments<B>>,
    ) -> Result<InputStatistics<B>, Error> {
        let Some(site) = self.site_of(norm) else { return self.summarize(Vec::new(), None, |_| Ok(Vec::new())) };
        let smooth =
            |inverse: &Matrix<B>| self.smooth_norm_output(norm, site, &self.matrices_with(&site.consumers), inverse);
        self.summarize(site.consumers.clone(), moments, smooth)
    }

    /// `smooth` is given the inverse of the Hessian, and gives the smoothing scales.
    fn summarize(
        &self,
        consumers: Vec<Role>,
        moments: Option<Moments<B>>,
        smooth: impl FnOnce(&Matrix<B>) -> Result<Vec<f32>, Error>,
    ) -> Result<InputStatistics<B>, Error> {
        let mut statistics = InputStatistics {
            consumers: Vec::new(),
            hessian: None,
            tokens: 0,
            input_correction: None,
            smoothing_scales: Vec::new(),
        };
        let Some(Moments { mut hessian, tokens, cross_moments }) = moments else { return Ok(statistics) };
        let backend = &self.backend.with_precision(Precision::F32);
        backend.mirror(&mut hessian)?;
        let factored =
            FactoredHessians::new(backend, &Hessians { matrices: hessian.view(), tokens: &[tokens] }, BASE_DAMPING)?;
        if factored.is_definite == [true] {
            let inverse = factored.into_inverse(backend)?;
            let mut input_correction = backend.zeros(inverse.rows, inverse.rows)?;
            backend.cross(&mut input_correction, [cross_moments.view(), inverse.view()], 1, 1.0)?;
            statistics.input_correction = Some(input_correction);
            statistics.smoothing_scales = smooth(&inverse)?;
        }
        if !statistics.smoothing_scales.is_empty() {
            let inverse_scales = reciprocals(&statistics.smoothing_scales);
            backend.rescale(&mut hessian, Axis::Rows, &inverse_scales)?;
            backend.rescale(&mut hessian, Axis::Columns, &inverse_scales)?;
        }
        statistics.consumers = consumers;
        statistics.hessian = Some(hessian);
        statistics.tokens = tokens;
        Ok(statistics)
    }

    fn site_of(&self, norm: Norm) -> Option<&SmoothingSite> {
        self.sites.iter().find(|site| site.producer == Producer::Norm(norm))
    }

    fn matrices_with(&self, roles: &[Role]) -> Vec<&'b LayerWeight<'a>> {
        let is_consumer = |candidate: &&LayerWeight| {
            let spec = &candidate.weight.spec;
            roles.contains(&spec.role) && spec.parameter == Parameter::Weight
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
