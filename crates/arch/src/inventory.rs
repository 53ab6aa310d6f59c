//! The tensors that an [`Architecture`] has, under their published names.

use crate::{Architecture, DeltaNet, Experts, Family, Latent, Norm, Part, Role};

/// Where in the model a tensor sits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site {
    /// The decoder layer. Draft layers are numbered on from the last one.
    pub layer: Option<usize>,
    /// The routed expert.
    pub expert: Option<usize>,
    /// Whether it belongs to multi-token prediction, which plays no part in the logits.
    pub draft: bool,
}

/// One logical tensor. A matrix is `[out, in]`, and each routed expert's is a tensor of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorSpec {
    /// The published name. Where experts are published stacked, the name that engines give one expert.
    pub name: String,
    /// What it is for.
    pub role: Role,
    /// Which of that role's tensors it is.
    pub part: Part,
    /// Where it sits.
    pub site: Site,
    /// Its shape.
    pub shape: Vec<usize>,
    /// Whether a checkpoint may omit it, as a copy of another tensor.
    pub optional: bool,
}

impl TensorSpec {
    /// The name of the layer that this is the weight of.
    pub fn module(&self) -> &str {
        self.name.strip_suffix(".weight").unwrap_or(&self.name)
    }

    /// Whether it is the weight of a linear layer that engines can take quantized.
    pub fn is_quantizable(&self) -> bool {
        self.role.split().is_some() && self.shape.len() == 2 && self.name.ends_with(".weight")
    }
}

impl Architecture {
    /// Every tensor of the language model and its draft layers, in the order that they run.
    pub fn tensors(&self) -> Vec<TensorSpec> {
        let root = if self.family == Family::Gemma3Multimodal { "language_model." } else { "" };
        let mut list = Inventory { model: self, prefix: root.to_owned(), site: Site::default(), tensors: Vec::new() };
        list.weight("model.embed_tokens", Role::Embedding, &[self.vocab, self.hidden]);
        for layer in 0..self.layers {
            list.site.layer = Some(layer);
            list.layer(format!("{root}model.layers.{layer}."), layer);
        }
        (list.prefix, list.site) = (root.to_owned(), Site::default());
        list.norm("model.norm", Norm::Final, self.hidden);
        list.weight("lm_head", Role::Head, &[self.vocab, self.hidden]).optional = self.tied;
        for draft in 0..self.draft_layers {
            list.draft(draft);
        }
        list.tensors
    }
}

struct Inventory<'a> {
    model: &'a Architecture,
    prefix: String,
    site: Site,
    tensors: Vec<TensorSpec>,
}

impl Inventory<'_> {
    fn tensor(&mut self, name: &str, role: Role, shape: &[usize]) -> &mut TensorSpec {
        let name = format!("{}{name}", self.prefix);
        self.tensors.push(TensorSpec {
            name,
            role,
            part: Part::Weight,
            site: self.site,
            shape: shape.to_vec(),
            optional: false,
        });
        self.tensors.last_mut().expect("just pushed")
    }

    fn weight(&mut self, module: &str, role: Role, shape: &[usize]) -> &mut TensorSpec {
        self.tensor(&format!("{module}.weight"), role, shape)
    }

    fn norm(&mut self, module: &str, norm: Norm, size: usize) {
        self.weight(module, Role::Norm, &[size]).part = Part::Norm(norm);
    }

    fn linear(&mut self, module: &str, role: Role, shape: [usize; 2], bias: bool) {
        self.weight(module, role, &shape);
        if bias {
            self.tensor(&format!("{module}.bias"), role, &shape[..1]).part = Part::Bias;
        }
    }

    fn layer(&mut self, prefix: String, layer: usize) {
        let model = self.model;
        self.prefix = prefix;
        self.norm("input_layernorm", Norm::BeforeMixer, model.hidden);
        match (model.delta_net_at(layer), &model.attention.latent) {
            (Some(delta), _) => self.delta_net(delta),
            (None, Some(latent)) => self.latent_attention(latent),
            (None, None) => self.attention(),
        }
        let after_attention = if model.family.is_gemma() { Norm::AfterMixer } else { Norm::BeforeFeedForward };
        self.norm("post_attention_layernorm", after_attention, model.hidden);
        if model.family.is_gemma() {
            self.norm("pre_feedforward_layernorm", Norm::BeforeFeedForward, model.hidden);
            self.norm("post_feedforward_layernorm", Norm::AfterFeedForward, model.hidden);
        }
        if let Some(experts) = model.experts_at(layer) {
            self.mixture(experts);
        } else if let Some(width) = model.mlp_width {
            self.feed_forward("mlp", [Role::MlpGate, Role::MlpUp, Role::MlpDown], width);
        }
    }

    fn attention(&mut self) {
        let Architecture { family, hidden, ref attention, .. } = *self.model;
        let (queries, keys) = (attention.heads * attention.head_size, attention.kv_heads * attention.head_size);
        let with_gates = if family == Family::Qwen3Next { 2 * queries } else { queries };
        self.linear("self_attn.q_proj", Role::Query, [with_gates, hidden], attention.input_bias);
        self.linear("self_attn.k_proj", Role::Key, [keys, hidden], attention.input_bias);
        self.linear("self_attn.v_proj", Role::Value, [keys, hidden], attention.input_bias);
        if attention.qk_norm {
            self.norm("self_attn.q_norm", Norm::Query, attention.head_size);
            self.norm("self_attn.k_norm", Norm::Key, attention.head_size);
        }
        if family == Family::GptOss {
            self.tensor("self_attn.sinks", Role::Sinks, &[attention.heads]);
        }
        self.linear("self_attn.o_proj", Role::AttentionOutput, [hidden, queries], attention.output_bias);
    }

    fn latent_attention(&mut self, latent: &Latent) {
        let Architecture { hidden, ref attention, .. } = *self.model;
        let queries = attention.heads * (latent.plain_size + latent.rotary_size);
        if let Some(rank) = latent.query_rank {
            self.linear("self_attn.q_a_proj", Role::QueryLatent, [rank, hidden], attention.input_bias);
            self.norm("self_attn.q_a_layernorm", Norm::QueryLatent, rank);
            self.weight("self_attn.q_b_proj", Role::Query, &[queries, rank]);
        } else {
            self.weight("self_attn.q_proj", Role::Query, &[queries, hidden]);
        }
        let cached = latent.kv_rank + latent.rotary_size;
        self.linear("self_attn.kv_a_proj_with_mqa", Role::KvLatent, [cached, hidden], attention.input_bias);
        self.norm("self_attn.kv_a_layernorm", Norm::KvLatent, latent.kv_rank);
        let expanded = attention.heads * (latent.plain_size + attention.head_size);
        self.weight("self_attn.kv_b_proj", Role::KvExpand, &[expanded, latent.kv_rank]);
        if let Some([heads, size]) = latent.indexer {
            self.weight(
                "self_attn.indexer.wq_b",
                Role::IndexerQuery,
                &[heads * size, latent.query_rank.unwrap_or(hidden)],
            );
            self.weight("self_attn.indexer.wk", Role::IndexerKey, &[size, hidden]);
            self.norm("self_attn.indexer.k_norm", Norm::IndexerKey, size);
            self.tensor("self_attn.indexer.k_norm.bias", Role::Norm, &[size]).part = Part::Bias;
            self.weight("self_attn.indexer.weights_proj", Role::IndexerWeights, &[heads, hidden]);
        }
        let values = attention.heads * attention.head_size;
        self.linear("self_attn.o_proj", Role::AttentionOutput, [hidden, values], attention.output_bias);
    }

    fn delta_net(&mut self, delta: &DeltaNet) {
        let hidden = self.model.hidden;
        let (keys, values) = (delta.key_heads * delta.key_size, delta.value_heads * delta.value_size);
        self.weight("linear_attn.in_proj_qkvz", Role::DeltaInput, &[2 * keys + 2 * values, hidden]);
        self.weight("linear_attn.in_proj_ba", Role::DeltaGates, &[2 * delta.value_heads, hidden]);
        self.weight("linear_attn.conv1d", Role::DeltaState, &[2 * keys + values, 1, delta.taps]);
        self.tensor("linear_attn.A_log", Role::DeltaState, &[delta.value_heads]).part = Part::Decay;
        self.tensor("linear_attn.dt_bias", Role::DeltaState, &[delta.value_heads]).part = Part::Bias;
        self.norm("linear_attn.norm", Norm::Delta, delta.value_size);
        self.weight("linear_attn.out_proj", Role::DeltaOutput, &[hidden, values]);
    }

    fn feed_forward(&mut self, module: &str, roles: [Role; 3], width: usize) {
        let Architecture { family, hidden, mlp_bias, .. } = *self.model;
        let names = if family == Family::Mixtral { ["w1", "w3", "w2"] } else { ["gate_proj", "up_proj", "down_proj"] };
        for ((name, role), shape) in
            names.into_iter().zip(roles).zip([[width, hidden], [width, hidden], [hidden, width]])
        {
            self.linear(&format!("{module}.{name}"), role, shape, mlp_bias);
        }
    }

    fn mixture(&mut self, experts: &Experts) {
        let Architecture { family, hidden, .. } = *self.model;
        let Experts { count, width, .. } = *experts;
        let (block, router) = match family {
            Family::Mixtral => ("block_sparse_moe", "gate"),
            Family::GraniteMoe => ("block_sparse_moe", "router.layer"),
            Family::GptOss => ("mlp", "router"),
            _ => ("mlp", "gate"),
        };
        self.linear(&format!("{block}.{router}"), Role::Router, [count, hidden], family == Family::GptOss);
        if family.is_deepseek() {
            self.tensor("mlp.gate.e_score_correction_bias", Role::Router, &[count]).part = Part::ChoiceBias;
        }
        if family == Family::GptOss {
            self.tensor("mlp.experts.gate_up_proj_bias", Role::ExpertGateUp, &[count, 2 * width]).part = Part::Bias;
            self.tensor("mlp.experts.down_proj_bias", Role::ExpertDown, &[count, hidden]).part = Part::Bias;
        }
        for expert in 0..count {
            self.site.expert = Some(expert);
            let module = format!("{block}.experts.{expert}");
            if family == Family::GptOss {
                self.weight(&format!("{module}.gate_up_proj"), Role::ExpertGateUp, &[2 * width, hidden]);
                self.weight(&format!("{module}.down_proj"), Role::ExpertDown, &[hidden, width]);
            } else {
                self.feed_forward(&module, [Role::ExpertGate, Role::ExpertUp, Role::ExpertDown], width);
            }
        }
        self.site.expert = None;
        if let Some(width) = experts.shared_width {
            let module = if family.is_deepseek() { "mlp.shared_experts" } else { "mlp.shared_expert" };
            self.feed_forward(module, [Role::SharedGate, Role::SharedUp, Role::SharedDown], width);
            if family == Family::Qwen3Next {
                self.weight("mlp.shared_expert_gate", Role::SharedWeight, &[1, hidden]);
            }
        }
    }

    fn draft(&mut self, draft: usize) {
        let Architecture { family, hidden, vocab, layers, .. } = *self.model;
        let layer = layers + draft;
        self.site = Site { layer: Some(layer), expert: None, draft: true };
        if family == Family::Qwen3Next {
            self.prefix = "mtp.".to_owned();
            for norm in ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"] {
                self.weight(norm, Role::Norm, &[hidden]);
            }
            self.weight("fc", Role::MtpProjection, &[hidden, 2 * hidden]);
            self.layer(format!("mtp.layers.{draft}."), layer);
        } else {
            self.layer(format!("model.layers.{layer}."), layer);
            for norm in ["enorm", "hnorm", "shared_head.norm"] {
                self.weight(norm, Role::Norm, &[hidden]);
            }
            self.weight("eh_proj", Role::MtpProjection, &[hidden, 2 * hidden]);
            self.weight("embed_tokens", Role::Embedding, &[vocab, hidden]).optional = true;
            self.weight("shared_head.head", Role::Head, &[vocab, hidden]).optional = true;
        }
    }
}
