//! A file for each family. Defaults are those of transformers' config classes.

pub(crate) mod common;
mod deepseek_v3;
mod deepseek_v32;
mod deepseek_v4;
mod gemma2;
mod gemma3;
mod gemma4;
mod glm4_moe;
mod glm_moe_dsa;
mod gpt_oss;
mod granite_moe;
pub(crate) mod kimi_k2;
mod kimi_k25;
mod llama;
mod llama4;
mod minimax_m2;
mod mistral;
mod mixtral;
mod nemotron_h;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;

use crate::config::{Config, Error};
use crate::contradictions;
use crate::family::Family;
use crate::head::Head;

impl Family {
    /// Every known family.
    pub const ALL: &[Self] = &[
        llama::FAMILY,
        llama4::TEXT_ONLY,
        llama4::MULTIMODAL,
        qwen2::FAMILY,
        qwen3::FAMILY,
        qwen3_moe::FAMILY,
        qwen3_next::FAMILY,
        qwen3_vl::DENSE,
        qwen3_vl::MIXTURE,
        qwen3_5::DENSE_TEXT_ONLY,
        qwen3_5::DENSE,
        qwen3_5::MIXTURE_TEXT_ONLY,
        qwen3_5::MIXTURE,
        mistral::MISTRAL,
        mistral::MINISTRAL3,
        mistral::MISTRAL_WITH_TOWER,
        mistral::MINISTRAL3_WITH_TOWER,
        mixtral::FAMILY,
        phi3::FAMILY,
        granite_moe::FAMILY,
        deepseek_v3::FAMILY,
        deepseek_v32::FAMILY,
        deepseek_v4::FAMILY,
        kimi_k2::FAMILY,
        kimi_k25::FAMILY,
        glm4_moe::FAMILY,
        glm_moe_dsa::FAMILY,
        minimax_m2::FAMILY,
        gemma2::FAMILY,
        gemma3::TEXT_ONLY,
        gemma3::MULTIMODAL,
        gemma4::TEXT_ONLY,
        gemma4::MULTIMODAL,
        gpt_oss::FAMILY,
        nemotron_h::FAMILY,
    ];

    /// The first family that has this `model_type`.
    pub fn named(model_type: &str) -> Option<&'static Self> {
        Self::ALL.iter().find(|family| family.model_type == model_type)
    }

    /// `None` if the config is of no known family. It refuses a config that contradicts itself, whatever its family.
    pub fn of(config: Config) -> Result<Option<&'static Self>, Error> {
        contradictions::check(config)?;
        let text_model_type = config.section("text_config").and_then(|text_config| text_config.text("model_type"));
        let family = Self::ALL.iter().find(|family| {
            config.text("model_type") == Some(family.model_type)
                && family.text_model_type.zip(text_model_type).is_none_or(|(own, stated)| own == stated)
        });
        let Some(family) = family else { return Ok(None) };
        let has_own_class =
            config.class().is_none_or(|class| class == family.class || Some(class) == family.saved_class);
        let has_usual_names = || (family.read_architecture)(config).is_ok_and(|body| body.modules == common::MODULES);
        // Any other class on a known `model_type` has other tensors and another loader.
        let is_known = has_own_class || (Head::of_class(family.class, config)?.is_some() && has_usual_names());
        Ok(is_known.then_some(family))
    }
}
