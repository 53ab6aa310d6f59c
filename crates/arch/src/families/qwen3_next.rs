//! Qwen3-Next: Qwen3-MoE with a shared expert, gated attention, and Gated DeltaNet in most layers.

use super::{common, qwen2, qwen3_moe};
use crate::architecture::{Architecture, DraftLayer};
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::forward::fields::Fields;
use crate::forward::rotary::RotaryRules;
use crate::forward::routing::{self, Routing};
use crate::forward::rules::ForwardRules;
use crate::forward::windows::{LAYER_TYPES, Windows};
use crate::layer::Block;
use crate::layer::feed_forward::{Mlp, MlpLayout};
use crate::layer::mixer::{Attention, Mixer, NormSpan};
use crate::layer::recurrent::{DeltaNet, DeltaProjections};
use crate::role::Role;
use crate::tensor::TensorSpec;

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules {
        norm_offset: 1.0,
        rotary: RotaryRules { partial_factor: Some(0.25), ..RotaryRules::USUAL },
        windows,
        experts_per_token: |fields| routing::experts_per_token(fields, 10),
        routing: |fields, chosen| Ok(Routing::softmax(chosen, fields.flag_or("norm_topk_prob", true)?)),
        ..ForwardRules::USUAL
    },
    default_positions: 32_768,
    // The config never mentions the draft layer that the release holds.
    declares_draft_layers: |_| false,
    tokenizer: TokenizerChoice::Named(Some("Qwen2Tokenizer")),
    ..Family::new("qwen3_next", "Qwen3NextForCausalLM", architecture)
};

fn architecture(config: Config) -> Result<Architecture, Error> {
    let sparse = sparse_blocks(config)?;
    let feed_forward = |index| qwen3_moe::feed_forward(config, index, &sparse);
    let mut model = hybrid_decoder(config, DeltaProjections::ByKeyHead, feed_forward)?;
    model.draft_layers = draft_layers(config, 1, &sparse)?;
    Ok(model)
}

/// A decoder with Gated DeltaNet in some layers and gated attention in the others.
pub(super) fn hybrid_decoder(
    config: Config,
    projections: DeltaProjections,
    feed_forward: impl Fn(usize) -> Result<Vec<Block>, Error>,
) -> Result<Architecture, Error> {
    let attention = gated_attention(config)?;
    let delta_net = DeltaNet {
        key_heads: config.size_or("linear_num_key_heads", 16)?,
        key_size: config.size_or("linear_key_head_dim", 128)?,
        value_heads: config.size_or("linear_num_value_heads", 32)?,
        value_size: config.size_or("linear_value_head_dim", 128)?,
        taps: config.size_or("linear_conv_kernel_dim", 4)?,
        projections,
    };
    let interval = config.size_or("full_attention_interval", 4)?;
    let listed = config.per_layer(LAYER_TYPES, common::layer_count(config)?, "linear_attention", "full_attention")?;
    common::decoder(config, |index| {
        let is_linear = listed.as_ref().map_or(!(index + 1).is_multiple_of(interval), |listed| listed[index]);
        let mixer = if is_linear { Mixer::DeltaNet(delta_net) } else { Mixer::Attention(attention) };
        Ok(common::layer(common::prefix(index), mixer, feed_forward(index)?))
    })
}

fn gated_attention(config: Config) -> Result<Attention, Error> {
    Ok(Attention { qk_norm: Some(NormSpan::EachHead), output_gate: true, ..common::attention(config, Some(256))? })
}

pub(super) fn sparse_blocks(config: Config) -> Result<Vec<Block>, Error> {
    let mut blocks = vec![Block::Experts(qwen3_moe::experts(config)?)];
    let shared_width = config.count("shared_expert_intermediate_size")?.unwrap_or(512);
    if shared_width > 0 {
        let shared = Mlp::new("mlp.shared_expert", MlpLayout::SHARED, shared_width);
        blocks.push(Block::Mlp(Mlp { output_gate: Some("mlp.shared_expert_gate"), ..shared }));
    }
    Ok(blocks)
}

/// They share one projection and three norms, which are listed with the first.
pub(super) fn draft_layers(config: Config, count: usize, feed_forward: &[Block]) -> Result<Vec<DraftLayer>, Error> {
    let hidden = config.size("hidden_size")?;
    let attention = gated_attention(config)?;
    let tensor = |module: &str, role, shape: &[usize]| TensorSpec::new(format!("mtp.{module}.weight"), role, shape);
    let mut shared = vec![
        tensor("pre_fc_norm_embedding", Role::Norm, &[hidden]),
        tensor("pre_fc_norm_hidden", Role::Norm, &[hidden]),
        tensor("norm", Role::Norm, &[hidden]),
        tensor("fc", Role::MtpProjection, &[hidden, 2 * hidden]),
    ];
    let draft = |index| DraftLayer {
        before: std::mem::take(&mut shared),
        layer: common::layer(format!("mtp.layers.{index}."), Mixer::Attention(attention), feed_forward.to_vec()),
        after: Vec::new(),
    };
    Ok((0..count).map(draft).collect())
}

fn windows(fields: &Fields, layers: usize) -> Result<Windows, Error> {
    // Here this list tells linear attention from full, and the architecture has read it.
    fields.ignore(&[LAYER_TYPES]);
    match qwen2::window_width(fields)? {
        Some(_) => Err(Error::unsupported("use_sliding_window", "is true, and this family has no window")),
        None => Ok(vec![None; layers]),
    }
}
