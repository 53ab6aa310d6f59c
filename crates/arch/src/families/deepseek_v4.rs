//! DeepSeek-V4: several residual streams, compressed attention, and first layers that choose experts by token id.
//!
//! transformers saves its config with other keys than it is published with, so most settings are read in two ways.

use super::common;
use crate::architecture::{Architecture, DraftLayer, OuterModules};
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice, renamed};
use crate::forward::fields::Fields;
use crate::forward::rotary::RotaryRules;
use crate::forward::routing::{self, Routing, Scoring};
use crate::forward::rules::ForwardRules;
use crate::forward::settings::{Activation, ForwardSettings, HyperSettings};
use crate::forward::windows::{self, LAYER_TYPES};
use crate::fusion::FusionGroup;
use crate::layer::compressed::{CompressedAttention, Compressor};
use crate::layer::feed_forward::{Experts, Mlp, MlpLayout};
use crate::layer::mixer::{Indexer, Mixer};
use crate::layer::{Block, Branch, Connection, Layer, ResidualRule};
use crate::role::Role;
use crate::tensor::TensorSpec;

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules {
        rotary: RotaryRules {
            partial_factor: Some(1.0),
            interleaved: |_| Ok(true),
            kinds: &["default", "yarn"],
            ..RotaryRules::USUAL
        },
        windows: |fields, layers| Ok(vec![windows::width(fields, Some(128))?; layers]),
        activation,
        indexed_keys: 512,
        experts_per_token: |fields| routing::experts_per_token(fields, EXPERTS_PER_TOKEN),
        routing,
        adjust,
        ..ForwardRules::USUAL
    },
    default_positions: 1_048_576,
    fusion_groups: &[
        FusionGroup::QUERY_LATENT_AND_KEY,
        FusionGroup::COMPRESSOR,
        FusionGroup::INDEXER_COMPRESSOR,
        FusionGroup::SHARED_GATE_UP,
        FusionGroup::EXPERTS,
    ],
    published_name,
    has_deepseek_v4_names: true,
    tokenizer: TokenizerChoice::FileAlone,
    ..Family::new("deepseek_v4", "DeepseekV4ForCausalLM", architecture)
};

const MODULES: OuterModules = OuterModules { embedding: "embed", final_norm: "norm", head: "head" };
const MATRIX_NAMES: [&str; 3] = ["w1", "w3", "w2"];
const EXPERTS_PER_TOKEN: usize = 6;
/// Far above any model. A hyper-connection has a weight for each pair of streams.
const MAX_STREAMS: usize = 64;
const MAX_SINKHORN_ITERATIONS: usize = 1000;
const RATIOS: &str = "compress_ratios";
const RATES: &str = "compress_rates";
/// transformers' names for the kinds of layer, each with its published ratio.
const KINDS: [(&str, usize); 3] =
    [("sliding_attention", 0), ("compressed_sparse_attention", INDEXED_RATIO), ("heavily_compressed_attention", 128)];
const INDEXED_RATIO: usize = 4;

/// From transformers' names in memory, in this order.
const RENAMINGS: &[(&str, &str)] = &[
    ("embed_tokens.", "embed."),
    ("lm_head.", "head."),
    ("hc_head.hc_", "hc_head_"),
    (".attn_hc.", ".hc_attn_"),
    (".ffn_hc.", ".hc_ffn_"),
    (".input_layernorm.", ".attn_norm."),
    (".post_attention_layernorm.", ".ffn_norm."),
    (".self_attn.", ".attn."),
    (".mlp.", ".ffn."),
    (".compressor.indexer.scorer.", ".indexer."),
    (".compressor.indexer.q_b_proj.", ".indexer.wq_b."),
    (".compressor.indexer.", ".indexer.compressor."),
    (".compressor.kv_norm.", ".compressor.norm."),
    (".compressor.gate_proj.", ".compressor.wgate."),
    (".position_bias", ".ape"),
    (".attn.norm.", ".attn.kv_norm."),
    (".q_a_norm.", ".q_norm."),
    (".q_a_proj.", ".wq_a."),
    (".q_b_proj.", ".wq_b."),
    (".kv_proj.", ".wkv."),
    (".o_a_proj.", ".wo_a."),
    (".o_b_proj.", ".wo_b."),
    (".sinks", ".attn_sink"),
    (".e_score_correction_bias", ".bias"),
    (".gate_proj.weight", ".w1.weight"),
    (".up_proj.weight", ".w3.weight"),
    (".down_proj.weight", ".w2.weight"),
];

fn published_name(name: &str) -> String {
    renamed(name.strip_prefix("model.").unwrap_or(name), RENAMINGS)
}

fn architecture(config: Config) -> Result<Architecture, Error> {
    let streams = config.size_or("hc_mult", 4)?;
    if !(2..=MAX_STREAMS).contains(&streams) {
        return Err(Error::new("hc_mult", format!("is {streams}, and must be from 2 to {MAX_STREAMS}")));
    }
    let layers = common::layer_count(config)?;
    let ratios = published_ratios(config, layers)?;
    let listed = config.per_layer("mlp_layer_types", layers, "hash_moe", "moe")?;
    let hashed_layers = config.count("num_hash_layers")?.unwrap_or(3);
    let plain = common::decoder(config, |index| {
        let is_hashed = listed.as_ref().map_or(index < hashed_layers, |listed| listed[index]);
        layer(config, format!("layers.{index}."), ratios[index], is_hashed)
    })?;
    let mut model = Architecture { streams, modules: MODULES, ..plain };

    let drafts = config.count("num_nextn_predict_layers")?.unwrap_or(1);
    for index in 0..common::limited_layers("num_nextn_predict_layers", drafts)? {
        model.draft_layers.push(draft_layer(layer(config, format!("mtp.{index}."), 0, false)?, &model));
    }
    Ok(model)
}

/// Each layer's kind, by the ratio that the kind is published with.
fn published_ratios(config: Config, layers: usize) -> Result<Vec<usize>, Error> {
    if let Some(listed) = config.meanings(LAYER_TYPES, layers, &KINDS)? {
        return Ok(listed);
    }
    let ratios = config.counts(RATIOS)?;
    let is_known = |ratio: &usize| KINDS.iter().any(|(_, known)| known == ratio);
    if ratios.len() < layers || !ratios.iter().all(is_known) {
        return Err(Error::new(RATIOS, "is not a list with 0, 4 or 128 for each layer"));
    }
    Ok(ratios)
}

fn layer(config: Config, prefix: String, published_ratio: usize, is_hashed: bool) -> Result<Layer, Error> {
    let width = config.size_among(&["moe_intermediate_size", "intermediate_size"])?;
    let mlp = |module, layout| Mlp { is_clamped: true, ..Mlp::new(module, layout, width) };
    let count = config.size_among(&["n_routed_experts", "num_local_experts"])?;
    let chosen = config.size_or("num_experts_per_tok", EXPERTS_PER_TOKEN)?;
    let experts = Experts {
        choice_bias: (!is_hashed).then_some("ffn.gate.bias"),
        table: is_hashed.then_some(("ffn.gate.tid2eid", chosen)),
        ..Experts::new("ffn.gate", count, mlp("ffn.experts", MlpLayout::routed(MATRIX_NAMES)))
    };
    let shared = mlp("ffn.shared_experts", MlpLayout::shared(MATRIX_NAMES));
    let mixer = Mixer::Compressed(attention(config, published_ratio)?);
    let connection = |stem, norm, blocks| Connection::new(ResidualRule::Hyper(stem), vec![Branch::new(norm, blocks)]);
    let connections = vec![
        connection("hc_attn", "attn_norm", vec![Block::Mixer(mixer)]),
        connection("hc_ffn", "ffn_norm", vec![Block::Experts(experts), Block::Mlp(shared)]),
    ];
    Ok(Layer::of_connections(prefix, connections))
}

fn attention(config: Config, published_ratio: usize) -> Result<CompressedAttention, Error> {
    let heads = config.size("num_attention_heads")?;
    let head_size = config.size_or("head_dim", 512)?;
    let groups = config.size_or("o_groups", 8)?;
    if !heads.is_multiple_of(groups) {
        return Err(Error::new("o_groups", "does not divide the number of heads"));
    }
    let rotary_size = match config.get("partial_rotary_factor").and_then(|share| share.as_f64()) {
        Some(share) => (head_size as f64 * share) as usize,
        None => config.size_or("qk_rope_head_dim", head_size / 8)?,
    };
    if rotary_size > head_size {
        return Err(Error::new("qk_rope_head_dim", "is over `head_dim`"));
    }
    let (kind, _) = KINDS.into_iter().find(|(_, ratio)| *ratio == published_ratio).expect("the ratio was checked");
    let ratio = config.section(RATES).map_or(Ok(published_ratio), |rates| rates.size_or(kind, published_ratio))?;
    let is_indexed = published_ratio == INDEXED_RATIO;
    let indexer =
        Indexer { heads: config.size_or("index_n_heads", 64)?, head_size: config.size_or("index_head_dim", 128)? };
    Ok(CompressedAttention {
        heads,
        head_size,
        rotary_size,
        query_rank: config.size_or("q_lora_rank", 1024)?,
        groups,
        group_rank: config.size_or("o_lora_rank", 1024)?,
        compressor: (published_ratio > 0).then_some(Compressor { ratio, overlaps: is_indexed }),
        indexer: is_indexed.then_some(indexer),
    })
}

fn draft_layer(layer: Layer, model: &Architecture) -> DraftLayer {
    let hidden = model.hidden;
    let tensor =
        |module: &str, role, shape: &[usize]| TensorSpec::new(format!("{}{module}.weight", layer.prefix), role, shape);
    let mut after = model.last_hyper_connection(&layer.prefix);
    after.extend(["enorm", "hnorm", "norm"].map(|module| tensor(module, Role::Norm, &[hidden])));
    after.extend(["e_proj", "h_proj"].map(|module| tensor(module, Role::MtpInput, &[hidden, hidden])));
    DraftLayer { before: Vec::new(), layer, after }
}

fn activation(fields: &Fields) -> Result<Activation, Error> {
    fields.word("hidden_act", &["silu", "swish"])?;
    Ok(Activation::ClampedSilu { limit: fields.positive("swiglu_limit")?.unwrap_or(10.0) as f32 })
}

fn routing(fields: &Fields, chosen: usize) -> Result<Routing, Error> {
    fields.word("scoring_func", &["sqrtsoftplus"])?;
    fields.word("topk_method", &["noaux_tc"])?;
    fields.require_true("norm_topk_prob")?;
    let scale = fields.positive("routed_scaling_factor")?.unwrap_or(1.5) as f32;
    Ok(Routing { scoring: Scoring::SqrtSoftplus, scale, ..Routing::softmax(chosen, true) })
}

fn adjust(settings: &mut ForwardSettings, _: &Architecture, fields: &Fields) -> Result<(), Error> {
    // These give shapes, or say how the experts are stored.
    fields.ignore(&[
        LAYER_TYPES,
        RATIOS,
        RATES,
        "hc_mult",
        "num_hash_layers",
        "o_groups",
        "o_lora_rank",
        "expert_dtype",
    ]);
    let iterations = fields.size_or("hc_sinkhorn_iters", 20)?;
    if iterations > MAX_SINKHORN_ITERATIONS {
        return Err(Error::new("hc_sinkhorn_iters", format!("is over the limit of {MAX_SINKHORN_ITERATIONS}")));
    }
    settings.hyper = Some(HyperSettings { epsilon: fields.positive("hc_eps")?.unwrap_or(1e-6) as f32, iterations });
    settings.inner_norm_epsilon = settings.norm_epsilon;
    Ok(())
}
