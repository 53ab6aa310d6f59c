//! A row for each of vLLM's model classes that has been checked.

use narrowcast_arch::Role;
use narrowcast_weights::KvScaleName::{Attention, Kernel, Projection};

use crate::Status::{Misreads, Refused};
use crate::judge::common::GEMMA3_MULTIMODAL_NAMES;
use crate::rules::{ExpertDivision, HeadRule, ModelClass};

const USUAL: ModelClass = ModelClass::PLAIN;

const DEEPSEEK: ModelClass = ModelClass {
    head: HeadRule::AlwaysUntied,
    reads_kv_scales: &[],
    stack_problem: |_, _| Some((Refused, "its DeepSeek loader takes experts only one by one")),
    also_quantizes: &[Role::Embedding],
    ..USUAL
};

pub(super) const CLASSES: &[ModelClass] = &[
    ModelClass { name: "LlamaForCausalLM", ..USUAL },
    ModelClass { name: "Qwen2ForCausalLM", ..USUAL },
    ModelClass { name: "Qwen3ForCausalLM", ..USUAL },
    ModelClass { name: "Qwen3MoeForCausalLM", also_quantizes: &[Role::Router], ..USUAL },
    ModelClass {
        name: "Qwen3NextForCausalLM",
        head: HeadRule::AlwaysUntied,
        // The first is one that SGLang reads too.
        reads_kv_scales: &[Projection, Attention, Kernel],
        ..USUAL
    },
    ModelClass {
        name: "MixtralForCausalLM",
        stack_problem: |_, stacks| {
            (!stacks.as_w13).then_some((Misreads, "its Mixtral loader skips stacks that are not named w13 and w2"))
        },
        wants_w13: true,
        ..USUAL
    },
    ModelClass { name: "GraniteMoeForCausalLM", ..USUAL },
    ModelClass { name: "DeepseekV3ForCausalLM", ..DEEPSEEK },
    ModelClass { name: "DeepseekV32ForCausalLM", ..DEEPSEEK },
    ModelClass {
        name: "Gemma2ForCausalLM",
        head: HeadRule::RefusesHead("its Gemma 2 class has no place for an lm_head"),
        ..USUAL
    },
    ModelClass { name: "Gemma3ForCausalLM", ..USUAL },
    ModelClass { name: "Gemma3ForConditionalGeneration", names_read: GEMMA3_MULTIMODAL_NAMES, ..USUAL },
    ModelClass {
        name: "GptOssForCausalLM",
        head: HeadRule::AlwaysUntied,
        copies_kv_heads: false,
        expert_division: Some(ExpertDivision::Even),
        ..USUAL
    },
];
