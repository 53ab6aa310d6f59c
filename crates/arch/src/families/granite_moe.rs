//! GraniteMoE: Mixtral with four multipliers, and with its experts published in stacks.

use super::{common, mixtral};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{ExpertStorage, Family, TokenizerChoice, renamed};
use crate::forward::fields::Fields;
use crate::forward::routing;
use crate::forward::rules::ForwardRules;
use crate::forward::settings::ForwardSettings;
use crate::layer::Block;
use crate::layer::feed_forward::MlpLayout;

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules {
        experts_per_token: |fields| routing::experts_per_token(fields, 2),
        adjust: read_multipliers,
        ..ForwardRules::USUAL
    },
    published_name,
    expert_storage: ExpertStorage::StackedUnlessQuantized(["input_linear.weight", "output_linear.weight"]),
    tokenizer: TokenizerChoice::FileAlone,
    ..Family::new("granitemoe", "GraniteMoeForCausalLM", architecture)
};

fn architecture(config: Config) -> Result<Architecture, Error> {
    let attention = common::attention(config, None)?;
    let experts =
        mixtral::experts(config, "block_sparse_moe.router.layer", "block_sparse_moe.experts", MlpLayout::ROUTED)?;
    common::uniform_decoder(config, attention, Block::Experts(experts))
}

fn read_multipliers(settings: &mut ForwardSettings, _: &Architecture, fields: &Fields) -> Result<(), Error> {
    let multiplier = |key| fields.positive(key).map(|stated| stated.unwrap_or(1.0));
    settings.embedding_scale = multiplier("embedding_multiplier")? as f32;
    settings.branch_scale = multiplier("residual_multiplier")? as f32;
    settings.logit_scale = multiplier("logits_scaling")?.recip() as f32;
    for attention in settings.each_attention() {
        attention.score_scale = multiplier("attention_multiplier")? as f32;
    }
    Ok(())
}

fn published_name(name: &str) -> String {
    let replacements = [
        (".input_linear.weight", ".experts.gate_up_proj"),
        (".output_linear.weight", ".experts.down_proj"),
        (".router.weight", ".router.layer.weight"),
    ];
    renamed(name, &replacements)
}
