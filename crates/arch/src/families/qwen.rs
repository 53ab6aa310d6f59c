//! Qwen2, Qwen3, Qwen3-MoE and Qwen3-Next.

use super::{dense, skeleton, with_experts};
use crate::{Architecture, Config, DeltaNet, Error, Experts, Family};

pub(super) fn parse(family: Family, config: Config) -> Result<Architecture, Error> {
    let mut model = match family {
        Family::Qwen2 => dense(family, config, None)?,
        Family::Qwen3 => dense(family, config, Some(128))?,
        _ => mixture(family, config)?,
    };
    if family == Family::Qwen2 {
        // No key announces these biases.
        (model.attention.input_bias, model.attention.output_bias) = (true, false);
    } else {
        model.attention.qk_norm = true;
    }
    if family == Family::Qwen3Next {
        model.delta_net = Some(delta_net(config, model.layers)?);
        // The config never mentions the draft layer that the release holds.
        model.draft_layers = 1;
    }
    Ok(model)
}

fn mixture(family: Family, config: Config) -> Result<Architecture, Error> {
    let next = family == Family::Qwen3Next;
    let base = skeleton(family, config, next.then_some(256))?;
    let (step, dense_layers) = (config.size_or("decoder_sparse_step", 1)?, config.counts("mlp_only_layers")?);
    let shared_width = if next { config.count("shared_expert_intermediate_size")?.unwrap_or(512) } else { 0 };
    let experts = Experts {
        layers: (0..base.layers).map(|layer| (layer + 1) % step == 0 && !dense_layers.contains(&layer)).collect(),
        count: config.size_among(&["num_experts", "num_local_experts"])?,
        width: config.size("moe_intermediate_size")?,
        shared_width: (shared_width > 0).then_some(shared_width),
    };
    with_experts(base, config, experts)
}

fn delta_net(config: Config, layers: usize) -> Result<DeltaNet, Error> {
    let interval = config.size_or("full_attention_interval", 4)?;
    let listed = config.per_layer("layer_types", layers, "linear_attention", "full_attention")?;
    Ok(DeltaNet {
        layers: listed.unwrap_or_else(|| (0..layers).map(|layer| (layer + 1) % interval != 0).collect()),
        key_heads: config.size_or("linear_num_key_heads", 16)?,
        key_size: config.size_or("linear_key_head_dim", 128)?,
        value_heads: config.size_or("linear_num_value_heads", 32)?,
        value_size: config.size_or("linear_value_head_dim", 128)?,
        taps: config.size_or("linear_conv_kernel_dim", 4)?,
    })
}
