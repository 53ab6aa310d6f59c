//! How Gemma 4 ends a layer: with an input of the layer's own, and with a factor on the whole stream.

use std::f32::consts::FRAC_1_SQRT_2;

use narrowcast_arch::{Norm, Parameter, Role, Site};
use narrowcast_compute::{Backend, Matrix, View, tiles};

use super::runner::LayerRunner;
use crate::Error;

impl<B: Backend> LayerRunner<'_, B> {
    /// Whether [`Self::end`] does anything.
    pub fn has_ending(&self) -> bool {
        self.shape().per_layer_input.is_some() || self.shape().has_scalar
    }

    /// What follows the layer's last connection, for the tokens that have these ids.
    pub fn end(&self, stream: &mut Matrix<B>, ids: &[u32]) -> Result<(), Error> {
        if let Some(width) = self.shape().per_layer_input {
            for tokens in tiles(0..ids.len(), self.decoder.limits.dense_tokens) {
                let output = self.per_layer_output(stream.view().rows(tokens.clone()), &ids[tokens.clone()], width)?;
                self.add_rows(stream, tokens, output.view(), 1.0)?;
            }
        }
        if self.shape().has_scalar {
            self.backend.scale(stream, self.values(Role::LayerScalar, Parameter::Weight)?[0], None)?;
        }
        Ok(())
    }

    fn per_layer_output(&self, stream: View<B>, ids: &[u32], width: usize) -> Result<Matrix<B>, Error> {
        let Self { decoder, backend, .. } = *self;
        let own = self.index() * width..(self.index() + 1) * width;
        let projection = decoder.tensors.outside(Role::PerLayerProjection);
        let mut projected = self.project_rows(projection, own.clone(), decoder.embed(ids)?.view())?;
        backend.scale(&mut projected, (stream.columns as f32).sqrt().recip(), None)?;
        let mut input = decoder.at(Site::default()).norm(Norm::PerLayerInput, projected.view())?;
        let embedded = decoder.look_up(Role::PerLayerEmbedding, ids, own, (width as f32).sqrt())?;
        backend.add_scaled(&mut input, embedded.view(), 1.0)?;
        backend.scale(&mut input, FRAC_1_SQRT_2, None)?;

        let gated = backend.gate(self.gate_kind(), self.project(Role::PerLayerGate, stream)?.view(), input.view())?;
        self.norm(Norm::PerLayerOutput, self.project(Role::PerLayerOutput, gated.view())?.view())
    }
}
