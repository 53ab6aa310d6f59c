//! A file for each family. Defaults are those of transformers' config classes.

mod common;
mod deepseek_v3;
mod deepseek_v32;
mod gemma2;
mod gemma3;
mod glm4_moe;
mod glm_moe_dsa;
mod gpt_oss;
mod granite_moe;
pub(crate) mod kimi_k2;
mod llama;
mod minimax_m2;
mod mistral;
mod mixtral;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_moe;
mod qwen3_next;
mod qwen3_vl;

use serde_json::Value;

use crate::config::{Config, Error};
use crate::contradictions;
use crate::family::Family;

impl Family {
    /// Every known family.
    pub const ALL: &[Self] = &[
        llama::FAMILY,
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
        kimi_k2::FAMILY,
        glm4_moe::FAMILY,
        glm_moe_dsa::FAMILY,
        minimax_m2::FAMILY,
        gemma2::FAMILY,
        gemma3::TEXT_ONLY,
        gemma3::MULTIMODAL,
        gpt_oss::FAMILY,
    ];

    /// The first family that has this `model_type`.
    pub fn named(model_type: &str) -> Option<&'static Self> {
        Self::ALL.iter().find(|family| family.model_type == model_type)
    }

    /// `None` if the config is of no known family. It refuses a config that contradicts itself, whatever its family.
    pub fn of(config: Config) -> Result<Option<&'static Self>, Error> {
        contradictions::check(config)?;
        let class = config.get("architectures").and_then(|list| list.get(0)).and_then(Value::as_str);
        let text_model_type = config.section("text_config").and_then(|text_config| text_config.text("model_type"));
        let family = Self::ALL.iter().find(|family| {
            config.text("model_type") == Some(family.model_type)
                && family.text_model_type.zip(text_model_type).is_none_or(|(own, stated)| own == stated)
        });
        // Another class on a known `model_type`, such as a classifier, has other tensors and another loader.
        Ok(family.filter(|family| class.is_none_or(|class| class == family.class)))
    }
}
