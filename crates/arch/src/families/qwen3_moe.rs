//! Qwen3-MoE.

use super::{common, qwen2};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::forward::routing::Routing;
use crate::forward::rules::ForwardRules;
use crate::forward::windows;
use crate::layer::Block;
use crate::layer::feed_forward::{Experts, Mlp, MlpLayout};
use crate::layer::mixer::{Attention, Mixer, NormSpan};

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules {
        windows: |fields, layers| windows::in_every_layer(fields, layers, qwen2::window_width(fields)?),
        routing: |fields, chosen| Ok(Routing::softmax(chosen, fields.flag_or("norm_topk_prob", false)?)),
        ..ForwardRules::USUAL
    },
    default_positions: 32_768,
    tokenizer: TokenizerChoice::Named(Some("Qwen2Tokenizer")),
    ..Family::new("qwen3_moe", "Qwen3MoeForCausalLM", architecture)
};

fn architecture(config: Config) -> Result<Architecture, Error> {
    let attention = Attention { qk_norm: Some(NormSpan::EachHead), ..common::attention(config, None)? };
    let sparse = [Block::Experts(experts(config)?)];
    common::decoder(config, |index| {
        Ok(common::layer(common::prefix(index), Mixer::Attention(attention), feed_forward(config, index, &sparse)?))
    })
}

pub(super) fn experts(config: Config) -> Result<Experts, Error> {
    let count = config.size_among(&["num_experts", "num_local_experts"])?;
    let mlp = Mlp::new("mlp.experts", MlpLayout::ROUTED, config.size("moe_intermediate_size")?);
    Ok(Experts::new("mlp.gate", count, mlp))
}

/// The `sparse` blocks, unless the config makes this layer dense.
pub(super) fn feed_forward(config: Config, index: usize, sparse: &[Block]) -> Result<Vec<Block>, Error> {
    let step = config.size_or("decoder_sparse_step", 1)?;
    let is_listed_as_dense = config.counts("mlp_only_layers")?.contains(&index);
    if (index + 1).is_multiple_of(step) && !is_listed_as_dense {
        Ok(sparse.to_vec())
    } else {
        Ok(vec![Block::Mlp(common::dense_mlp(config)?)])
    }
}
