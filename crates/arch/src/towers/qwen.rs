//! The tower of Qwen3-VL and Qwen3.5.

use super::{COLOUR_CHANNELS, MAX_LAYERS, MAX_PATCH_SIDE, Tensors, VisionTower};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::role::Split::{Columns, Rows};
use crate::tensor::TensorSpec;

const FUSED_ATTENTION: &str = ".attn.qkv.";

pub(crate) fn read(tower: Config) -> Result<VisionTower, Error> {
    Ok(VisionTower {
        heads: tower.size_or("num_heads", 16)?,
        mlp_width: tower.size_or("intermediate_size", 4304)?,
        linears: &[
            (FUSED_ATTENTION, Rows),
            (".attn.proj.", Columns),
            (".linear_fc1.", Rows),
            (".linear_fc2.", Columns),
        ],
        fused_attention: Some(FUSED_ATTENTION),
    })
}

pub(crate) fn tensors(model: &Architecture, _: Config, tower: Config) -> Result<Vec<TensorSpec>, Error> {
    let mlp_width = read(tower)?.mlp_width;
    let hidden = tower.size_or("hidden_size", 1152)?;
    let side = |key, default| tower.size_or(key, default).map(|side| side.min(MAX_PATCH_SIDE));
    let patch = side("patch_size", 16)?;
    let frames = side("temporal_patch_size", 2)?;
    let merged = hidden * side("spatial_merge_size", 2)?.pow(2);
    let outputs = tower.size_or("out_hidden_size", model.hidden)?;

    let mut tensors = Tensors::default();
    tensors.add_with_bias("model.visual.patch_embed.proj", &[hidden, COLOUR_CHANNELS, frames, patch, patch]);
    tensors.add("model.visual.pos_embed.weight", &[tower.size_or("num_position_embeddings", 2304)?, hidden]);
    for layer in 0..tower.size_or("depth", 27)?.min(MAX_LAYERS) {
        let within = |module: &str| format!("model.visual.blocks.{layer}.{module}");
        tensors.add_with_bias(&within("norm1"), &[hidden]);
        tensors.add_with_bias(&within("attn.qkv"), &[3 * hidden, hidden]);
        tensors.add_with_bias(&within("attn.proj"), &[hidden, hidden]);
        tensors.add_with_bias(&within("norm2"), &[hidden]);
        tensors.add_with_bias(&within("mlp.linear_fc1"), &[mlp_width, hidden]);
        tensors.add_with_bias(&within("mlp.linear_fc2"), &[hidden, mlp_width]);
    }

    let mut add_merger = |module: &str, normalized: usize| {
        tensors.add_with_bias(&format!("model.visual.{module}.norm"), &[normalized]);
        tensors.add_with_bias(&format!("model.visual.{module}.linear_fc1"), &[merged, merged]);
        tensors.add_with_bias(&format!("model.visual.{module}.linear_fc2"), &[outputs, merged]);
    };
    add_merger("merger", hidden);
    // These feed the first text layers, and normalize after they have merged their patches.
    for index in 0..tower.counts("deepstack_visual_indexes")?.len().min(MAX_LAYERS) {
        add_merger(&format!("deepstack_merger_list.{index}"), merged);
    }
    Ok(tensors.0)
}
