//! The tensors that an [`Architecture`] has, under their published names. Their order is that of an output's shards.

use std::convert::Infallible;

use crate::architecture::Architecture;
use crate::layer::feed_forward::{Experts, Mlp};
use crate::layer::mixer::{Attention, DeltaNet, LatentAttention, Mixer, NormSpan};
use crate::layer::{Branch, Layer, Visitor};
use crate::role::Role;
use crate::tensor::{Norm, Parameter, Site, TensorSpec};

impl Architecture {
    /// Every tensor of the language model and its draft layers.
    pub fn tensors(&self) -> Vec<TensorSpec> {
        let mut list = Inventory { hidden: self.hidden, prefix: "", site: Site::default(), tensors: Vec::new() };
        list.weight(self.modules.embedding, Role::Embedding, &[self.vocab, self.hidden]);
        for (index, layer) in self.layers.iter().enumerate() {
            list.layer(layer, Site { layer: Some(index), ..Site::default() });
        }
        list.norm(self.modules.final_norm, Norm::Final, self.hidden);
        list.weight(self.modules.head, Role::Head, &[self.vocab, self.hidden]).optional = self.tied;
        for (index, draft) in self.draft_layers.iter().enumerate() {
            let site = Site { layer: Some(self.layers.len() + index), expert: None, draft: true };
            let placed = |tensor: &TensorSpec| TensorSpec { site, ..tensor.clone() };
            list.tensors.extend(draft.before.iter().map(placed));
            list.layer(&draft.layer, site);
            list.tensors.extend(draft.after.iter().map(placed));
        }
        list.tensors
    }
}

struct Inventory<'a> {
    hidden: usize,
    prefix: &'a str,
    site: Site,
    tensors: Vec<TensorSpec>,
}

impl Visitor for Inventory<'_> {
    type Input = ();
    type Error = Infallible;

    fn normalize(&mut self, branch: &Branch) -> Result<(), Infallible> {
        self.norm(branch.input_norm_module, branch.input_norm(), self.hidden);
        Ok(())
    }

    fn mixer(&mut self, branch: &Branch, mixer: &Mixer, (): &()) -> Result<(), Infallible> {
        match mixer {
            Mixer::Attention(attention) => self.attention(attention),
            Mixer::Latent(latent) => self.latent_attention(latent),
            Mixer::DeltaNet(delta) => self.delta_net(delta),
        }
        self.output_norm(branch);
        Ok(())
    }

    fn mlp(&mut self, branch: &Branch, mlp: &Mlp, (): &()) -> Result<(), Infallible> {
        self.output_norm(branch);
        for (name, role, shape) in self.matrices_of(mlp) {
            self.linear(&format!("{}.{name}", mlp.module), role, shape, mlp.bias);
        }
        if let Some(module) = mlp.output_gate {
            self.weight(module, Role::SharedWeight, &[1, self.hidden]);
        }
        Ok(())
    }

    fn experts(&mut self, experts: &Experts, (): &()) -> Result<(), Infallible> {
        let Experts { count, mlp, .. } = *experts;
        self.linear(experts.router, Role::Router, [count, self.hidden], experts.router_bias);
        if let Some(name) = experts.choice_bias {
            self.tensor(name, Role::Router, Parameter::ChoiceBias, &[count]);
        }
        let matrices = self.matrices_of(&mlp);
        if mlp.bias {
            for &(name, role, [rows, _]) in &matrices {
                self.tensor(&format!("{}.{name}_bias", mlp.module), role, Parameter::Bias, &[count, rows]);
            }
        }
        for expert in 0..count {
            for (name, role, shape) in &matrices {
                self.weight(&format!("{}.{expert}.{name}", mlp.module), *role, shape).site.expert = Some(expert);
            }
        }
        Ok(())
    }
}

impl<'a> Inventory<'a> {
    fn layer(&mut self, layer: &'a Layer, site: Site) {
        self.prefix = &layer.prefix;
        self.site = site;
        let Ok(()) = layer.walk(self);
        self.prefix = "";
        self.site = Site::default();
    }

    fn tensor(&mut self, name: &str, role: Role, parameter: Parameter, shape: &[usize]) -> &mut TensorSpec {
        let spec = TensorSpec::new(format!("{}{name}", self.prefix), role, shape);
        self.tensors.push(TensorSpec { parameter, site: self.site, ..spec });
        self.tensors.last_mut().expect("one was just pushed")
    }

    fn weight(&mut self, module: &str, role: Role, shape: &[usize]) -> &mut TensorSpec {
        self.tensor(&format!("{module}.weight"), role, Parameter::Weight, shape)
    }

    fn norm(&mut self, module: &str, norm: Norm, size: usize) {
        self.weight(module, Role::Norm, &[size]).parameter = Parameter::Norm(norm);
    }

    fn output_norm(&mut self, branch: &Branch) {
        if let Some((module, norm)) = branch.output_norm_module.zip(branch.output_norm()) {
            self.norm(module, norm, self.hidden);
        }
    }

    fn linear(&mut self, module: &str, role: Role, shape: [usize; 2], bias: bool) {
        self.weight(module, role, &shape);
        if bias {
            self.tensor(&format!("{module}.bias"), role, Parameter::Bias, &shape[..1]);
        }
    }

    fn matrices_of(&self, mlp: &Mlp) -> Vec<(&'static str, Role, [usize; 2])> {
        let inputs = mlp.input_projections().into_iter().map(|(input, rows)| (input, [rows, self.hidden]));
        let all = inputs.chain([(mlp.down(), [self.hidden, mlp.width])]);
        all.map(|(projection, shape)| (projection.name, projection.role, shape)).collect()
    }

    fn attention(&mut self, attention: &Attention) {
        let hidden = self.hidden;
        let within = |leaf: &str| format!("{}.{leaf}", attention.module);
        let queries = attention.heads * attention.head_size;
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
}
