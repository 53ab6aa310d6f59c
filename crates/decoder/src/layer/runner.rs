//! A decoder at one layer, with the steps that all its blocks share.

use std::ops::Range;

use narrowcast_arch::{AttentionSettings, ForwardSettings, Head, Layer, Norm, Parameter, Role, Site};
use narrowcast_codec::Kernels;
use narrowcast_compute::{Backend, Gate, Matrix, Normalization, View};
use narrowcast_weights::Weight;

use crate::{CachePeaks, Decoder, Error, InputPeaks};

/// A decoder at one layer, or outside the layers.
pub struct LayerRunner<'a, B: Backend> {
    pub(super) decoder: &'a Decoder<'a, B>,
    pub(super) backend: &'a B,
    pub(super) settings: &'a ForwardSettings,
    pub(super) site: Site,
    peaks: Option<&'a CachePeaks<B>>,
    pub(super) input_peaks: Option<&'a InputPeaks<B>>,
}

impl<B: Backend> Decoder<'_, B> {
    /// One of its layers.
    pub fn layer(&self, layer: usize) -> LayerRunner<'_, B> {
        self.at(Site { layer: Some(layer), ..Site::default() })
    }

    /// The final hidden states, which the head reads. A model that gives scores has those in their place.
    pub fn finish(&self, stream: View<B>) -> Result<Matrix<B>, Error> {
        let runner = self.at(Site::default());
        let collapsed = (self.runnable.architecture.streams > 1).then(|| runner.collapse(0, stream)).transpose()?;
        let mut states = runner.norm(Norm::Final, collapsed.as_ref().map_or(stream, Matrix::view))?;
        let scores = match self.runnable.architecture.head {
            Head::Tokens => return Ok(runner.rounded_input(self.runnable.head(), states.view())?.unwrap_or(states)),
            Head::Embedding => return Ok(states),
            Head::Scores(scores) => scores,
        };
        if scores.has_hidden_layer {
            let inner = runner.project(Role::ScoreInput, states.view())?;
            let ones = self.backend.upload(vec![1.0; inner.rows * inner.columns], inner.columns)?;
            states = self.backend.gate(Gate::Relu, inner.view(), ones.view())?;
        }
        runner.project(Role::Score, states.view())
    }

    pub(super) fn at(&self, site: Site) -> LayerRunner<'_, B> {
        LayerRunner {
            decoder: self,
            backend: &self.backend,
            settings: &self.runnable.settings,
            site,
            peaks: None,
            input_peaks: None,
        }
    }
}

impl<'a, B: Backend> LayerRunner<'a, B> {
    /// Notes what attention would cache, if there is a place for that.
    pub fn watched(self, peaks: Option<&'a CachePeaks<B>>) -> Self {
        Self { peaks, ..self }
    }

    /// Notes the inputs that it rounds.
    pub fn with_input_peaks(self, peaks: &'a InputPeaks<B>) -> Self {
        Self { input_peaks: Some(peaks), ..self }
    }

    pub(super) fn attention_settings(&self) -> &'a AttentionSettings {
        self.settings.attention[self.index()].as_ref().expect("a layer with softmax attention has its settings")
    }

    pub(super) fn note_cached(&self, keys_and_values: [View<B>; 2]) -> Result<(), Error> {
        self.peaks.map_or(Ok(()), |peaks| peaks.note(keys_and_values))
    }

    /// Applies one of its norms.
    pub fn norm(&self, norm: Norm, input: View<B>) -> Result<Matrix<B>, Error> {
        let weight = self.vector(Role::Norm, Parameter::Norm(norm))?;
        let bias = if norm == Norm::IndexerKey { self.optional_vector(Role::Norm, Parameter::Bias)? } else { None };
        let normalization = Normalization {
            weight: weight.view(),
            offset: self.settings.norm_offset(norm),
            epsilon: self.settings.epsilon_of(norm),
            bias: bias.as_ref().map(Matrix::view),
        };
        Ok(self.backend.normalize(input, &normalization)?)
    }

    /// Normalizes each run of `size` values, without a weight.
    pub(super) fn weightless_norm(&self, input: View<B>, size: usize) -> Result<Matrix<B>, Error> {
        let zeros = self.backend.zeros(1, size)?;
        let norm = Normalization { weight: zeros.view(), offset: 1.0, epsilon: self.settings.norm_epsilon, bias: None };
        Ok(self.backend.normalize(input, &norm)?)
    }

    /// From each of the `heads` equal runs of columns, `size` columns from `first` on.
    pub(super) fn of_each_head(
        &self,
        from: View<B>,
        heads: usize,
        first: usize,
        size: usize,
    ) -> Result<Matrix<B>, Error> {
        let parts = (0..heads).map(|head| from.columns(head * (from.columns / heads) + first, size));
        Ok(self.backend.splice(&Vec::from_iter(parts))?)
    }

    pub(super) fn shape(&self) -> &'a Layer {
        &self.decoder.runnable.architecture.layers[self.index()]
    }

    pub(super) fn index(&self) -> usize {
        self.site.layer.expect("no block runs outside a layer")
    }

    pub(super) fn find(&self, role: Role, parameter: Parameter) -> Option<&'a Weight> {
        self.decoder.tensors.find(self.site, role, parameter)
    }

    /// A small tensor, as one row.
    pub(super) fn vector(&self, role: Role, parameter: Parameter) -> Result<Matrix<B>, Error> {
        let weight = self.decoder.tensors.get(self.site, role, parameter);
        self.flat(weight, 0..weight.matrix()[0])
    }

    /// Its values, on the host.
    pub(super) fn values(&self, role: Role, parameter: Parameter) -> Result<Vec<f32>, Error> {
        let weight = self.decoder.tensors.get(self.site, role, parameter);
        Ok(self.decoder.band(weight, 0..weight.matrix()[0])?.values(Kernels::best()))
    }

    pub(super) fn optional_vector(&self, role: Role, parameter: Parameter) -> Result<Option<Matrix<B>>, Error> {
        self.find(role, parameter).map(|_| self.vector(role, parameter)).transpose()
    }

    pub(super) fn flat(&self, weight: &Weight, rows: Range<usize>) -> Result<Matrix<B>, Error> {
        let values = self.decoder.band(weight, rows)?.values(Kernels::best());
        let columns = values.len();
        Ok(self.backend.upload(values, columns)?)
    }
}
