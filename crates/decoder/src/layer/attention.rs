//! Grouped-query attention, up to its output projection.

use narrowcast_arch::{Attention, AttentionSettings, Norm, Parameter, Role, Rotary};
use narrowcast_compute::{AttentionOperands, Axis, Backend, Gate, Matrix, Rotation, View};

use super::runner::LayerRunner;
use crate::Error;

/// The rotation of heads of `head_size`, from element `start` on.
pub(super) fn rotation(rotary: &Rotary, head_size: usize, start: usize) -> Rotation<'_> {
    let Rotary { ref frequencies, magnitude, interleaved, .. } = *rotary;
    Rotation { head_size, start, frequencies, magnitude, interleaved }
}

impl<B: Backend> LayerRunner<'_, B> {
    pub(super) fn attention(&self, shape: &Attention, input: View<B>, sequences: &[usize]) -> Result<Matrix<B>, Error> {
        let Attention { heads, kv_heads, head_size, qk_norm, output_gate, .. } = *shape;
        let AttentionSettings { window, ref rotary, score_scale, score_cap } = *self.attention_settings();
        let [mut queries, mut keys, values] = self.queries_keys_and_values(shape, input)?;
        let mut gates = None;
        if output_gate {
            gates = Some(self.of_each_head(queries.view(), heads, head_size, head_size)?);
            queries = self.of_each_head(queries.view(), heads, 0, head_size)?;
        }
        if qk_norm.is_some() {
            queries = self.norm(Norm::Query, queries.view())?;
            keys = self.norm(Norm::Key, keys.view())?;
        }
        for turning in [&mut queries, &mut keys] {
            self.rotate_heads(turning, sequences, rotary, head_size)?;
        }
        if let Some(growth) =
            rotary.query_growth.filter(|growth| sequences.iter().any(|&tokens| tokens > growth.period))
        {
            let factors = sequences.iter().flat_map(|&tokens| 0..tokens).map(|position| growth.at(position));
            self.backend.rescale(&mut queries, Axis::Rows, &Vec::from_iter(factors))?;
        }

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

    fn queries_keys_and_values(&self, shape: &Attention, input: View<B>) -> Result<[Matrix<B>; 3], Error> {
        if !shape.is_fused {
            return Ok([
                self.project(Role::Query, input)?,
                self.project(Role::Key, input)?,
                self.project(Role::Value, input)?,
            ]);
        }
        let all = self.project(Role::QueryKeyValue, input)?;
        let part = |first, count| self.backend.splice(&[all.view().columns(first, count)]);
        let [queries, keys, values] = shape.input_rows();
        Ok([part(0, queries)?, part(queries, keys)?, part(queries + keys, values)?])
    }

    /// Each sequence turns by the frequencies of its own length, whatever is in the batch beside it.
    fn rotate_heads(
        &self,
        heads: &mut Matrix<B>,
        sequences: &[usize],
        rotary: &Rotary,
        size: usize,
    ) -> Result<(), Error> {
        let mut first = 0;
        for run in sequences.chunk_by(|&one, &next| rotary.frequencies_for(one) == rotary.frequencies_for(next)) {
            let rotation = Rotation { frequencies: rotary.frequencies_for(run[0]), ..rotation(rotary, size, 0) };
            if run.len() == sequences.len() {
                return Ok(self.backend.rotate(heads, sequences, &rotation)?);
            }
            let end = first + run.iter().sum::<usize>();
            let mut rows = self.backend.splice(&[heads.view().rows(first..end)])?;
            self.backend.rotate(&mut rows, run, &rotation)?;
            self.backend.place(heads, first, rows.view())?;
            first = end;
        }
        Ok(())
    }
}
