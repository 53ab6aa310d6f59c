//! A row for each of transformers' model classes that has been checked.

use narrowcast_arch::Role;
use narrowcast_weights::{Convention, KvScaleName};

use crate::Status::{self, Misreads};
use crate::judge::common::{GEMMA3_MULTIMODAL_NAMES, HEAD, MISTRAL3_IN_MEMORY, MISTRAL3_NAMES};
use crate::outline::{Linear, Outline, Stacks};
use crate::rules::{ModelClass, Renaming};
use crate::verdict::Finding;

const USUAL: ModelClass = ModelClass {
    reads_kv_scales: &[KvScaleName::Attention],
    stack_problem,
    quantizes_vocabulary: HEAD,
    ..ModelClass::PLAIN
};
const MOE_BLOCK: Renaming = &[(".block_sparse_moe.", ".mlp.")];
const KIMI_IN_MEMORY: Renaming = &[("language_model.model.", "model.language_model.")];

pub(super) const CLASSES: &[ModelClass] = &[
    ModelClass { name: "LlamaForCausalLM", ..USUAL },
    ModelClass { name: "Qwen2ForCausalLM", ..USUAL },
    ModelClass { name: "Qwen3ForCausalLM", ..USUAL },
    ModelClass { name: "Qwen3MoeForCausalLM", ..USUAL },
    ModelClass { name: "Qwen3NextForCausalLM", ..USUAL },
    ModelClass { name: "Qwen3VLForConditionalGeneration", ..USUAL },
    ModelClass {
        name: "Qwen3VLMoeForConditionalGeneration",
        takes_experts_one_by_one: false,
        stack_problem: qwen3_vl_stack_problem,
        ..USUAL
    },
    ModelClass { name: "Qwen3_5ForCausalLM", ..USUAL },
    ModelClass { name: "Qwen3_5ForConditionalGeneration", ..USUAL },
    ModelClass { name: "Qwen3_5MoeForCausalLM", ..USUAL },
    ModelClass { name: "Qwen3_5MoeForConditionalGeneration", ..USUAL },
    ModelClass { name: "MistralForCausalLM", ..USUAL },
    ModelClass { name: "Ministral3ForCausalLM", ..USUAL },
    ModelClass {
        name: "Mistral3ForConditionalGeneration",
        names_written: &[MISTRAL3_IN_MEMORY],
        names_read: MISTRAL3_NAMES,
        ..USUAL
    },
    ModelClass { name: "Phi3ForCausalLM", ..USUAL },
    ModelClass { name: "MixtralForCausalLM", names_written: &[MOE_BLOCK], names_read: &[&[], MOE_BLOCK], ..USUAL },
    ModelClass { name: "GraniteMoeForCausalLM", convention_finding: misses_quantized_experts, ..USUAL },
    ModelClass { name: "DeepseekV3ForCausalLM", ..USUAL },
    ModelClass { name: "DeepseekV32ForCausalLM", ..USUAL },
    ModelClass { name: "Glm4MoeForCausalLM", ..USUAL },
    ModelClass { name: "GlmMoeDsaForCausalLM", ..USUAL },
    ModelClass { name: "MiniMaxM2ForCausalLM", names_written: &[MOE_BLOCK], names_read: &[&[], MOE_BLOCK], ..USUAL },
    ModelClass { name: "Gemma2ForCausalLM", ..USUAL },
    ModelClass { name: "Gemma3ForCausalLM", ..USUAL },
    ModelClass {
        name: "Gemma3ForConditionalGeneration",
        names_written: &[&[
            ("language_model.model.", "model.language_model."),
            ("vision_tower.vision_model.", "model.vision_tower."),
        ]],
        names_read: GEMMA3_MULTIMODAL_NAMES,
        ..USUAL
    },
    ModelClass { name: "Gemma4ForCausalLM", takes_experts_one_by_one: false, ..USUAL },
    ModelClass { name: "Gemma4ForConditionalGeneration", takes_experts_one_by_one: false, ..USUAL },
    ModelClass { name: "Llama4ForCausalLM", takes_experts_one_by_one: false, ..USUAL },
    ModelClass { name: "Llama4ForConditionalGeneration", takes_experts_one_by_one: false, ..USUAL },
    ModelClass {
        name: "KimiK25ForConditionalGeneration",
        names_written: &[KIMI_IN_MEMORY],
        names_read: &[&[], KIMI_IN_MEMORY],
        renames_tower: true,
        ..USUAL
    },
    ModelClass { name: "DeepseekV4ForCausalLM", convention_finding: misses_published_names, ..USUAL },
    ModelClass { name: "NemotronHForCausalLM", ..USUAL },
    ModelClass { name: "GptOssForCausalLM", ..USUAL },
];

fn stack_problem(outline: &Outline, stacks: Stacks) -> Option<(Status, &'static str)> {
    let reason = "it drops the scales of stacked experts on a CPU, and does not know w13";
    (stacks.as_w13 || !outline.has_unquantized_experts()).then_some((Misreads, reason))
}

fn qwen3_vl_stack_problem(outline: &Outline, stacks: Stacks) -> Option<(Status, &'static str)> {
    let mut stacked = outline.routed().filter(|linear| linear.role != Role::ExpertUp);
    let is_square = |linear: &Linear| match linear.role {
        Role::ExpertGate => 2 * linear.rows == linear.columns,
        _ => linear.rows == linear.columns,
    };
    if stacks.are_transposed && stacked.any(is_square) {
        return Some((Misreads, "it turns a stack only if its shape does not fit, and these matrices are square"));
    }
    stack_problem(outline, stacks)
}

fn misses_quantized_experts(outline: &Outline) -> Option<Finding> {
    // It never gets as far as the experts of a convention that it does not know.
    let applies = outline.convention != Convention::NativeFp8WithMxfp4Experts && !outline.has_unquantized_experts();
    applies.then(|| Finding::new(Misreads, "it leaves GraniteMoE's quantized experts randomly initialised"))
}

fn misses_published_names(outline: &Outline) -> Option<Finding> {
    let reason = "it has other names for DeepSeek-V4's modules than compressed-tensors lists, and leaves some randomly initialised";
    (outline.convention == Convention::CompressedTensors).then(|| Finding::new(Misreads, reason))
}
