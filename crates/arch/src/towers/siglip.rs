//! SigLIP, with Gemma 3's projector.

use super::{COLOUR_CHANNELS, MAX_LAYERS, MAX_PATCH_SIDE, Tensors, VisionTower};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::role::Split::{Columns, Rows};
use crate::tensor::TensorSpec;

const MAX_PATCHES_ACROSS: usize = 1 << 12;

pub(crate) fn read(tower: Config) -> Result<VisionTower, Error> {
    Ok(VisionTower {
        heads: tower.size_or("num_attention_heads", 12)?,
        mlp_width: tower.size_or("intermediate_size", 3072)?,
        linears: &[
            (".q_proj.", Rows),
            (".k_proj.", Rows),
            (".v_proj.", Rows),
            (".out_proj.", Columns),
            (".fc1.", Rows),
            (".fc2.", Columns),
        ],
        fused_attention: None,
    })
}

pub(crate) fn tensors(model: &Architecture, _: Config, tower: Config) -> Result<Vec<TensorSpec>, Error> {
    let mlp_width = read(tower)?.mlp_width;
    let hidden = tower.size_or("hidden_size", 768)?;
    let patch = tower.size_or("patch_size", 16)?.min(MAX_PATCH_SIDE);
    let patches = (tower.size_or("image_size", 224)? / patch).clamp(1, MAX_PATCHES_ACROSS).pow(2);
    let mut tensors = Tensors::default();
    tensors.add("multi_modal_projector.mm_input_projection_weight", &[hidden, model.hidden]);
    tensors.add("multi_modal_projector.mm_soft_emb_norm.weight", &[hidden]);
    tensors.add("vision_tower.embeddings.position_embedding.weight", &[patches, hidden]);
    tensors.add_with_bias("vision_tower.embeddings.patch_embedding", &[hidden, COLOUR_CHANNELS, patch, patch]);
    tensors.add_with_bias("vision_tower.post_layernorm", &[hidden]);
    for layer in 0..tower.size_or("num_hidden_layers", 12)?.min(MAX_LAYERS) {
        let within = |module: &str| format!("vision_tower.layers.{layer}.{module}");
        for projection in ["q_proj", "k_proj", "v_proj", "out_proj"] {
            tensors.add_with_bias(&within(projection), &[hidden, hidden]);
        }
        tensors.add_with_bias(&within("fc1"), &[mlp_width, hidden]);
        tensors.add_with_bias(&within("fc2"), &[hidden, mlp_width]);
        tensors.add_with_bias(&within("layer_norm1"), &[hidden]);
        tensors.add_with_bias(&within("layer_norm2"), &[hidden]);
    }
    Ok(tensors.0)
}
