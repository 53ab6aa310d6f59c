//! Under which name each loader finds the scales of an FP8 KV cache.

use narrowcast_arch::Family;
use narrowcast_weights::KvScaleName;

use super::Status::{Caveat, Refused};
use super::{Case, Engine, Finding};

/// The name that `engine` reads, if it reads any. Without an engine, one that vLLM and most others take.
pub fn kv_scale_name(family: Option<Family>, engine: Option<Engine>) -> KvScaleName {
    match family {
        Some(family) if family.is_deepseek() || family == Family::Qwen3Next => KvScaleName::Projection,
        Some(Family::Qwen2 | Family::Mixtral | Family::GraniteMoe) if engine == Some(Engine::Sglang) => {
            KvScaleName::Kernel
        }
        _ => KvScaleName::Attention,
    }
}

impl Case<'_> {
    pub(crate) fn kv_scale_finding(self) -> Option<Finding> {
        use KvScaleName::{Attention, Kernel, Projection};
        let (name, family) = self.profile.kv_scales.zip(self.profile.family())?;
        let skipped = |advice: &str| {
            Finding::new(Caveat, format!("it skips the KV-cache scales, and an FP8 cache would use 1. {advice}"))
        };
        let another_name = "Convert with --engine sglang for the name that it reads";
        match (self.engine, family, name) {
            (Engine::Vllm, ..) if family.is_deepseek() => Some(skipped("SGLang reads them")),
            (Engine::Vllm | Engine::Transformers, ..) => None,
            (_, Family::Qwen3 | Family::Qwen3Moe, _) => Some(skipped("vLLM reads them")),
            (_, Family::Qwen3Next, Attention)
            | (_, Family::Gemma2 | Family::Mixtral | Family::GraniteMoe, Projection) => {
                Some(Finding::new(Refused, format!("it cannot place the KV-cache scales. {another_name}")))
            }
            (_, Family::Qwen3Next, _) | (_, Family::Qwen2 | Family::Mixtral | Family::GraniteMoe, Kernel) => None,
            (_, Family::Qwen2 | Family::Mixtral | Family::GraniteMoe, _) | (.., Kernel) => Some(skipped(another_name)),
            (.., Attention) if family.is_deepseek() => Some(skipped(another_name)),
            _ => None,
        }
    }
}
