//! DeepSeek-V3 and R1.

use super::common;
use crate::architecture::{Architecture, DraftLayer};
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::forward::fields::Fields;
use crate::forward::rotary::RotaryRules;
use crate::forward::routing::Routing;
use crate::forward::rules::ForwardRules;
use crate::fusion::FusionGroup;
use crate::layer::feed_forward::{Experts, Mlp, MlpLayout};
use crate::layer::mixer::{Indexer, LatentAttention, Mixer};
use crate::layer::{Block, Layer};
use crate::role::Role;
use crate::tensor::TensorSpec;

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules {
        rotary: RotaryRules { interleaved: |fields| fields.flag_or("rope_interleave", true), ..RotaryRules::USUAL },
        routing,
        ..ForwardRules::USUAL
    },
    default_positions: 4096,
    // Latent attention has no key or value projection that its query could be fused with.
    fusion_groups: &[FusionGroup::LATENTS, FusionGroup::GATE_UP, FusionGroup::SHARED_GATE_UP, FusionGroup::EXPERTS],
    tokenizer: TokenizerChoice::FileAlone,
    ..Family::new("deepseek_v3", "DeepseekV3ForCausalLM", |config| architecture(config, None))
};

pub(super) fn architecture(config: Config, indexer: Option<Indexer>) -> Result<Architecture, Error> {
    let attention = latent_attention(config, indexer)?;
    let layer = |index: usize, blocks| common::layer(common::prefix(index), Mixer::Latent(attention), blocks);
    let sparse = sparse_blocks(config)?;
    let layers = common::layer_count(config)?;
    let first_sparse = config.count("first_k_dense_replace")?.unwrap_or(3);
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

/// A re-saved config's `head_dim` is the rotary width, so that key is not read.
fn latent_attention(config: Config, indexer: Option<Indexer>) -> Result<LatentAttention, Error> {
    Ok(LatentAttention {
        heads: config.size("num_attention_heads")?,
        // Null means no query latent, and only absence means the default.
        query_rank: if config.0.contains_key("q_lora_rank") {
            config.optional_size("q_lora_rank")?
        } else {
            Some(1536)
        },
        kv_rank: config.size_or("kv_lora_rank", 512)?,
        plain_size: config.size_or("qk_nope_head_dim", 128)?,
        rotary_size: config.size_or("qk_rope_head_dim", 64)?,
        value_size: config.size_or("v_head_dim", 128)?,
        bias: config.flag_or("attention_bias", false)?,
        indexer,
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

fn routing(fields: &Fields, chosen: usize) -> Result<Routing, Error> {
    fields.word("scoring_func", &["sigmoid"])?;
    fields.word("topk_method", &["noaux_tc"])?;
    Ok(Routing {
        chosen,
        sigmoid: true,
        groups: [fields.size_or("n_group", 8)?, fields.size_or("topk_group", 4)?],
        renormalize: fields.flag_or("norm_topk_prob", true)?,
        scale: fields.positive("routed_scaling_factor")?.unwrap_or(2.5) as f32,
    })
}
