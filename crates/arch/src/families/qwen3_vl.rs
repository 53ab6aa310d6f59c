//! Qwen3-VL: Qwen3 or Qwen3-MoE beside a vision tower.

use super::{common, qwen3, qwen3_moe};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{ExpertStorage, Family, TokenizerChoice};
use crate::forward::fields::Fields;
use crate::forward::rotary::RotaryRules;
use crate::forward::routing::{self, Routing};
use crate::forward::rules::ForwardRules;
use crate::towers::qwen;

pub(super) const DENSE: Family = Family {
    forward: ForwardRules {
        rotary: RotaryRules { theta: 5e5, has_position_axes: true, ..RotaryRules::USUAL },
        experts_per_token: |fields| routing::experts_per_token(fields, 4),
        routing: renormalized,
        ..ForwardRules::USUAL
    },
    default_positions: 128_000,
    published_name,
    tokenizer: TokenizerChoice::Named(Some("Qwen2Tokenizer")),
    tower_tensors: qwen::tensors,
    ..Family::new("qwen3_vl", "Qwen3VLForConditionalGeneration", |config| {
        with_tower(config, qwen3::FAMILY.read_architecture)
    })
};

pub(super) const MIXTURE: Family = Family {
    model_type: "qwen3_vl_moe",
    class: "Qwen3VLMoeForConditionalGeneration",
    read_architecture: |config| with_tower(config, qwen3_moe::FAMILY.read_architecture),
    expert_storage: ExpertStorage::StackedUnlessAnyIsQuantized { are_transposed: true },
    ..DENSE
};

/// vLLM's prefixes, and those of the text model when transformers loads it alone, as for training an adapter.
const OTHER_PREFIXES: [(&str, &str); 6] = [
    ("visual.", "model.visual."),
    ("language_model.model.", "model.language_model."),
    ("language_model.lm_head.", "lm_head."),
    ("model.embed_tokens.", "model.language_model.embed_tokens."),
    ("model.layers.", "model.language_model.layers."),
    ("model.norm.", "model.language_model.norm."),
];

pub(super) fn with_tower(
    config: Config,
    read_text_model: fn(Config) -> Result<Architecture, Error>,
) -> Result<Architecture, Error> {
    let vision_tower = config.section("vision_config").map(qwen::read).transpose()?;
    Ok(Architecture { vision_tower, ..common::wrapped(config, read_text_model, common::MODEL_FIRST, false)? })
}

pub(super) fn renormalized(fields: &Fields, chosen: usize) -> Result<Routing, Error> {
    fields.require_true("norm_topk_prob")?;
    Ok(Routing::softmax(chosen, true))
}

pub(super) fn published_name(name: &str) -> String {
    let renamed = |(other, published): &(&str, &str)| Some(format!("{published}{}", name.strip_prefix(other)?));
    OTHER_PREFIXES.iter().find_map(renamed).unwrap_or_else(|| name.to_owned())
}
