//! Gemma 3, with or without its SigLIP tower: Gemma 2 with head norms, and a second rotary base for sliding layers.
//!
//! Loaders disagree on its soft caps, apart from the text model's on the logits. The others are left unread here, which
//! refuses them.

use super::common;
use super::gemma2::{self, Generation};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::forward::fields::Fields;
use crate::forward::rotary::RotaryRules;
use crate::forward::rules::ForwardRules;
use crate::forward::settings::ForwardSettings;
use crate::towers::siglip;

pub(super) const TEXT_ONLY: Family = Family {
    forward: ForwardRules {
        rotary: RotaryRules { theta: 1e6, sliding_theta: Some(1e4), ..RotaryRules::USUAL },
        windows: |fields, layers| gemma2::windows(fields, layers, fields.size_or("sliding_window_pattern", 6)?),
        adjust: read_scales_and_logit_cap,
        ..gemma2::FAMILY.forward
    },
    default_positions: 131_072,
    tokenizer: TokenizerChoice::Named(Some("GemmaTokenizer")),
    ..Family::new("gemma3_text", "Gemma3ForCausalLM", |config| gemma2::architecture(config, GENERATION))
};

pub(super) const MULTIMODAL: Family = Family {
    model_type: "gemma3",
    class: "Gemma3ForConditionalGeneration",
    read_architecture: multimodal_architecture,
    forward: ForwardRules { adjust: gemma2::read_scales, ..TEXT_ONLY.forward },
    published_name,
    tower_tensors: siglip::tensors,
    ..TEXT_ONLY
};

const GENERATION: Generation = Generation { default_vocab: 262_208, qk_norm: true, root: "" };

fn multimodal_architecture(config: Config) -> Result<Architecture, Error> {
    let mut model = gemma2::architecture(config, Generation { root: "language_model.", ..GENERATION })?;
    model.modules = common::TEXT_FIRST;
    model.vision_tower = config.section("vision_config").map(siglip::read).transpose()?;
    Ok(model)
}

fn read_scales_and_logit_cap(
    settings: &mut ForwardSettings,
    model: &Architecture,
    fields: &Fields,
) -> Result<(), Error> {
    settings.logit_cap = fields.positive("final_logit_softcapping")?.map(|cap| cap as f32);
    gemma2::read_scales(settings, model, fields)
}

fn published_name(name: &str) -> String {
    let name = common::text_first_name(name);
    match name.strip_prefix("vision_tower.") {
        Some(inner) if !inner.starts_with("vision_model.") => format!("vision_tower.vision_model.{inner}"),
        _ => name,
    }
}
