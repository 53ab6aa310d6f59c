//! Grouped-query attention, up to its output projection.

use narrowcast_arch::{Norm, Part, Role, Rotary};
use narrowcast_compute::{Attention, Backend, Gate, Matrix, Rotation, View};

use super::Layer;
use crate::Error;

/// The rotation of heads of `head_size`, from element `start` on.
pub(super) fn rotation(rotary: &Rotary, head_size: usize, start: usize) -> Rotation<'_> {
    let Rotary { ref frequencies, magnitude, interleaved } = *rotary;
    Rotation { head_size, start, frequencies, magnitude, interleaved }
}

impl<B: Backend> Layer<'_, B> {
    pub(super) fn attention(&self, input: View<B>, sequences: &[usize]) -> Result<Matrix<B>, Error> {
        let narrowcast_arch::Attention { heads, kv_heads, head_size, qk_norm, .. } = self.architecture.attention;
        let (mut queries, mut keys) = (self.project(Role::Query, input)?, self.project(Role::Key, input)?);
        // Qwen3-Next follows each query head with a gate for that head's output.
        let mut gates = None;
        if queries.columns > heads * head_size {
            gates = Some(self.of_each_head(queries.view(), heads, head_size, head_size)?);
            queries = self.of_each_head(queries.view(), heads, 0, head_size)?;
        }
        if qk_norm {
            queries = self.norm(Norm::Query, queries.view())?;
            keys = self.norm(Norm::Key, keys.view())?;
        }
        let window = self.function.windows[self.index()];
        let rotary = if window.is_some() { &self.function.window_rotary } else { &self.function.rotary };
        for turning in [&mut queries, &mut keys] {
            self.backend.rotate(turning, sequences, &rotation(rotary, head_size, 0))?;
        }

        let (values, sinks) = (self.project(Role::Value, input)?, self.optional_vector(Role::Sinks, Part::Weight)?);
        self.note_cached([keys.view(), values.view()])?;
        let attention = Attention {
            queries: queries.view(),
            keys: keys.view(),
            values: values.view(),
            heads,
            kv_heads,
            scale: self.function.score_scale,
            cap: self.function.score_cap,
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
