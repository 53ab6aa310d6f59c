//! Grouped-query attention, up to its output projection.

use narrowcast_arch::{Attention, AttentionSettings, Norm, Parameter, Role, Rotary};
use narrowcast_compute::{AttentionOperands, Backend, Gate, Matrix, Rotation, View};

use super::runner::LayerRunner;
use crate::Error;

/// The rotation of heads of `head_size`, from element `start` on.
pub(super) fn rotation(rotary: &Rotary, head_size: usize, start: usize) -> Rotation<'_> {
    let Rotary { ref frequencies, magnitude, interleaved } = *rotary;
    Rotation { head_size, start, frequencies, magnitude, interleaved }
}

impl<B: Backend> LayerRunner<'_, B> {
    pub(super) fn attention(&self, shape: &Attention, input: View<B>, sequences: &[usize]) -> Result<Matrix<B>, Error> {
        let Attention { heads, kv_heads, head_size, qk_norm, output_gate, .. } = *shape;
        let AttentionSettings { window, ref rotary, score_scale, score_cap } = *self.attention_settings();
        let mut queries = self.project(Role::Query, input)?;
        let mut keys = self.project(Role::Key, input)?;
        let mut gates = None;
        if output_gate {
            gates = Some(self.of_each_head(queries.view(), heads, head_size, head_size)?);
            queries = self.of_each_head(queries.view(), heads, 0, head_size)?;
        }
        if qk_norm {
            queries = self.norm(Norm::Query, queries.view())?;
            keys = self.norm(Norm::Key, keys.view())?;
        }
        for turning in [&mut queries, &mut keys] {
            self.backend.rotate(turning, sequences, &rotation(rotary, head_size, 0))?;
        }

        let values = self.project(Role::Value, input)?;
        let sinks = self.optional_vector(Role::Sinks, Parameter::Weight)?;
        self.note_cached([keys.view(), values.view()])?;
        let attention = AttentionOperands {
            queries: queries.view(),
            keys: keys.view(),
            values: values.view(),
            heads,
            kv_heads,
            scale: score_scale,
            cap: score_cap,
            window,
            sinks: sinks.as_ref().map(Matrix::view),
            indexer: None,
        };
        let mixed = self.backend.attend(sequences, &attention)?;
        match gates {
            Some(gates) => Ok(self.backend.gate(Gate::Sigmoid, gates.view(), mixed.view())?),
            None => Ok(mixed),
        }
    }
}
