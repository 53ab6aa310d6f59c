//! Kimi K2.5 and K2.6: Kimi K2 beside a MoonViT tower.

use super::{common, kimi_k2};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{Family, renamed};
use crate::towers::moon_vit;

pub(super) const FAMILY: Family = Family {
    model_type: "kimi_k25",
    class: "KimiK25ForConditionalGeneration",
    saved_class: Some("Kimi_K25ForConditionalGeneration"),
    read_architecture: architecture,
    published_name: |name| renamed(&common::text_first_name(name), AS_TRANSFORMERS_SAVES),
    tower_tensors: moon_vit::tensors,
    ..kimi_k2::FAMILY
};

/// On its way back to the published names, transformers applies the tower's rules to these too.
const AS_TRANSFORMERS_SAVES: &[(&str, &str)] = &[
    ("language_model.model.blocks.", "language_model.model.layers."),
    ("vision_tower.encoder.patch_embed.", "vision_tower.patch_embed."),
];

fn architecture(config: Config) -> Result<Architecture, Error> {
    let vision_tower = config.section("vision_config").map(moon_vit::read).transpose()?;
    let text_model = common::wrapped(config, kimi_k2::FAMILY.read_architecture, common::TEXT_FIRST, true)?;
    Ok(Architecture { vision_tower, ..text_model })
}
