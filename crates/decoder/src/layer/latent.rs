//! Latent attention and its sparse indexer, up to the output projection.

use narrowcast_arch::{LatentAttention, Mixer, Norm, Parameter, Role};
use narrowcast_compute::{AttentionOperands, Backend, IndexerOperands, Matrix, Rotation, View};

use super::attention::rotation;
use super::runner::LayerRunner;
use super::walk::Mixed;
use crate::Error;

impl<B: Backend> LayerRunner<'_, B> {
    pub(super) fn latent_attention(
        &self,
        latent: &LatentAttention,
        input: View<B>,
        sequences: &[usize],
        taken: Option<View<B>>,
    ) -> Result<Mixed<B>, Error> {
        let heads = latent.heads;
        let plain = latent.plain_size;
        let compress = |_| self.latent(Norm::QueryLatent, input);
        let compressed = latent.query_rank.map(compress).transpose()?;
        let query_input = compressed.as_ref().map_or(input, Matrix::view);
        let [mut keys, values] = self.expand_keys_and_values(latent, input)?;
        let mut queries = self.project(Role::Query, query_input)?;
        for turning in [&mut queries, &mut keys] {
            self.backend.rotate(
                turning,
                sequences,
                &rotation(&self.attention_settings().rotary, plain + latent.rotary_size, plain),
            )?;
        }

        // Engines cache the latent and the keys' rotary part as one vector, under one scale.
        self.note_cached([keys.view().columns(plain, latent.rotary_size); 2])?;
        // The indexer has no effect until a sequence is longer than what it keeps.
        let kept = self.settings.indexed_keys.filter(|kept| sequences.iter().any(|length| length > kept));
        let own = kept.and(latent.indexer).map(|_| self.index_inputs(input, query_input, sequences)).transpose()?;
        let index = own.as_ref().map(Matrix::view).or(taken);
        assert!(index.is_some() || kept.is_none(), "a sequence that needs an earlier layer's indexer has its inputs");
        let attention = AttentionOperands {
            queries: queries.view(),
            keys: keys.view(),
            values: values.view(),
            heads,
            kv_heads: heads,
            scale: self.attention_settings().score_scale,
            cap: None,
            window: None,
            sinks: None,
            pooled: None,
            indexer: index.zip(kept).map(|(inputs, kept)| self.indexer_operands(inputs, kept)),
        };
        Ok(Mixed {
            values: self.backend.attend(sequences, &attention)?,
            left: own.filter(|_| latent.sharing.is_some()),
        })
    }

    /// What one of latent attention's two inner norms gives, for the layer's normalized input.
    pub fn latent(&self, norm: Norm, input: View<B>) -> Result<Matrix<B>, Error> {
        let projected =
            self.project(if norm == Norm::QueryLatent { Role::QueryLatent } else { Role::KvLatent }, input)?;
        let rank = self.decoder.tensors.get(self.site, Role::Norm, Parameter::Norm(norm)).values();
        self.norm(norm, projected.view().columns(0, rank))
    }

    /// Each head's key is its own plain part, then the rotary part that all heads share.
    fn expand_keys_and_values(&self, latent: &LatentAttention, input: View<B>) -> Result<[Matrix<B>; 2], Error> {
        let LatentAttention { heads, value_size, .. } = *latent;
        let cached = self.project(Role::KvLatent, input)?;
        let plain = latent.plain_size;
        let normed = self.norm(Norm::KvLatent, cached.view().columns(0, latent.kv_rank))?;
        self.note_cached([normed.view(); 2])?;
        let expanded = self.project(Role::KvExpand, normed.view())?;
        let shared = cached.view().columns(latent.kv_rank, latent.rotary_size);
        let parts = (0..heads).flat_map(|head| [expanded.view().columns(head * (plain + value_size), plain), shared]);
        Ok([
            self.backend.splice(&Vec::from_iter(parts))?,
            self.of_each_head(expanded.view(), heads, plain, value_size)?,
        ])
    }

    /// The indexer's queries, keys and weights, side by side. It turns the first elements of a head.
    fn index_inputs(&self, input: View<B>, query_input: View<B>, sequences: &[usize]) -> Result<Matrix<B>, Error> {
        let mut queries = self.project(Role::IndexerQuery, query_input)?;
        let mut keys = self.norm(Norm::IndexerKey, self.project(Role::IndexerKey, input)?.view())?;
        let own_rotation = Rotation {
            interleaved: self.settings.is_indexer_interleaved,
            ..rotation(&self.attention_settings().rotary, keys.columns, 0)
        };
        for turning in [&mut queries, &mut keys] {
            self.backend.rotate(turning, sequences, &own_rotation)?;
        }
        let weights = self.project(Role::IndexerWeights, input)?;
        Ok(self.backend.splice(&[queries.view(), keys.view(), weights.view()])?)
    }

    fn indexer_operands<'a>(&self, inputs: View<'a, B>, kept: usize) -> IndexerOperands<'a, B> {
        let indexer = self.decoder.runnable.architecture.mixers().find_map(Mixer::indexer);
        let [queries, keys, weights] = indexer.expect("a model that keeps some keys has an indexer").widths();
        IndexerOperands {
            queries: inputs.columns(0, queries),
            keys: inputs.columns(queries, keys),
            weights: inputs.columns(queries + keys, weights),
            kept,
        }
    }
}
