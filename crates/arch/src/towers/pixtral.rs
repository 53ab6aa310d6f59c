//! Pixtral, with Mistral 3's projector.

use super::{COLOUR_CHANNELS, MAX_LAYERS, MAX_PATCH_SIDE, Tensors, VisionTower};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::role::Split::{Columns, Rows};
use crate::tensor::TensorSpec;

pub(crate) fn read(tower: Config) -> Result<VisionTower, Error> {
    Ok(VisionTower {
        heads: tower.size_or("num_attention_heads", 16)?,
        mlp_width: tower.size_or("intermediate_size", 4096)?,
        linears: &[
            (".q_proj.", Rows),
            (".k_proj.", Rows),
            (".v_proj.", Rows),
            (".o_proj.", Columns),
            (".gate_proj.", Rows),
            (".up_proj.", Rows),
            (".down_proj.", Columns),
            (".linear_1.", Rows),
            (".linear_2.", Columns),
        ],
        fused_attention: None,
    })
}

pub(crate) fn tensors(model: &Architecture, config: Config, tower: Config) -> Result<Vec<TensorSpec>, Error> {
    let mlp_width = read(tower)?.mlp_width;
    let hidden = tower.size_or("hidden_size", 1024)?;
    let patch = tower.size_or("patch_size", 16)?.min(MAX_PATCH_SIDE);
    let mut tensors = Tensors::default();
    tensors.add("vision_tower.patch_conv.weight", &[hidden, COLOUR_CHANNELS, patch, patch]);
    tensors.add("vision_tower.ln_pre.weight", &[hidden]);
    for layer in 0..tower.size_or("num_hidden_layers", 24)?.min(MAX_LAYERS) {
        let within = |module: &str| format!("vision_tower.transformer.layers.{layer}.{module}.weight");
        for projection in ["q_proj", "k_proj", "v_proj", "o_proj"] {
            tensors.add(&within(&format!("attention.{projection}")), &[hidden, hidden]);
        }
        tensors.add(&within("feed_forward.gate_proj"), &[mlp_width, hidden]);
        tensors.add(&within("feed_forward.up_proj"), &[mlp_width, hidden]);
        tensors.add(&within("feed_forward.down_proj"), &[hidden, mlp_width]);
        tensors.add(&within("attention_norm"), &[hidden]);
        tensors.add(&within("ffn_norm"), &[hidden]);
    }

    let merged = hidden * config.size_or("spatial_merge_size", 2)?.min(MAX_PATCH_SIDE).pow(2);
    tensors.add("multi_modal_projector.norm.weight", &[hidden]);
    tensors.add("multi_modal_projector.patch_merger.merging_layer.weight", &[hidden, merged]);
    for (module, inputs) in
        [("multi_modal_projector.linear_1", hidden), ("multi_modal_projector.linear_2", model.hidden)]
    {
        tensors.add(&format!("{module}.weight"), &[model.hidden, inputs]);
        if config.flag_or("multimodal_projector_bias", false)? {
            tensors.add(&format!("{module}.bias"), &[model.hidden]);
        }
    }
    Ok(tensors.0)
}
