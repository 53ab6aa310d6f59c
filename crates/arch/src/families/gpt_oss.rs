//! gpt-oss.

use serde_json::json;

use super::{common, mixtral};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{ExpertStorage, Family};
use crate::forward::fields::Fields;
use crate::forward::rotary::RotaryRules;
use crate::forward::rules::ForwardRules;
use crate::forward::settings::Activation;
use crate::forward::windows::{self, Windows};
use crate::layer::Block;
use crate::layer::feed_forward::{MlpLayout, Projection};
use crate::layer::mixer::Attention;
use crate::role::Role;

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules {
        norm_epsilon: ("rms_norm_eps", 1e-5),
        rotary: RotaryRules {
            theta: 150_000.0,
            default_scaling: || json!({"type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096}),
            ..RotaryRules::USUAL
        },
        windows,
        activation,
        experts_per_token,
        ..ForwardRules::USUAL
    },
    default_positions: 131_072,
    expert_storage: ExpertStorage::StackedAndTransposed,
    native_mxfp4_ignore_list: Some(&[
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]),
    ..Family::new("gpt_oss", "GptOssForCausalLM", architecture)
};

const EXPERT_LAYOUT: MlpLayout = MlpLayout::Interleaved {
    gate_up: Projection { name: "gate_up_proj", role: Role::ExpertGateUp },
    down: Projection { name: "down_proj", role: Role::ExpertDown },
};

fn architecture(config: Config) -> Result<Architecture, Error> {
    let bias = config.flag_or("attention_bias", true)?;
    let attention =
        Attention { input_bias: bias, output_bias: bias, sinks: true, ..common::attention(config, Some(64))? };
    let mut experts = mixtral::experts(config, "mlp.router", "mlp.experts", EXPERT_LAYOUT)?;
    experts.router_bias = true;
    experts.mlp.bias = true;
    common::uniform_decoder(config, attention, Block::Experts(experts))
}

fn windows(fields: &Fields, layers: usize) -> Result<Windows, Error> {
    windows::in_some_layers(fields, layers, windows::width(fields, Some(128))?, windows::all_but_every(2))
}

fn activation(fields: &Fields) -> Result<Activation, Error> {
    // The config names an activation that the model does not use.
    fields.word("hidden_act", &["silu", "swiglu", "swish"])?;
    Ok(Activation::ClampedSwiglu {
        alpha: fields.positive("swiglu_alpha")?.unwrap_or(1.702) as f32,
        limit: fields.positive("swiglu_limit")?.unwrap_or(7.0) as f32,
    })
}

fn experts_per_token(fields: &Fields) -> Result<usize, Error> {
    // The config has the number twice, and transformers reads only the second.
    fields.ignore(&["experts_per_token"]);
    fields.size_or("num_experts_per_tok", 4)
}
