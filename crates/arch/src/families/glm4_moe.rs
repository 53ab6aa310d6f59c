//! GLM-4.5, 4.6 and 4.7: DeepSeek-V3's feed-forwards and draft layer, with ordinary attention.

use super::{common, deepseek_v3};
use crate::architecture::Architecture;
use crate::config::{Config, Error};
use crate::family::{Family, TokenizerChoice};
use crate::forward::rotary::RotaryRules;
use crate::forward::rules::ForwardRules;
use crate::layer::mixer::{Attention, Mixer, NormSpan};

pub(super) const FAMILY: Family = Family {
    forward: ForwardRules {
        norm_epsilon: ("rms_norm_eps", 1e-5),
        rotary: RotaryRules { partial_factor: Some(0.5), ..RotaryRules::USUAL },
        routing: |fields, chosen| deepseek_v3::routing(fields, chosen, [1, 1], 1.0),
        adjust: |_, _, fields| fields.flag_or("use_qk_norm", false).map(drop),
        ..ForwardRules::USUAL
    },
    default_positions: 131_072,
    has_f32_routers: true,
    tokenizer: TokenizerChoice::FileAlone,
    ..Family::new("glm4_moe", "Glm4MoeForCausalLM", architecture)
};

fn architecture(config: Config) -> Result<Architecture, Error> {
    let qk_norm = config.flag_or("use_qk_norm", false)?.then_some(NormSpan::EachHead);
    let attention = Attention { qk_norm, output_bias: false, ..common::attention(config, None)? };
    deepseek_v3::decoder(config, 1, |_| Mixer::Attention(attention))
}
