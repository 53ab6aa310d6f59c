//! Compressed attention, up to the second of its two output projections.

use narrowcast_arch::{AttentionSettings, CompressedAttention, Compressor, Norm, Parameter, Role};
use narrowcast_compute::{
    AttentionOperands, Backend, IndexerOperands, Matrix, PooledKeys, PoolingOperands, Rotation, View,
};

use super::attention::rotation;
use super::runner::LayerRunner;
use crate::Error;

impl<B: Backend> LayerRunner<'_, B> {
    pub(super) fn compressed_attention(
        &self,
        attention: &CompressedAttention,
        input: View<B>,
        sequences: &[usize],
    ) -> Result<Matrix<B>, Error> {
        let heads = self.compressed_heads(attention, input, sequences)?;
        let weight = self.decoder.tensors.get(self.site, Role::GroupedOutput, Parameter::Weight);
        let width = attention.group_width();
        let rank = attention.group_rank;
        let project = |group| {
            self.project_rows(weight, group * rank..(group + 1) * rank, heads.view().columns(group * width, width))
        };
        let groups = (0..attention.groups).map(project).collect::<Result<Vec<_>, _>>()?;
        Ok(self.backend.splice(&Vec::from_iter(groups.iter().map(Matrix::view)))?)
    }

    /// The outputs of its heads, which the grouped projection reads.
    pub fn compressed_heads(
        &self,
        attention: &CompressedAttention,
        input: View<B>,
        sequences: &[usize],
    ) -> Result<Matrix<B>, Error> {
        let CompressedAttention { heads, head_size, .. } = *attention;
        let AttentionSettings { window, score_scale, .. } = *self.attention_settings();
        let latent = self.latent(Norm::QueryLatent, input)?;
        let mut queries = self.weightless_norm(self.project(Role::Query, latent.view())?.view(), head_size)?;
        let mut keys = self.latent(Norm::KvLatent, input)?;
        for turning in [&mut queries, &mut keys] {
            self.rotate_ends(turning, head_size, sequences, 1.0)?;
        }
        self.note_cached([keys.view(); 2])?;

        let longest = sequences.iter().copied().max().unwrap_or(0);
        let compressor = attention.compressor.filter(|compressor| longest >= compressor.ratio);
        let pool = |compressor| {
            self.pool(compressor, [Role::CompressorValue, Role::CompressorGate], Norm::Pooled, input, sequences)
        };
        let entries = compressor.map(pool).transpose()?;
        // The indexer has no effect until a sequence has more entries than it keeps.
        let indexed = attention.indexer.and(compressor.zip(self.settings.indexed_keys));
        let indexed = indexed.filter(|(compressor, kept)| longest / compressor.ratio > *kept);
        let index = indexed
            .map(|(compressor, _)| self.pooled_index(compressor, [input, latent.view()], sequences))
            .transpose()?;

        let sinks = self.vector(Role::Sinks, Parameter::Weight)?;
        let operands = AttentionOperands {
            queries: queries.view(),
            keys: keys.view(),
            values: keys.view(),
            heads,
            kv_heads: 1,
            scale: score_scale,
            cap: None,
            window,
            sinks: Some(sinks.view()),
            pooled: entries
                .as_ref()
                .zip(compressor)
                .map(|(entries, own)| PooledKeys { entries: entries.view(), ratio: own.ratio }),
            indexer: index.as_ref().zip(indexed).map(|([queries, keys, weights], (_, kept))| IndexerOperands {
                queries: queries.view(),
                keys: keys.view(),
                weights: weights.view(),
                kept,
            }),
        };
        let mut mixed = self.backend.attend(sequences, &operands)?;
        // The values were rotated, since they are the keys.
        self.rotate_ends(&mut mixed, head_size, sequences, -1.0)?;
        Ok(mixed)
    }

    /// The indexer's queries, keys and weights.
    fn pooled_index(
        &self,
        compressor: Compressor,
        [input, latent]: [View<B>; 2],
        sequences: &[usize],
    ) -> Result<[Matrix<B>; 3], Error> {
        let keys =
            self.pool(compressor, [Role::IndexerValue, Role::IndexerGate], Norm::IndexerKey, input, sequences)?;
        let mut queries = self.project(Role::IndexerQuery, latent)?;
        self.rotate_ends(&mut queries, keys.columns, sequences, 1.0)?;
        Ok([queries, keys, self.project(Role::IndexerWeights, input)?])
    }

    /// A compressor's entries, each rotated by the position of its run's first token.
    fn pool(
        &self,
        compressor: Compressor,
        [value, gate]: [Role; 2],
        norm: Norm,
        input: View<B>,
        sequences: &[usize],
    ) -> Result<Matrix<B>, Error> {
        let values = self.project(value, input)?;
        let logits = self.project(gate, input)?;
        let bias = self.backend.upload(self.values(gate, Parameter::PositionBias)?, logits.columns)?;
        let pooling = PoolingOperands {
            values: values.view(),
            logits: logits.view(),
            position_bias: bias.view(),
            overlaps: compressor.overlaps,
        };
        let mut entries = self.norm(norm, self.backend.pool(sequences, &pooling)?.view())?;
        self.rotate_ends(&mut entries, pooling.entry_size(), sequences, compressor.ratio as f32)?;
        Ok(entries)
    }

    /// Rotates the last elements of each head, as if a row's position were `step` times what it is.
    fn rotate_ends(&self, heads: &mut Matrix<B>, size: usize, sequences: &[usize], step: f32) -> Result<(), Error> {
        let rotary = &self.attention_settings().rotary;
        let frequencies = Vec::from_iter(rotary.frequencies.iter().map(|frequency| step * frequency));
        let usual = rotation(rotary, size, size - 2 * frequencies.len());
        Ok(self.backend.rotate(heads, sequences, &Rotation { frequencies: &frequencies, ..usual })?)
    }
}
