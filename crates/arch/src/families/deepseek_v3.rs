//! DeepSeek-V3 and R1.

use super::common;
use crate::architecture::{Architecture, DraftLayer};
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::forward::fields::Fields;
use crate::forward::rotary::RotaryRules;
use crate::forward::routing::{Routing, Scoring};
use crate::forward::rules::ForwardRules;
use crate::fusion::FusionGroup;
use crate::layer::feed_forward::{Experts, Mlp, MlpLayout};
use crate::layer::mixer::{LatentAttention, Mixer};
use crate::layer::{Block, Layer};
use crate::role::Role;
use crate::tensor::TensorSpec;

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules {
        rotary: RotaryRules { interleaved: |fields| fields.flag_or("rope_interleave", true), ..RotaryRules::USUAL },
        routing: |fields, chosen| routing(fields, chosen, [8, 4], 2.5),
        ..ForwardRules::USUAL
    },
    default_positions: 4096,
    // Latent attention has no key or value projection that its query could be fused with.
    fusion_groups: &[FusionGroup::LATENTS, FusionGroup::GATE_UP, FusionGroup::SHARED_GATE_UP, FusionGroup::EXPERTS],
    tokenizer: TokenizerChoice::FileAlone,
    ..Family::new("deepseek_v3", "DeepseekV3ForCausalLM", architecture)
};

/// What a family's config class takes latent attention's sizes to be.
#[derive(Clone, Copy)]
pub(super) struct LatentDefaults {
    pub query_rank: usize,
    pub plain_size: usize,
    pub value_size: usize,
}

pub(super) const LATENT_DEFAULTS: LatentDefaults =
    LatentDefaults { query_rank: 1536, plain_size: 128, value_size: 128 };
/// The dense layers that a model starts with, by default.
pub(super) const DENSE_LAYERS: usize = 3;

fn architecture(config: Config) -> Result<Architecture, Error> {
    let attention = latent_attention(config, LATENT_DEFAULTS)?;
    decoder(config, DENSE_LAYERS, |_| Mixer::Latent(attention))
}

/// Dense layers, then layers with routed and shared experts, then draft layers. `mixer` is given a layer's index.
pub(super) fn decoder(
    config: Config,
    dense_layers: usize,
    mixer: impl Fn(usize) -> Mixer,
) -> Result<Architecture, Error> {
    let layer = |index: usize, blocks| common::layer(common::prefix(index), mixer(index), blocks);
    let sparse = sparse_blocks(config)?;
    let layers = common::layer_count(config)?;
    let first_sparse = config.count("first_k_dense_replace")?.unwrap_or(dense_layers);
    let step = config.size_or("moe_layer_freq", 1)?;
    let listed = config.per_layer("mlp_layer_types", layers, "sparse", "dense")?;
    let mut model = common::decoder(config, |index| {
        let by_rule = index >= first_sparse && index.is_multiple_of(step);
        let is_sparse = listed.as_ref().map_or(by_rule, |listed| listed[index]);
        Ok(layer(index, if is_sparse { sparse.clone() } else { vec![Block::Mlp(common::dense_mlp(config)?)] }))
    })?;
    let drafts = config.count("num_nextn_predict_layers")?.unwrap_or(0);
    for draft in 0..common::limited_layers("num_nextn_predict_layers", drafts)? {
        model.draft_layers.push(draft_layer(layer(layers + draft, sparse.clone()), &model));
    }
    Ok(model)
}

/// It has no indexer. A re-saved config's `head_dim` is the rotary width, so that key is not read.
pub(super) fn latent_attention(config: Config, defaults: LatentDefaults) -> Result<LatentAttention, Error> {
    Ok(LatentAttention {
        heads: config.size("num_attention_heads")?,
        // Null means no query latent, and only absence means the default.
        query_rank: if config.0.contains_key("q_lora_rank") {
            config.optional_size("q_lora_rank")?
        } else {
            Some(defaults.query_rank)
        },
        kv_rank: config.size_or("kv_lora_rank", 512)?,
        plain_size: config.size_or("qk_nope_head_dim", defaults.plain_size)?,
        rotary_size: config.size_or("qk_rope_head_dim", 64)?,
        value_size: config.size_or("v_head_dim", defaults.value_size)?,
        bias: config.flag_or("attention_bias", false)?,
        indexer: None,
        sharing: None,
    })
}

fn sparse_blocks(config: Config) -> Result<Vec<Block>, Error> {
    let width = config.size("moe_intermediate_size")?;
    let count = config.size_among(&["n_routed_experts", "num_local_experts", "num_experts"])?;
    let mut blocks = vec![Block::Experts(Experts {
        choice_bias: Some("mlp.gate.e_score_correction_bias"),
        are_grouped: true,
        ..Experts::new("mlp.gate", count, Mlp::new("mlp.experts", MlpLayout::ROUTED, width))
    })];
    // Null means none, and only absence means the default.
    let shared = if config.0.contains_key("n_shared_experts") { config.count("n_shared_experts")? } else { Some(1) };
    if let Some(shared @ 1..) = shared {
        blocks.push(Block::Mlp(Mlp::new("mlp.shared_experts", MlpLayout::SHARED, shared * width)));
    }
    Ok(blocks)
}

fn draft_layer(layer: Layer, model: &Architecture) -> DraftLayer {
    let Architecture { hidden, vocab, .. } = *model;
    let tensor =
        |module: &str, role, shape: &[usize]| TensorSpec::new(format!("{}{module}.weight", layer.prefix), role, shape);
    let copy_of = |module: &str, role| TensorSpec { optional: true, ..tensor(module, role, &[vocab, hidden]) };
    let after = vec![
        tensor("enorm", Role::Norm, &[hidden]),
        tensor("hnorm", Role::Norm, &[hidden]),
        tensor("shared_head.norm", Role::Norm, &[hidden]),
        tensor("eh_proj", Role::MtpProjection, &[hidden, 2 * hidden]),
        copy_of("embed_tokens", Role::Embedding),
        copy_of("shared_head.head", Role::Head),
    ];
    DraftLayer { before: Vec::new(), layer, after }
}

/// The groups, those that a token draws on and the scale are the defaults of a family's config class.
pub(super) fn routing(
    fields: &Fields,
    chosen: usize,
    [groups, kept]: [usize; 2],
    scale: f64,
) -> Result<Routing, Error> {
    fields.word("scoring_func", &["sigmoid"])?;
    fields.word("topk_method", &["noaux_tc"])?;
    Ok(Routing {
        chosen,
        scoring: Scoring::Sigmoid,
        groups: [fields.size_or("n_group", groups)?, fields.size_or("topk_group", kept)?],
        renormalize: fields.flag_or("norm_topk_prob", true)?,
        scale: fields.positive("routed_scaling_factor")?.unwrap_or(scale) as f32,
        weighs_inputs: false,
    })
}
