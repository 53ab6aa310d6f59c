//! Mixtral.

use super::common;
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice, renamed};
use crate::forward::rotary::RotaryRules;
use crate::forward::rules::ForwardRules;
use crate::forward::{routing, windows};
use crate::layer::Block;
use crate::layer::feed_forward::{Experts, Mlp, MlpLayout};

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules {
        norm_epsilon: ("rms_norm_eps", 1e-5),
        rotary: RotaryRules { theta: 1e6, ..RotaryRules::USUAL },
        windows: |fields, layers| windows::in_every_layer(fields, layers, windows::width(fields, None)?),
        experts_per_token: |fields| routing::experts_per_token(fields, 2),
        ..ForwardRules::USUAL
    },
    default_positions: 131_072,
    published_name,
    tokenizer: TokenizerChoice::FileAlone,
    ..Family::new("mixtral", "MixtralForCausalLM", architecture)
};

fn architecture(config: Config) -> Result<Architecture, Error> {
    let attention = common::attention(config, None)?;
    let experts =
        experts(config, "block_sparse_moe.gate", "block_sparse_moe.experts", MlpLayout::routed(["w1", "w3", "w2"]))?;
    common::uniform_decoder(config, attention, Block::Experts(experts))
}

/// Experts whose width is `intermediate_size`.
pub(super) fn experts(
    config: Config,
    router: &'static str,
    module: &'static str,
    layout: MlpLayout,
) -> Result<Experts, Error> {
    let count = config.size_among(&["num_local_experts", "num_experts"])?;
    Ok(Experts::new(router, count, Mlp::new(module, layout, config.size("intermediate_size")?)))
}

fn published_name(name: &str) -> String {
    let replacements = [
        (".mlp.", ".block_sparse_moe."),
        (".gate_proj.weight", ".w1.weight"),
        (".up_proj.weight", ".w3.weight"),
        (".down_proj.weight", ".w2.weight"),
        // vLLM's names for the stacks.
        (".experts.w13", ".experts.gate_up_proj"),
        (".experts.w2", ".experts.down_proj"),
    ];
    renamed(name, &replacements)
}
