//! Grouped-query attention, up to its output projection.

use narrowcast_arch::{Attention, AttentionSettings, Norm, Parameter, Role, Rotary, Sharing};
use narrowcast_compute::{AttentionOperands, Axis, Backend, Gate, Matrix, Rotation, View, positions, tiles};

use super::runner::LayerRunner;
use super::walk::Mixed;
use crate::Error;

/// The rotation of heads of `head_size`, from element `start` on.
pub(super) fn rotation(rotary: &Rotary, head_size: usize, start: usize) -> Rotation<'_> {
    let Rotary { ref frequencies, magnitude, interleaved, .. } = *rotary;
    Rotation { head_size, start, frequencies, magnitude, interleaved }
}

impl<B: Backend> LayerRunner<'_, B> {
    /// `taken` has an earlier layer's keys and values side by side, if it has none of its own.
    pub(super) fn attention(
        &self,
        shape: &Attention,
        input: View<B>,
        sequences: &[usize],
        taken: Option<View<B>>,
    ) -> Result<Mixed<B>, Error> {
        let Attention { heads, kv_heads, head_size, output_gate, .. } = *shape;
        let AttentionSettings { window, is_chunked, ref rotary, score_scale, score_cap, .. } =
            *self.attention_settings();
        let (mut queries, own) = if shape.takes_keys() {
            (self.project(Role::Query, input)?, None)
        } else {
            let [queries, keys, mut values] = self.queries_keys_and_values(shape, input)?;
            if shape.normalizes_values {
                values = self.weightless_norm(values.view(), head_size)?;
            }
            (queries, Some([self.prepare_heads(shape, Norm::Key, keys, sequences)?, values]))
        };
        let mut gates = None;
        if output_gate {
            gates = Some(self.of_each_head(queries.view(), heads, head_size, head_size)?);
            queries = self.of_each_head(queries.view(), heads, 0, head_size)?;
        }
        queries = self.prepare_heads(shape, Norm::Query, queries, sequences)?;
        if let Some(growth) = rotary.query_growth {
            let factors = Vec::from_iter(positions(sequences).into_iter().map(|position| growth.at(position)));
            self.backend.rescale(&mut queries, Axis::Rows, &factors)?;
        }

        let width = kv_heads * head_size;
        let halves = taken.map(|both| [both.columns(0, width), both.columns(width, width)]);
        let [keys, values] = own
            .as_ref()
            .map(|own| own.each_ref().map(Matrix::view))
            .or(halves)
            .expect("an earlier layer left its keys");
        let sinks = self.optional_vector(Role::Sinks, Parameter::Weight)?;
        self.note_cached([keys, values])?;
        let attention = AttentionOperands {
            queries: queries.view(),
            keys,
            values,
            heads,
            kv_heads,
            scale: score_scale,
            cap: score_cap,
            window,
            sinks: sinks.as_ref().map(Matrix::view),
            pooled: None,
            indexer: None,
        };
        // Once its heads are rotated, a chunk is as good as a sequence of its own.
        let longest = window.filter(|_| is_chunked).unwrap_or(input.rows);
        let chunks = sequences.iter().flat_map(|&length| tiles(0..length, longest)).map(|chunk| chunk.len());
        let mut mixed = self.backend.attend(&Vec::from_iter(chunks), &attention)?;
        if let Some(gates) = gates {
            mixed = self.backend.gate(Gate::Sigmoid, gates.view(), mixed.view())?;
        }
        let leaves_keys = matches!(shape.sharing, Some(Sharing::Leaves(_)));
        Ok(Mixed { values: mixed, left: leaves_keys.then(|| self.backend.splice(&[keys, values])).transpose()? })
    }

    fn queries_keys_and_values(&self, shape: &Attention, input: View<B>) -> Result<[Matrix<B>; 3], Error> {
        if !shape.is_fused {
            let keys = self.project(Role::Key, input)?;
            let values = if shape.keys_are_values {
                self.backend.splice(&[keys.view()])?
            } else {
                self.project(Role::Value, input)?
            };
            return Ok([self.project(Role::Query, input)?, keys, values]);
        }
        let all = self.project(Role::QueryKeyValue, input)?;
        let part = |first, count| self.backend.splice(&[all.view().columns(first, count)]);
        let [queries, keys, values] = shape.input_rows();
        Ok([part(0, queries)?, part(queries, keys)?, part(queries + keys, values)?])
    }

    /// Normalizes and rotates queries or keys, as far as the layer does.
    fn prepare_heads(
        &self,
        shape: &Attention,
        norm: Norm,
        mut heads: Matrix<B>,
        sequences: &[usize],
    ) -> Result<Matrix<B>, Error> {
        let settings = self.attention_settings();
        if shape.qk_norm.is_some() {
            heads = self.norm(norm, heads.view())?;
        }
        if !settings.rotary.frequencies.is_empty() {
            self.rotate_heads(&mut heads, sequences, &settings.rotary, shape.head_size)?;
        }
        if settings.normalizes_heads {
            heads = self.weightless_norm(heads.view(), shape.head_size)?;
        }
        Ok(heads)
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
