//! MoonViT, with Kimi K2.5's projector.

use super::{COLOUR_CHANNELS, MAX_LAYERS, MAX_PATCH_SIDE, Tensors, VisionTower};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::role::Split::{Columns, Rows, Whole};
use crate::tensor::TensorSpec;

const FUSED_ATTENTION: &str = ".wqkv.";

pub(crate) fn read(tower: Config) -> Result<VisionTower, Error> {
    Ok(VisionTower {
        heads: size(tower, "num_attention_heads", 16)?,
        mlp_width: size(tower, "intermediate_size", 4304)?,
        linears: &[
            (FUSED_ATTENTION, Rows),
            (".wo.", Columns),
            (".fc0.", Rows),
            (".fc1.", Columns),
            ("mm_projector.proj.", Whole),
        ],
        fused_attention: Some(FUSED_ATTENTION),
    })
}

/// Published configs have `vt_` before the keys that transformers saves.
fn size(tower: Config, key: &str, default: usize) -> Result<usize, Error> {
    tower.size_or(&format!("vt_{key}"), tower.size_or(key, default)?)
}

pub(crate) fn tensors(model: &Architecture, _: Config, tower: Config) -> Result<Vec<TensorSpec>, Error> {
    let mlp_width = read(tower)?.mlp_width;
    let hidden = size(tower, "hidden_size", 1152)?;
    let side = |key, default| tower.size_or(key, default).map(|side| side.min(MAX_PATCH_SIDE));
    let patch = side("patch_size", 14)?;
    let positions = [side("init_pos_emb_height", 64)?, side("init_pos_emb_width", 64)?, hidden];

    let mut tensors = Tensors::default();
    tensors.add_with_bias("vision_tower.patch_embed.proj", &[hidden, COLOUR_CHANNELS, patch, patch]);
    tensors.add("vision_tower.patch_embed.pos_emb.weight", &positions);
    for layer in 0..size(tower, "num_hidden_layers", 27)?.min(MAX_LAYERS) {
        let within = |module: &str| format!("vision_tower.encoder.blocks.{layer}.{module}");
        tensors.add_with_bias(&within("norm0"), &[hidden]);
        tensors.add_with_bias(&within("wqkv"), &[3 * hidden, hidden]);
        tensors.add_with_bias(&within("wo"), &[hidden, hidden]);
        tensors.add_with_bias(&within("norm1"), &[hidden]);
        tensors.add_with_bias(&within("mlp.fc0"), &[mlp_width, hidden]);
        tensors.add_with_bias(&within("mlp.fc1"), &[hidden, mlp_width]);
    }
    tensors.add_with_bias("vision_tower.encoder.final_layernorm", &[hidden]);

    let merged_sides = tower.counts("merge_kernel_size")?;
    let merged_side = |axis: usize| merged_sides.get(axis).map_or(2, |&side| side.min(MAX_PATCH_SIDE));
    let merged = hidden * merged_side(0) * merged_side(1);
    tensors.add_with_bias("mm_projector.pre_norm", &[hidden]);
    tensors.add_with_bias("mm_projector.proj.0", &[merged, merged]);
    tensors.add_with_bias("mm_projector.proj.2", &[model.hidden, merged]);
    Ok(tensors.0)
}
