//! The tensors of each kind of mixer.

use super::Inventory;
use crate::layer::compressed::{CompressedAttention, Compressor};
use crate::layer::mixer::{Attention, LatentAttention, Mixer, NormSpan};
use crate::layer::recurrent::{DeltaNet, Mamba};
use crate::role::Role;
use crate::tensor::{Norm, Parameter};

impl Inventory<'_> {
    pub(super) fn list_mixer(&mut self, mixer: &Mixer) {
        match mixer {
            Mixer::Attention(attention) => self.attention(attention),
            Mixer::Latent(latent) => self.latent_attention(latent),
            Mixer::Compressed(compressed) => self.compressed_attention(compressed),
            Mixer::DeltaNet(delta) => self.delta_net(delta),
            Mixer::Mamba(mamba) => self.mamba(mamba),
        }
    }

    fn attention(&mut self, attention: &Attention) {
        let hidden = self.hidden;
        let within = |leaf: &str| format!("{}.{leaf}", attention.module);
        let queries = attention.heads * attention.head_size;
        let first = self.tensors.len();
        for (module, role, rows) in attention.input_projections() {
            self.linear(&within(module), role, [rows, hidden], attention.input_bias);
        }
        if let Some(span) = attention.qk_norm {
            let size = |heads: usize| {
                if span == NormSpan::AllHeads { heads * attention.head_size } else { attention.head_size }
            };
            self.norm(&within("q_norm"), Norm::Query, size(attention.heads));
            self.norm(&within("k_norm"), Norm::Key, size(attention.kv_heads));
        }
        if attention.sinks {
            self.tensor(&within("sinks"), Role::Sinks, Parameter::Weight, &[attention.heads]);
        }
        self.linear(&within("o_proj"), Role::AttentionOutput, [hidden, queries], attention.output_bias);
        // Gemma 4 is published with these even where nothing reads them, and transformers saves it without.
        for tensor in &mut self.tensors[first..] {
            let gives_keys =
                matches!(tensor.role, Role::Key | Role::Value) || tensor.parameter == Parameter::Norm(Norm::Key);
            tensor.optional = gives_keys && attention.takes_keys();
        }
    }

    fn latent_attention(&mut self, latent: &LatentAttention) {
        let hidden = self.hidden;
        let queries = latent.heads * latent.key_size();
        if let Some(rank) = latent.query_rank {
            self.linear("self_attn.q_a_proj", Role::QueryLatent, [rank, hidden], latent.bias);
            self.norm("self_attn.q_a_layernorm", Norm::QueryLatent, rank);
            self.weight("self_attn.q_b_proj", Role::Query, &[queries, rank]);
        } else {
            self.weight("self_attn.q_proj", Role::Query, &[queries, hidden]);
        }
        let cached = latent.kv_rank + latent.rotary_size;
        self.linear("self_attn.kv_a_proj_with_mqa", Role::KvLatent, [cached, hidden], latent.bias);
        self.norm("self_attn.kv_a_layernorm", Norm::KvLatent, latent.kv_rank);
        let expanded = latent.heads * (latent.plain_size + latent.value_size);
        self.weight("self_attn.kv_b_proj", Role::KvExpand, &[expanded, latent.kv_rank]);
        if let Some(indexer) = latent.indexer {
            let query_shape = [indexer.heads * indexer.head_size, latent.query_rank.unwrap_or(hidden)];
            self.weight("self_attn.indexer.wq_b", Role::IndexerQuery, &query_shape);
            self.weight("self_attn.indexer.wk", Role::IndexerKey, &[indexer.head_size, hidden]);
            self.norm("self_attn.indexer.k_norm", Norm::IndexerKey, indexer.head_size);
            self.tensor("self_attn.indexer.k_norm.bias", Role::Norm, Parameter::Bias, &[indexer.head_size]);
            self.weight("self_attn.indexer.weights_proj", Role::IndexerWeights, &[indexer.heads, hidden]);
        }
        let values = latent.heads * latent.value_size;
        self.linear("self_attn.o_proj", Role::AttentionOutput, [hidden, values], latent.bias);
    }

    fn compressed_attention(&mut self, attention: &CompressedAttention) {
        let CompressedAttention { heads, head_size, query_rank, .. } = *attention;
        let hidden = self.hidden;
        self.weight("attn.wq_a", Role::QueryLatent, &[query_rank, hidden]);
        self.norm("attn.q_norm", Norm::QueryLatent, query_rank);
        self.weight("attn.wq_b", Role::Query, &[heads * head_size, query_rank]);
        self.weight("attn.wkv", Role::KvLatent, &[head_size, hidden]);
        self.norm("attn.kv_norm", Norm::KvLatent, head_size);
        self.tensor("attn.attn_sink", Role::Sinks, Parameter::Weight, &[heads]);
        if let Some(compressor) = attention.compressor {
            let roles = [Role::CompressorValue, Role::CompressorGate];
            self.compressor("attn.compressor", compressor, roles, Norm::Pooled, head_size);
        }
        if let Some((indexer, compressor)) = attention.indexer.zip(attention.compressor) {
            let roles = [Role::IndexerValue, Role::IndexerGate];
            self.compressor("attn.indexer.compressor", compressor, roles, Norm::IndexerKey, indexer.head_size);
            self.weight("attn.indexer.wq_b", Role::IndexerQuery, &[indexer.heads * indexer.head_size, query_rank]);
            self.weight("attn.indexer.weights_proj", Role::IndexerWeights, &[indexer.heads, hidden]);
        }
        let ranks = attention.groups * attention.group_rank;
        self.weight("attn.wo_a", Role::GroupedOutput, &[ranks, attention.group_width()]);
        self.weight("attn.wo_b", Role::AttentionOutput, &[hidden, ranks]);
    }

    fn compressor(&mut self, module: &str, compressor: Compressor, [value, gate]: [Role; 2], norm: Norm, size: usize) {
        let rows = compressor.rows(size);
        self.weight(&format!("{module}.wkv"), value, &[rows, self.hidden]);
        self.weight(&format!("{module}.wgate"), gate, &[rows, self.hidden]);
        self.tensor(&format!("{module}.ape"), gate, Parameter::PositionBias, &[compressor.ratio, rows]);
        self.norm(&format!("{module}.norm"), norm, size);
    }

    fn delta_net(&mut self, delta: &DeltaNet) {
        let hidden = self.hidden;
        let convolved = delta.convolved_channels();
        let values = delta.value_heads * delta.value_size;
        for (module, role, rows) in delta.input_projections() {
            self.weight(&format!("linear_attn.{module}"), role, &[rows, hidden]);
        }
        self.weight("linear_attn.conv1d", Role::DeltaState, &[convolved, 1, delta.taps]);
        self.tensor("linear_attn.A_log", Role::DeltaState, Parameter::Decay, &[delta.value_heads]);
        self.tensor("linear_attn.dt_bias", Role::DeltaState, Parameter::Bias, &[delta.value_heads]);
        self.norm("linear_attn.norm", Norm::Delta, delta.value_size);
        self.weight("linear_attn.out_proj", Role::DeltaOutput, &[hidden, values]);
    }

    fn mamba(&mut self, mamba: &Mamba) {
        let convolved = mamba.convolved_channels();
        self.linear("mixer.in_proj", Role::MambaInput, [mamba.input_rows().iter().sum(), self.hidden], mamba.bias);
        self.weight("mixer.conv1d", Role::MambaState, &[convolved, 1, mamba.taps]);
        if mamba.convolution_bias {
            self.tensor("mixer.conv1d.bias", Role::MambaState, Parameter::Bias, &[convolved]);
        }
        self.tensor("mixer.A_log", Role::MambaState, Parameter::Decay, &[mamba.heads]);
        self.tensor("mixer.dt_bias", Role::MambaState, Parameter::StepBias, &[mamba.heads]);
        self.tensor("mixer.D", Role::MambaState, Parameter::Skip, &[mamba.heads]);
        self.norm("mixer.norm", Norm::Mamba, mamba.channels());
        self.linear("mixer.out_proj", Role::MambaOutput, [self.hidden, mamba.channels()], mamba.bias);
    }
}
