//! The parts of a layer. Which ones run follows from the architecture, never from a family's name,
//! apart from where a tensor's layout is peculiar to one.

mod attention;
mod delta;
mod feed_forward;
mod latent;
mod project;

use std::ops::Range;

use narrowcast_arch::{Architecture, Function, Norm, Part, Role, Site};
use narrowcast_compute::{Backend, Matrix, Normalization, View};
use narrowcast_weights::Weight;

use crate::schedule::pack;
use crate::{Decoder, Error};

/// A decoder at one layer, or outside the layers.
pub(crate) struct Layer<'a, B: Backend> {
    decoder: &'a Decoder<'a, B>,
    backend: &'a B,
    architecture: &'a Architecture,
    function: &'a Function,
    site: Site,
}

impl<'a, B: Backend> Layer<'a, B> {
    pub fn new(decoder: &'a Decoder<'a, B>, layer: Option<usize>) -> Self {
        let Decoder { description, backend, .. } = *decoder;
        let site = Site { layer, ..Site::default() };
        Self { decoder, backend, architecture: description.architecture, function: &description.function, site }
    }

    /// Adds the attention or Gated DeltaNet branch to the stream.
    pub fn mix(&self, stream: &mut Matrix<B>, sequences: &[usize]) -> Result<(), Error> {
        for batch in pack(sequences, self.decoder.schedule.mixer_tokens) {
            let (input, sequences) =
                (self.norm(Norm::BeforeMixer, stream.view().rows(batch.tokens.clone()))?, &batch.lengths);
            let (heads, role) =
                match (self.architecture.delta_net_at(self.index()), &self.architecture.attention.latent) {
                    (Some(delta), _) => (self.delta_net(delta, input.view(), sequences)?, Role::DeltaOutput),
                    (None, Some(latent)) => {
                        (self.latent_attention(latent, input.view(), sequences)?, Role::AttentionOutput)
                    }
                    (None, None) => (self.attention(input.view(), sequences)?, Role::AttentionOutput),
                };
            self.join(stream, batch.tokens, self.project(role, heads.view())?, Norm::AfterMixer)?;
        }
        Ok(())
    }

    /// Adds a branch to some tokens of the stream, through `norm` if the family has that.
    fn join(
        &self,
        stream: &mut Matrix<B>,
        tokens: Range<usize>,
        mut branch: Matrix<B>,
        norm: Norm,
    ) -> Result<(), Error> {
        if self.find(Role::Norm, Part::Norm(norm)).is_some() {
            branch = self.norm(norm, branch.view())?;
        }
        let factors = vec![self.function.branch_scale; tokens.len()];
        Ok(self.backend.scatter_add(stream, branch.view(), &Vec::from_iter(tokens), &factors)?)
    }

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
        let values = self.backend.decode(&self.decoder.description.model.unchecked_band(weight, rows)?.stored())?;
        Ok(Matrix { rows: 1, columns: values.rows * values.columns, buffer: values.buffer })
    }
}
