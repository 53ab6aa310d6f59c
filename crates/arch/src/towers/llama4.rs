//! Llama 4's tower, with its adapter and its projector.

use super::{COLOUR_CHANNELS, MAX_LAYERS, MAX_PATCH_SIDE, Tensors, VisionTower};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::role::Split::{Columns, Rows};
use crate::tensor::TensorSpec;

const MAX_PATCHES_ACROSS: usize = 1 << 12;

pub(crate) fn read(tower: Config) -> Result<VisionTower, Error> {
    Ok(VisionTower {
        heads: tower.size_or("num_attention_heads", 16)?,
        mlp_width: tower.size_or("intermediate_size", 5632)?,
        linears: &[
            (".q_proj.", Rows),
            (".k_proj.", Rows),
            (".v_proj.", Rows),
            (".o_proj.", Columns),
            (".fc1.", Rows),
            (".fc2.", Columns),
            (".patch_embedding.linear.", Rows),
            (".linear_1.", Rows),
        ],
        fused_attention: None,
    })
}

pub(crate) fn tensors(model: &Architecture, _: Config, tower: Config) -> Result<Vec<TensorSpec>, Error> {
    let mlp_width = read(tower)?.mlp_width;
    let hidden = tower.size_or("hidden_size", 768)?;
    let patch = tower.size_or("patch_size", 14)?.min(MAX_PATCH_SIDE);
    let patches = (tower.size_or("image_size", 448)? / patch).min(MAX_PATCHES_ACROSS).pow(2);

    let mut tensors = Tensors::default();
    tensors.add("vision_model.class_embedding", &[hidden]);
    tensors.add("vision_model.positional_embedding_vlm", &[patches + 1, hidden]);
    tensors.add("vision_model.patch_embedding.linear.weight", &[hidden, COLOUR_CHANNELS * patch * patch]);
    tensors.add_with_bias("vision_model.layernorm_pre", &[hidden]);
    for layer in 0..tower.size_or("num_hidden_layers", 34)?.min(MAX_LAYERS) {
        let within = |module: &str| format!("vision_model.model.layers.{layer}.{module}");
        for projection in ["q_proj", "k_proj", "v_proj", "o_proj"] {
            tensors.add_with_bias(&within(&format!("self_attn.{projection}")), &[hidden, hidden]);
        }
        tensors.add_with_bias(&within("mlp.fc1"), &[mlp_width, hidden]);
        tensors.add_with_bias(&within("mlp.fc2"), &[hidden, mlp_width]);
        tensors.add_with_bias(&within("input_layernorm"), &[hidden]);
        tensors.add_with_bias(&within("post_attention_layernorm"), &[hidden]);
    }
    tensors.add_with_bias("vision_model.layernorm_post", &[hidden]);

    let adapted = tower.size_or("projector_output_dim", 4096)?;
    tensors
        .add("vision_model.vision_adapter.mlp.fc1.weight", &[tower.size_or("projector_input_dim", 4096)?, mlp_width]);
    tensors.add("vision_model.vision_adapter.mlp.fc2.weight", &[adapted, adapted]);
    tensors.add("multi_modal_projector.linear_1.weight", &[model.hidden, tower.size_or("vision_output_dim", 7680)?]);
    Ok(tensors.0)
}
