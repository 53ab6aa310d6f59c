//! Gemma 3, with or without its SigLIP tower: Gemma 2 with head norms, and a second rotary base for sliding layers.
//!
//! Loaders disagree on its soft caps, apart from the text model's on the logits. The others are left unread here, which
//! refuses them.

use super::gemma2::{self, Generation};
use crate::architecture::{Architecture, OuterModules, VisionTower};
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::forward::fields::Fields;
use crate::forward::rotary::RotaryRules;
use crate::forward::rules::ForwardRules;
use crate::forward::settings::ForwardSettings;
use crate::role::Role;
use crate::tensor::TensorSpec;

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
    tower_tensors,
    ..TEXT_ONLY
};

const GENERATION: Generation = Generation { default_vocab: 262_208, qk_norm: true, root: "" };
/// Limits on a tower's sizes, far above any real one, which keep its tensors few and their sizes from overflowing.
const MAX_PATCH_SIDE: usize = 1 << 10;
const MAX_PATCHES_ACROSS: usize = 1 << 12;
const MAX_TOWER_LAYERS: usize = 1 << 12;
const COLOUR_CHANNELS: usize = 3;

fn multimodal_architecture(config: Config) -> Result<Architecture, Error> {
    let mut model = gemma2::architecture(config, Generation { root: "language_model.", ..GENERATION })?;
    model.modules = OuterModules {
        embedding: "language_model.model.embed_tokens",
        final_norm: "language_model.model.norm",
        head: "language_model.lm_head",
    };
    if let Some(tower) = config.section("vision_config") {
        model.vision_tower = Some(VisionTower {
            heads: tower.size_or("num_attention_heads", 12)?,
            mlp_width: tower.size_or("intermediate_size", 3072)?,
        });
    }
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
    let name = match name.strip_prefix("model.") {
        Some(inner) => inner.replacen("language_model.", "language_model.model.", 1),
        None if name.starts_with("lm_head.") => format!("language_model.{name}"),
        None => name.to_owned(),
    };
    match name.strip_prefix("vision_tower.") {
        Some(inner) if !inner.starts_with("vision_model.") => format!("vision_tower.vision_model.{inner}"),
        _ => name,
    }
}

fn tower_tensors(model: &Architecture, config: Config) -> Result<Vec<TensorSpec>, Error> {
    let Some((VisionTower { mlp_width, .. }, tower)) = model.vision_tower.zip(config.section("vision_config")) else {
        return Ok(Vec::new());
    };
    let hidden = tower.size_or("hidden_size", 768)?;
    let patch = tower.size_or("patch_size", 16)?.min(MAX_PATCH_SIDE);
    let patches = (tower.size_or("image_size", 224)? / patch).clamp(1, MAX_PATCHES_ACROSS).pow(2);
    let tensor = |name: &str, shape: &[usize]| TensorSpec::new(name.to_owned(), Role::Vision, shape);
    let mut tensors = vec![
        tensor("multi_modal_projector.mm_input_projection_weight", &[hidden, model.hidden]),
        tensor("multi_modal_projector.mm_soft_emb_norm.weight", &[hidden]),
        tensor("vision_tower.embeddings.position_embedding.weight", &[patches, hidden]),
    ];
    let mut add_with_bias = |module: &str, shape: &[usize]| {
        tensors.push(tensor(&format!("vision_tower.{module}.bias"), &shape[..1]));
        tensors.push(tensor(&format!("vision_tower.{module}.weight"), shape));
    };
    add_with_bias("embeddings.patch_embedding", &[hidden, COLOUR_CHANNELS, patch, patch]);
    add_with_bias("post_layernorm", &[hidden]);
    for layer in 0..tower.size_or("num_hidden_layers", 12)?.min(MAX_TOWER_LAYERS) {
        for projection in ["q_proj", "k_proj", "v_proj", "out_proj"] {
            add_with_bias(&format!("layers.{layer}.{projection}"), &[hidden, hidden]);
        }
        add_with_bias(&format!("layers.{layer}.fc1"), &[mlp_width, hidden]);
        add_with_bias(&format!("layers.{layer}.fc2"), &[hidden, mlp_width]);
        add_with_bias(&format!("layers.{layer}.layer_norm1"), &[hidden]);
        add_with_bias(&format!("layers.{layer}.layer_norm2"), &[hidden]);
    }
    Ok(tensors)
}
