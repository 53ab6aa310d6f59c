//! The parts of a layer. Which ones run follows from the architecture, never from a family's name,
//! apart from where a tensor's layout is peculiar to one.

mod attention;
mod delta;
mod feed_forward;
mod latent;
mod project;

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering};

pub use feed_forward::{DENSE, ROUTED, SHARED};

use narrowcast_arch::{Architecture, Function, Norm, Part, Role, Site};
use narrowcast_compute::{Backend, Matrix, Normalization, Routes, View};
use narrowcast_weights::Weight;

use crate::schedule::pack;
use crate::{Decoder, Error};

/// The largest magnitudes that have entered a layer's KV cache.
#[derive(Debug, Default)]
pub struct CachePeaks([AtomicU32; 2]);

impl CachePeaks {
    /// That of the keys and that of the values.
    pub fn get(&self) -> [f32; 2] {
        self.0.each_ref().map(|bits| f32::from_bits(bits.load(Ordering::Relaxed)))
    }
}

/// A decoder at one layer, or outside the layers.
pub struct Layer<'a, B: Backend> {
    decoder: &'a Decoder<'a, B>,
    backend: &'a B,
    architecture: &'a Architecture,
    function: &'a Function,
    site: Site,
    peaks: Option<&'a CachePeaks>,
}

impl<'a, B: Backend> Layer<'a, B> {
    pub(crate) fn new(decoder: &'a Decoder<'a, B>, layer: Option<usize>) -> Self {
        let Decoder { description, backend, .. } = *decoder;
        let site = Site { layer, ..Site::default() };
        Self {
            decoder,
            backend,
            architecture: description.architecture,
            function: &description.function,
            site,
            peaks: None,
        }
    }

    /// Notes what attention would cache.
    pub fn watched(self, peaks: Option<&'a CachePeaks>) -> Self {
        Self { peaks, ..self }
    }

    /// Takes sequences of these lengths through the whole layer. Gives the routes, if it has experts.
    pub fn advance(&self, stream: &mut Matrix<B>, sequences: &[usize]) -> Result<Option<Routes>, Error> {
        for batch in pack(sequences, self.decoder.pieces.mixer_tokens) {
            let input = self.norm(Norm::BeforeMixer, stream.view().rows(batch.tokens.clone()))?;
            let output = self.project(self.mixer_output(), self.mix(input.view(), &batch.lengths)?.view())?;
            self.join(stream, batch.tokens, output, Norm::AfterMixer)?;
        }
        self.feed_forward(stream)
    }

    /// Attention or Gated DeltaNet, from its normalized input up to its output projection.
    pub fn mix(&self, input: View<B>, sequences: &[usize]) -> Result<Matrix<B>, Error> {
        match (self.architecture.delta_net_at(self.index()), &self.architecture.attention.latent) {
            (Some(delta), _) => self.delta_net(delta, input, sequences),
            (None, Some(latent)) => self.latent_attention(latent, input, sequences),
            (None, None) => self.attention(input, sequences),
        }
    }

    /// The projection that follows [`Self::mix`].
    pub fn mixer_output(&self) -> Role {
        if self.architecture.delta_net_at(self.index()).is_some() { Role::DeltaOutput } else { Role::AttentionOutput }
    }

    /// Whether the layer has this norm.
    pub fn has(&self, norm: Norm) -> bool {
        self.find(Role::Norm, Part::Norm(norm)).is_some()
    }

    /// Adds a branch to some tokens of the stream, through `norm` if the family has that.
    fn join(&self, stream: &mut Matrix<B>, tokens: Range<usize>, branch: Matrix<B>, norm: Norm) -> Result<(), Error> {
        let branch = if self.has(norm) { self.norm(norm, branch.view())? } else { branch };
        let factors = vec![self.function.branch_scale; tokens.len()];
        Ok(self.backend.scatter_add(stream, branch.view(), &Vec::from_iter(tokens), &factors)?)
    }

    fn note_cached(&self, keys_and_values: [View<B>; 2]) -> Result<(), Error> {
        for (peak, cached) in self.peaks.iter().flat_map(|peaks| &peaks.0).zip(keys_and_values) {
            peak.fetch_max(self.backend.peak(cached)?.to_bits(), Ordering::Relaxed);
        }
        Ok(())
    }

    /// Applies one of its norms.
    pub fn norm(&self, norm: Norm, input: View<B>) -> Result<Matrix<B>, Error> {
        // transformers fixes these, whatever the config says.
        const INNER_EPSILON: f32 = 1e-6;
        let inner = matches!(norm, Norm::QueryLatent | Norm::KvLatent | Norm::IndexerKey);
        let weight = self.vector(Role::Norm, Part::Norm(norm))?;
        let bias = if norm == Norm::IndexerKey { self.optional_vector(Role::Norm, Part::Bias)? } else { None };
        let normalization = Normalization {
            weight: weight.view(),
            offset: self.function.offset_of(norm),
            epsilon: if inner { INNER_EPSILON } else { self.function.norm_epsilon },
            bias: bias.as_ref().map(Matrix::view),
        };
        Ok(self.backend.normalize(input, &normalization)?)
    }

    /// From each of the `heads` equal runs of columns, `size` columns from `first` on.
    fn of_each_head(&self, from: View<B>, heads: usize, first: usize, size: usize) -> Result<Matrix<B>, Error> {
        let parts = (0..heads).map(|head| from.columns(head * (from.columns / heads) + first, size));
        Ok(self.backend.splice(&Vec::from_iter(parts))?)
    }

    fn index(&self) -> usize {
        self.site.layer.expect("only the final norm runs outside a layer")
    }

    fn find(&self, role: Role, part: Part) -> Option<&'a Weight> {
        self.decoder.tensors.find(self.site, role, part)
    }

    /// A small tensor, as one row.
    fn vector(&self, role: Role, part: Part) -> Result<Matrix<B>, Error> {
        let weight = self.decoder.tensors.get(self.site, role, part);
        self.flat(weight, 0..weight.matrix()[0])
    }

    fn optional_vector(&self, role: Role, part: Part) -> Result<Option<Matrix<B>>, Error> {
        self.find(role, part).map(|_| self.vector(role, part)).transpose()
    }

    fn flat(&self, weight: &Weight, rows: Range<usize>) -> Result<Matrix<B>, Error> {
        let values = self.backend.decode(&self.decoder.band(weight, rows)?.stored())?;
        Ok(Matrix { rows: 1, columns: values.rows * values.columns, buffer: values.buffer })
    }
}
