//! Gemma 4's towers for images and for audio, with their projectors.

use super::{COLOUR_CHANNELS, MAX_LAYERS, MAX_PATCH_SIDE, Tensors, VisionTower};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::role::Split::Whole;
use crate::tensor::TensorSpec;

pub(crate) fn read(tower: Config) -> Result<VisionTower, Error> {
    Ok(VisionTower {
        heads: tower.size_or("num_attention_heads", 12)?,
        mlp_width: tower.size_or("intermediate_size", 3072)?,
        // vLLM runs both towers through transformers' code, whole on every rank.
        linears: &[(".linear.", Whole), (".embedding_projection.", Whole)],
        fused_attention: None,
    })
}

pub(crate) fn tensors(model: &Architecture, config: Config, tower: Config) -> Result<Vec<TensorSpec>, Error> {
    let mut tensors = Tensors::default();
    add_vision(&mut tensors, model, tower)?;
    if let Some(audio) = config.section("audio_config") {
        add_audio(&mut tensors, model, audio)?;
    }
    Ok(tensors.0)
}

fn add_vision(tensors: &mut Tensors, model: &Architecture, tower: Config) -> Result<(), Error> {
    let VisionTower { heads, mlp_width, .. } = read(tower)?;
    let hidden = tower.size_or("hidden_size", 768)?;
    let head_size = tower.size_or("head_dim", 64)?;
    let queries = heads * head_size;
    let keys = tower.size_or("num_key_value_heads", 12)? * head_size;
    let pixels = COLOUR_CHANNELS * tower.size_or("patch_size", 16)?.min(MAX_PATCH_SIDE).pow(2);
    let positions = tower.size_or("position_embedding_size", 10_240)?;
    tensors.add("model.vision_tower.patch_embedder.position_embedding_table", &[2, positions, hidden]);
    tensors.add("model.vision_tower.patch_embedder.input_proj.weight", &[hidden, pixels]);
    let modules: [(&str, &[usize]); 13] = [
        ("self_attn.q_proj.linear", &[queries, hidden]),
        ("self_attn.k_proj.linear", &[keys, hidden]),
        ("self_attn.v_proj.linear", &[keys, hidden]),
        ("self_attn.o_proj.linear", &[hidden, queries]),
        ("self_attn.q_norm", &[head_size]),
        ("self_attn.k_norm", &[head_size]),
        ("mlp.gate_proj.linear", &[mlp_width, hidden]),
        ("mlp.up_proj.linear", &[mlp_width, hidden]),
        ("mlp.down_proj.linear", &[hidden, mlp_width]),
        ("input_layernorm", &[hidden]),
        ("post_attention_layernorm", &[hidden]),
        ("pre_feedforward_layernorm", &[hidden]),
        ("post_feedforward_layernorm", &[hidden]),
    ];
    for layer in 0..tower.size_or("num_hidden_layers", 16)?.min(MAX_LAYERS) {
        for (module, shape) in modules {
            tensors.add(&format!("model.vision_tower.encoder.layers.{layer}.{module}.weight"), shape);
        }
    }
    tensors.add("model.embed_vision.embedding_projection.weight", &[model.hidden, hidden]);
    Ok(())
}

/// A conformer, behind two convolutions that each halve the spectrogram.
fn add_audio(tensors: &mut Tensors, model: &Architecture, tower: Config) -> Result<(), Error> {
    const FEED_FORWARD_MULTIPLE: usize = 4;
    const KERNEL_SIDE: usize = 3;

    let hidden = tower.size_or("hidden_size", 1024)?;
    let [first, second] = tower.counts("subsampling_conv_channels")?.try_into().unwrap_or([128, 32]);
    let subsampling = |module: &str| format!("model.audio_tower.subsample_conv_projection.{module}.weight");
    for (layer, [outputs, inputs]) in [[first, 1], [second, first]].into_iter().enumerate() {
        tensors.add(&subsampling(&format!("layer{layer}.conv")), &[outputs, inputs, KERNEL_SIDE, KERNEL_SIDE]);
        tensors.add(&subsampling(&format!("layer{layer}.norm")), &[outputs]);
    }
    tensors.add(&subsampling("input_proj_linear"), &[hidden, first / 4 * second]);

    let mlp_width = FEED_FORWARD_MULTIPLE * hidden;
    for layer in 0..tower.size_or("num_hidden_layers", 12)?.min(MAX_LAYERS) {
        let mut add =
            |name: &str, shape: &[usize]| tensors.add(&format!("model.audio_tower.layers.{layer}.{name}"), shape);
        for block in ["feed_forward1", "feed_forward2"] {
            add(&format!("{block}.ffw_layer_1.linear.weight"), &[mlp_width, hidden]);
            add(&format!("{block}.ffw_layer_2.linear.weight"), &[hidden, mlp_width]);
            add(&format!("{block}.pre_layer_norm.weight"), &[hidden]);
            add(&format!("{block}.post_layer_norm.weight"), &[hidden]);
        }
        for module in ["q_proj.linear", "k_proj.linear", "v_proj.linear", "post.linear", "relative_k_proj"] {
            add(&format!("self_attn.{module}.weight"), &[hidden, hidden]);
        }
        add("self_attn.per_dim_scale", &[hidden / tower.size_or("num_attention_heads", 8)?]);
        add("lconv1d.linear_start.linear.weight", &[2 * hidden, hidden]);
        add("lconv1d.linear_end.linear.weight", &[hidden, hidden]);
        add("lconv1d.depthwise_conv1d.weight", &[hidden, 1, tower.size_or("conv_kernel_size", 5)?]);
        for norm in ["lconv1d.pre_layer_norm", "lconv1d.conv_norm", "norm_pre_attn", "norm_post_attn", "norm_out"] {
            add(&format!("{norm}.weight"), &[hidden]);
        }
    }
    let outputs = tower.size_or("output_proj_dims", 1536)?;
    tensors.add_with_bias("model.audio_tower.output_proj", &[outputs, hidden]);
    tensors.add("model.embed_audio.embedding_projection.weight", &[model.hidden, outputs]);
    Ok(())
}
