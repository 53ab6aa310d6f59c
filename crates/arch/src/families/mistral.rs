//! Mistral, which is Llama with a sliding window; Ministral 3, whose queries grow with their position; and Mistral 3, which
//! is either of them beside a Pixtral tower.

use serde_json::json;

use super::common;
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::forward::rotary::RotaryRules;
use crate::forward::rules::ForwardRules;
use crate::forward::windows;
use crate::layer::Block;
use crate::layer::mixer::Attention;
use crate::towers::pixtral;

pub(super) const MISTRAL: Family = Family {
    forward: ForwardRules {
        windows: |fields, layers| windows::in_every_layer(fields, layers, windows::width(fields, Some(4096))?),
        ..ForwardRules::USUAL
    },
    default_positions: 131_072,
    tokenizer: TokenizerChoice::FileAlone,
    ..Family::new("mistral", "MistralForCausalLM", |config| architecture(config, None))
};

pub(super) const MINISTRAL3: Family = Family {
    forward: ForwardRules {
        norm_epsilon: ("rms_norm_eps", 1e-5),
        rotary: RotaryRules {
            default_scaling: || {
                json!({
                    "type": "yarn", "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16_384,
                    "mscale": 1, "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1,
                })
            },
            has_query_growth: true,
            ..RotaryRules::USUAL
        },
        windows: |fields, layers| windows::in_every_layer(fields, layers, windows::width(fields, None)?),
        ..ForwardRules::USUAL
    },
    default_positions: 262_144,
    tokenizer: TokenizerChoice::FileAlone,
    ..Family::new("ministral3", "Ministral3ForCausalLM", |config| architecture(config, Some(128)))
};

pub(super) const MISTRAL_WITH_TOWER: Family =
    Family { read_architecture: |config| with_tower(config, MISTRAL.read_architecture), ..multimodal(MISTRAL) };

pub(super) const MINISTRAL3_WITH_TOWER: Family =
    Family { read_architecture: |config| with_tower(config, MINISTRAL3.read_architecture), ..multimodal(MINISTRAL3) };

const fn multimodal(text_model: Family) -> Family {
    Family {
        model_type: "mistral3",
        text_model_type: Some(text_model.model_type),
        class: "Mistral3ForConditionalGeneration",
        published_name: common::text_first_name,
        tower_tensors: pixtral::tensors,
        ..text_model
    }
}

fn architecture(config: Config, default_head_size: Option<usize>) -> Result<Architecture, Error> {
    let attention =
        Attention { input_bias: false, output_bias: false, ..common::attention(config, default_head_size)? };
    common::uniform_decoder(config, attention, Block::Mlp(common::dense_mlp(config)?))
}

fn with_tower(
    config: Config,
    read_text_model: fn(Config) -> Result<Architecture, Error>,
) -> Result<Architecture, Error> {
    let vision_tower = config.section("vision_config").map(pixtral::read).transpose()?;
    Ok(Architecture { vision_tower, ..common::wrapped(config, read_text_model, common::TEXT_FIRST, true)? })
}
