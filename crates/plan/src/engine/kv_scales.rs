//! Under which name each loader finds the scales of an FP8 KV cache.

use narrowcast_arch::Family;
use narrowcast_weights::KvScaleName;

use super::Status::{Caveat, Misreads, Refused};
use super::{Case, Engine, Finding};

/// The name that `engine` reads, if it reads any.
pub(crate) fn kv_scale_name(family: Option<Family>, engine: Engine) -> KvScaleName {
    match family {
        _ if engine == Engine::Transformers => KvScaleName::Attention,
        Some(family) if family.is_deepseek() || family == Family::Qwen3Next => KvScaleName::Projection,
        Some(Family::Qwen2 | Family::Mixtral | Family::GraniteMoe) if engine == Engine::Sglang => KvScaleName::Kernel,
        _ => KvScaleName::Attention,
    }
}

impl Case<'_> {
    pub(crate) fn kv_scale_finding(self) -> Option<Finding> {
        use KvScaleName::{Attention, Kernel, Projection};
        let (name, family) = self.profile.kv_scales.zip(self.profile.family())?;
        let is_declared = self.spelling.declares_kv_cache();
        let skipped = |advice: &str| match is_declared {
            true => {
                let reason = "it switches to the FP8 KV cache that the config declares, and skips its scales";
                Finding::new(Misreads, format!("{reason}. {advice}"))
            }
            false => {
                Finding::new(Caveat, format!("it skips the KV-cache scales, and an FP8 cache would use 1. {advice}"))
            }
        };
        let another_name = "Convert with --engine sglang for the name that it reads";
        match (self.engine, family, name) {
            (Engine::Vllm, ..) if family.is_deepseek() => Some(skipped("SGLang reads them")),
            (Engine::Transformers, _, Kernel | Projection) if is_declared => Some(Finding::new(
                Misreads,
                "it looks for the KV-cache scales under another name, and leaves them unset",
            )),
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
