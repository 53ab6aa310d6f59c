//! A row for each of SGLang's model classes that has been checked.

use narrowcast_arch::{Architecture, Mixer};
use narrowcast_codec::Format;
use narrowcast_weights::KvScaleName::{Attention, Kernel, Projection};
use narrowcast_weights::{Convention, Model};

use crate::Status::{self, Misreads, Refused};
use crate::outline::{Outline, Stacks};
use crate::rules::{DraftName, ExpertDivision, HeadRule, ModelClass, NeededKey, Renaming};
use crate::verdict::Finding;

const USUAL: ModelClass = ModelClass {
    reads_kv_scales: &[Attention, Projection],
    stack_problem: |_, _| Some((Refused, "its loader for this family takes these experts only one by one")),
    ..ModelClass::PLAIN
};

const DEEPSEEK: ModelClass = ModelClass {
    reads_kv_scales: &[Projection],
    stack_problem: deepseek_stack_problem,
    // It fuses only for the published number of experts.
    fuses_shared_expert: |experts| experts == 256,
    obeys_placement: true,
    draft_name: DraftName::Decoder,
    ..USUAL
};

const GEMMA: ModelClass = ModelClass {
    head: HeadRule::SkipsHead("its Gemma loaders skip lm_head, and this model has one of its own"),
    ..USUAL
};
const GEMMA3: ModelClass = ModelClass { has_sliding_pool_on_hopper: false, ..GEMMA };
const TOWER_OUTPUT: &[Renaming] = &[&[(".self_attn.out_proj", ".self_attn.proj")]];

pub(super) const CLASSES: &[ModelClass] = &[
    ModelClass {
        name: "LlamaForCausalLM",
        convention_finding: drops_native_scales,
        takes_any_scale_inv: true,
        ..USUAL
    },
    ModelClass { name: "Qwen2ForCausalLM", reads_kv_scales: &[Kernel], ..USUAL },
    ModelClass { name: "Qwen3ForCausalLM", reads_kv_scales: &[], ..USUAL },
    ModelClass {
        name: "Qwen3MoeForCausalLM",
        head: HeadRule::AlwaysUntied,
        reads_kv_scales: &[],
        convention_finding: skips_packed_experts,
        stack_problem: skips_stacks,
        obeys_placement: true,
        ..USUAL
    },
    ModelClass {
        name: "Qwen3NextForCausalLM",
        head: HeadRule::AlwaysUntied,
        reads_kv_scales: &[Projection, Kernel],
        refuses_kv_scales: &[Attention],
        convention_finding: |outline| irregular_layer_types(outline).or(cannot_find_packed_experts(outline)),
        fuses_shared_expert: |_| true,
        obeys_placement: true,
        draft_name: DraftName::FirstLayer,
        needed_key: attention_interval_key,
        ..USUAL
    },
    // With a map of experts, the router of this class and of the next raises.
    ModelClass {
        name: "MixtralForCausalLM",
        head: HeadRule::AlwaysUntied,
        reads_kv_scales: &[Kernel],
        refuses_kv_scales: &[Projection],
        convention_finding: cannot_find_packed_experts,
        stack_problem: skips_stacks,
        // It probes the first expert under the usual names, and leaves the root out of every name.
        names_written: &[
            &[(".w1", ".gate_proj"), (".w3", ".up_proj"), (".w2", ".down_proj")],
            &[("model.layers.", "layers.")],
        ],
        names_read: &[&[
            ("model.layers.", "layers."),
            (".w1", ".gate_proj"),
            (".w3", ".up_proj"),
            (".w2", ".down_proj"),
        ]],
        ..USUAL
    },
    ModelClass { name: "GraniteMoeForCausalLM", reads_kv_scales: &[Kernel], refuses_kv_scales: &[Projection], ..USUAL },
    ModelClass { name: "DeepseekV3ForCausalLM", ..DEEPSEEK },
    ModelClass { name: "DeepseekV32ForCausalLM", ..DEEPSEEK },
    ModelClass {
        name: "Gemma2ForCausalLM",
        reads_kv_scales: &[Attention],
        refuses_kv_scales: &[Projection],
        needed_key: activation_key,
        ..GEMMA
    },
    ModelClass { name: "Gemma3ForCausalLM", ..GEMMA3 },
    ModelClass {
        name: "Gemma3ForConditionalGeneration",
        names_written: TOWER_OUTPUT,
        names_read: TOWER_OUTPUT,
        ..GEMMA3
    },
    // Only its router follows a map of experts, so tokens would reach the wrong ones.
    ModelClass {
        name: "GptOssForCausalLM",
        head: HeadRule::AlwaysUntied,
        expert_division: Some(ExpertDivision::EvenIfQuantized(
            "it cannot divide gpt-oss's unquantized experts among ranks",
        )),
        ..USUAL
    },
];

fn drops_native_scales(outline: &Outline) -> Option<Finding> {
    let reason = "its Llama loader drops every block scale of native FP8";
    (outline.convention == Convention::NativeFp8).then(|| Finding::new(Misreads, reason))
}

fn has_packed_experts(outline: &Outline) -> bool {
    outline.convention == Convention::CompressedTensors && outline.experts_use(Format::Mxfp4)
}

fn skips_packed_experts(outline: &Outline) -> Option<Finding> {
    let reason = "its Qwen3-MoE loader skips compressed-tensors MXFP4 experts and serves zeros";
    has_packed_experts(outline).then(|| Finding::new(Misreads, reason))
}

fn cannot_find_packed_experts(outline: &Outline) -> Option<Finding> {
    let reason = "its loader for this family cannot find compressed-tensors MXFP4 experts";
    has_packed_experts(outline).then(|| Finding::new(Refused, reason))
}

fn skips_stacks(_: &Outline, _: Stacks) -> Option<(Status, &'static str)> {
    Some((Misreads, "its loader for this family skips stacked experts"))
}

fn deepseek_stack_problem(outline: &Outline, stacks: Stacks) -> Option<(Status, &'static str)> {
    let finds_scales = outline.convention == Convention::NativeFp8 && stacks.bare_scales;
    let reason = "its DeepSeek loader drops stacked scales, unless they are native FP8's and end in _scale";
    (!outline.has_unquantized_experts() && !finds_scales).then_some((Misreads, reason))
}

/// `n`, if every `n`th layer has softmax attention and no other does.
fn attention_interval(model: &Architecture) -> Option<usize> {
    let is_linear: Vec<_> = model.mixers().map(|mixer| matches!(mixer, Mixer::DeltaNet(_))).collect();
    let interval = is_linear.iter().position(|linear| !linear).unwrap_or(is_linear.len()) + 1;
    let mut layers = is_linear.iter().enumerate();
    layers.all(|(layer, &linear)| linear != (layer + 1).is_multiple_of(interval)).then_some(interval)
}

fn irregular_layer_types(outline: &Outline) -> Option<Finding> {
    let reason = "it ignores layer_types, and these follow no full_attention_interval";
    attention_interval(outline.model.architecture.as_ref()?).is_none().then(|| Finding::new(Refused, reason))
}

fn attention_interval_key(model: &Model) -> Option<NeededKey> {
    const DEFAULT_INTERVAL: usize = 4;
    let interval = attention_interval(model.architecture.as_ref()?)?;
    Some(NeededKey { key: "full_attention_interval", value: interval.into(), is_default: interval == DEFAULT_INTERVAL })
}

fn activation_key(model: &Model) -> Option<NeededKey> {
    let config = model.config();
    let value = config.text("hidden_activation").unwrap_or("gelu_pytorch_tanh").into();
    config.get("hidden_act").is_none().then_some(NeededKey { key: "hidden_act", value, is_default: false })
}
