//! Phi-3 and Phi-4: Llama with its projections stored fused, and with LongRoPE.

use super::common;
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::forward::rotary::RotaryRules;
use crate::forward::rules::ForwardRules;
use crate::forward::windows;
use crate::layer::Block;
use crate::layer::feed_forward::{Mlp, MlpLayout, Projection};
use crate::layer::mixer::Attention;
use crate::role::Role;

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules {
        norm_epsilon: ("rms_norm_eps", 1e-5),
        rotary: RotaryRules { partial_factor: Some(1.0), kinds: &["default", "longrope", "su"], ..RotaryRules::USUAL },
        windows: |fields, layers| windows::in_every_layer(fields, layers, windows::width(fields, None)?),
        adjust: |_, _, fields| {
            // Phi-4-mini's config has these, and no loader reads them.
            fields.ignore(&["full_attn_mod", "interpolate_factor"]);
            Ok(())
        },
        ..ForwardRules::USUAL
    },
    default_positions: 4096,
    tokenizer: TokenizerChoice::FileAlone,
    ..Family::new("phi3", "Phi3ForCausalLM", architecture)
};

const MLP_LAYOUT: MlpLayout = MlpLayout::Fused {
    gate_up: Projection { name: "gate_up_proj", role: Role::MlpGateUp },
    down: Projection { name: "down_proj", role: Role::MlpDown },
};

fn architecture(config: Config) -> Result<Architecture, Error> {
    let attention =
        Attention { is_fused: true, input_bias: false, output_bias: false, ..common::attention(config, None)? };
    let mlp = Mlp::new("mlp", MLP_LAYOUT, config.size("intermediate_size")?);
    common::uniform_decoder(config, attention, Block::Mlp(mlp))
}
