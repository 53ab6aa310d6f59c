//! A row for each of SGLang's model classes that has been checked.

use narrowcast_arch::class_endings::{EMBEDDINGS, REWARD, SEQUENCE_LABELS};
use narrowcast_arch::{Architecture, DEFAULT_INDEXED_KEYS, Mixer, Role};
use narrowcast_codec::{FP8_BLOCK, Format};
use narrowcast_weights::KvScaleName::{Attention, Kernel, Projection};
use narrowcast_weights::{Convention, Model};
use serde_json::json;

use super::drafts;
use crate::Status::{self, Loads, Misreads, Refused};
use crate::judge::common::{
    ATTENTION_BIAS, DEEPSEEK_SETTINGS, DEEPSEEK_V4_SETTINGS, EPSILON, GEMMA_SETTINGS, GEMMA3_LAYERS, GEMMA4_SETTINGS,
    GLM4_ATTENTION, GRANITE_MULTIPLIERS, HEAD, HEAD_SIZE, LLAMA4_SETTINGS, NEMOTRON_MODULES, NEMOTRON_SETTINGS,
    QWEN3_5, QWEN3_NEXT, SHARED_INDEXERS, misnamed_kimi_tower, missing_indexer_key, missing_keys, missing_minimax_keys,
    missing_renormalization_key, missing_router_keys, query_growth, rotary_formats, wants_transposed_stacks,
};
use crate::outline::{Linear, Outline, Stacks};
use crate::rules::{DraftName, ExpertDivision, HeadRule, ModelClass, NeededKey, Renaming};
use crate::verdict::Finding;

const USUAL: ModelClass = ModelClass {
    reads_kv_scales: &[Attention, Projection],
    stack_problem: |_, _| Some((Refused, "its loader for this family takes these experts only one by one")),
    quantizes_vocabulary: HEAD,
    ..ModelClass::PLAIN
};

/// What the classes for Qwen's mixtures and for DeepSeek have in common.
const LARGE_MIXTURE: ModelClass = ModelClass {
    obeys_placement: true,
    holds_expert_copies: true,
    needs_an_expert_per_rank: true,
    prefers_tensorrt_experts: true,
    ..USUAL
};

const DEEPSEEK: ModelClass = ModelClass {
    reads_settings: &[EPSILON, DEEPSEEK_SETTINGS, &["rope_interleave"]],
    needed_keys: deepseek_keys,
    reads_kv_scales: &[Projection],
    stack_problem: deepseek_stack_problem,
    // It fuses only for the published number of experts.
    fuses_shared_expert: |experts| experts == 256,
    draft_name: DraftName::Decoder,
    ..LARGE_MIXTURE
};

/// Several classes are this one under another name, and so have no sliding window.
const LLAMA: ModelClass = ModelClass {
    reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS],
    convention_finding: drops_native_scales,
    takes_any_scale_inv: true,
    ..USUAL
};
/// Mistral has a window unless its config says otherwise, so the key is judged by a rule of its own.
const MISTRAL: ModelClass =
    ModelClass { reads_settings: &[EPSILON, HEAD_SIZE, &["sliding_window"]], config_finding: ignores_window, ..LLAMA };
const USUAL_EXPERT_NAMES: Renaming = &[(".w1", ".gate_proj"), (".w3", ".up_proj"), (".w2", ".down_proj")];
/// Its Llama names its layers as if there were no wrapper around them.
const MISTRAL3_MODULES: &[Renaming] =
    &[&[("language_model.model.", "model."), (".attention.o_proj", ".attention.proj")]];

const GEMMA: ModelClass = ModelClass {
    head: HeadRule::SkipsHead("its Gemma loaders skip lm_head, and this model has one of its own"),
    needs_bf16: true,
    ..USUAL
};
const GEMMA3: ModelClass = ModelClass {
    reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, GEMMA_SETTINGS, GEMMA3_LAYERS],
    has_sliding_pool_on_hopper: false,
    ..GEMMA
};
const TOWER_OUTPUT: &[Renaming] = &[&[(".self_attn.out_proj", ".self_attn.proj")]];

/// It loses the entries that start with the text model's prefix, and still matches the end of a name.
const WITHOUT_ROOT: &[Renaming] = &[&[("model.language_model.", "language_model.")]];
const QWEN3_VL_SETTINGS: &[&[&str]] = &[EPSILON, HEAD_SIZE, ATTENTION_BIAS];
const QWEN3_5_DENSE: ModelClass = ModelClass {
    reads_settings: &[EPSILON, HEAD_SIZE, QWEN3_NEXT, QWEN3_5],
    config_finding: irregular_layer_types,
    needed_keys: qwen3_5_keys,
    draft_finding: drafts::of_qwen3_5,
    quantizes_tower: false,
    ..USUAL
};
const QWEN3_5_MIXTURE: ModelClass = ModelClass {
    reads_settings: QWEN3_5_DENSE.reads_settings,
    config_finding: irregular_layer_types,
    needed_keys: qwen3_5_keys,
    draft_finding: drafts::of_qwen3_5,
    quantizes_tower: false,
    stack_problem: qwen3_5_stack_problem,
    ..LARGE_MIXTURE
};

const GEMMA4_EXPERTS: Renaming = &[(".experts.", ".moe.experts.")];
const GEMMA4: ModelClass = ModelClass {
    reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, GEMMA4_SETTINGS],
    convention_finding: |outline| skips_packed_experts(outline, "Gemma 4"),
    stack_problem: |outline, _| {
        let applies = outline.convention == Convention::NativeFp8 && !outline.has_unquantized_experts();
        applies.then_some((Misreads, "its Gemma 4 loader skips the scales of stacked experts in native FP8"))
    },
    names_written: &[GEMMA4_EXPERTS],
    names_read: &[GEMMA4_EXPERTS],
    also_quantizes: &[Role::PerLayerProjection, Role::PerLayerGate, Role::PerLayerOutput],
    ..GEMMA
};
const LLAMA4: ModelClass = ModelClass {
    reads_settings: &[EPSILON, HEAD_SIZE, LLAMA4_SETTINGS, &["attn_temperature_tuning"]],
    reads_kv_scales: &[],
    reorders_rotary_rows: true,
    ..USUAL
};
const DEEPSEEK_V4_MODULES: Renaming = &[
    ("layers.", "model.layers."),
    (".attn.", ".self_attn."),
    (".ffn.", ".mlp."),
    (".w1", ".gate_proj"),
    (".w3", ".up_proj"),
    (".w2", ".down_proj"),
];

pub(super) const CLASSES: &[ModelClass] = &[
    ModelClass { name: "LlamaForCausalLM", other_heads: &[SEQUENCE_LABELS], ..LLAMA },
    ModelClass { name: "MistralForCausalLM", other_heads: &[EMBEDDINGS], ..MISTRAL },
    ModelClass { name: "Ministral3ForCausalLM", needed_keys: query_growth_key, ..MISTRAL },
    ModelClass {
        name: "Mistral3ForConditionalGeneration",
        needed_keys: query_growth_key,
        names_written: MISTRAL3_MODULES,
        names_read: MISTRAL3_MODULES,
        ..MISTRAL
    },
    ModelClass { name: "Phi3ForCausalLM", reads_settings: &[EPSILON, HEAD_SIZE, &["partial_rotary_factor"]], ..LLAMA },
    ModelClass {
        name: "Qwen2ForCausalLM",
        other_heads: &[SEQUENCE_LABELS, REWARD],
        reads_settings: &[EPSILON, HEAD_SIZE],
        reads_kv_scales: &[Kernel],
        ..USUAL
    },
    ModelClass {
        name: "Qwen3ForCausalLM",
        other_heads: &[SEQUENCE_LABELS, EMBEDDINGS, REWARD],
        reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS],
        reads_kv_scales: &[],
        ..USUAL
    },
    ModelClass {
        name: "Qwen3MoeForCausalLM",
        reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, &["norm_topk_prob"]],
        head: HeadRule::AlwaysUntied,
        reads_kv_scales: &[],
        convention_finding: |outline| skips_packed_experts(outline, "Qwen3-MoE"),
        stack_problem: skips_stacks,
        ..LARGE_MIXTURE
    },
    ModelClass {
        name: "Qwen3NextForCausalLM",
        reads_settings: &[EPSILON, HEAD_SIZE, QWEN3_NEXT],
        head: HeadRule::AlwaysUntied,
        reads_kv_scales: &[Projection, Kernel],
        refuses_kv_scales: &[Attention],
        config_finding: |model| irregular_layer_types(model).or(scaling_in_rope_parameters(model)),
        convention_finding: cannot_find_packed_experts,
        fuses_shared_expert: |_| true,
        draft_name: DraftName::FirstLayer,
        draft_finding: drafts::of_qwen3_next,
        needed_keys: |model| {
            attention_interval_key(model)
                .into_iter()
                .chain(top_level_rotary_keys(model, &[ROTARY_BASE, ROTATED_SHARE]))
                .collect()
        },
        ..LARGE_MIXTURE
    },
    ModelClass {
        name: "Qwen3VLForConditionalGeneration",
        reads_settings: QWEN3_VL_SETTINGS,
        reads_kv_scales: &[],
        names_written: WITHOUT_ROOT,
        quantizes_tower: false,
        ..USUAL
    },
    ModelClass {
        name: "Qwen3VLMoeForConditionalGeneration",
        reads_settings: QWEN3_VL_SETTINGS,
        needed_keys: missing_renormalization_key,
        reads_kv_scales: &[],
        names_written: WITHOUT_ROOT,
        quantizes_tower: false,
        convention_finding: cannot_find_packed_experts,
        stack_problem: wants_transposed_stacks,
        ..LARGE_MIXTURE
    },
    ModelClass { name: "Qwen3_5ForCausalLM", quantizes_vocabulary: &[], ..QWEN3_5_DENSE },
    ModelClass { name: "Qwen3_5ForConditionalGeneration", ..QWEN3_5_DENSE },
    ModelClass { name: "Qwen3_5MoeForCausalLM", quantizes_vocabulary: &[], ..QWEN3_5_MIXTURE },
    ModelClass { name: "Qwen3_5MoeForConditionalGeneration", ..QWEN3_5_MIXTURE },
    // With a map of experts, the router of this class and of the next raises.
    ModelClass {
        name: "MixtralForCausalLM",
        reads_settings: &[EPSILON],
        applies_rotary_scaling: false,
        head: HeadRule::AlwaysUntied,
        reads_kv_scales: &[Kernel],
        refuses_kv_scales: &[Projection],
        convention_finding: cannot_find_packed_experts,
        stack_problem: skips_stacks,
        // It probes the first expert under the usual names, and leaves the root out of every name.
        names_written: &[USUAL_EXPERT_NAMES, &[("model.layers.", "layers.")]],
        names_read: &[&[
            ("model.layers.", "layers."),
            (".w1", ".gate_proj"),
            (".w3", ".up_proj"),
            (".w2", ".down_proj"),
        ]],
        quantizes_vocabulary: &[],
        ..USUAL
    },
    ModelClass {
        name: "GraniteMoeForCausalLM",
        reads_settings: &[EPSILON, GRANITE_MULTIPLIERS],
        applies_rotary_scaling: false,
        keeps_experts_packed: true,
        reads_kv_scales: &[Kernel],
        refuses_kv_scales: &[Projection],
        ..USUAL
    },
    ModelClass { name: "DeepseekV3ForCausalLM", ..DEEPSEEK },
    ModelClass { name: "DeepseekV32ForCausalLM", ..DEEPSEEK },
    ModelClass {
        name: "KimiK25ForConditionalGeneration",
        names_written: &[&[("language_model.model.", "model.")]],
        names_read: &[&[("language_model.model.", "model.")]],
        config_finding: misnamed_kimi_tower,
        needed_keys: kimi_keys,
        quantizes_tower: false,
        ..DEEPSEEK
    },
    ModelClass {
        name: "DeepseekV4ForCausalLM",
        reads_settings: &[EPSILON, HEAD_SIZE, DEEPSEEK_V4_SETTINGS],
        reads_kv_scales: &[],
        names_written: &[
            DEEPSEEK_V4_MODULES,
            &[("mtp.0.e_proj", "model.e_proj"), ("mtp.0.h_proj", "model.h_proj"), ("mtp.0.", "model.decoder.")],
        ],
        names_read: &[DEEPSEEK_V4_MODULES],
        config_finding: needs_published_v4_config,
        needed_keys: deepseek_v4_keys,
        convention_finding: |outline| grouped_output_finding(outline).or(skips_packed_latents(outline)),
        draft_finding: drafts::of_deepseek_v4,
        ..LARGE_MIXTURE
    },
    ModelClass {
        name: "GlmMoeDsaForCausalLM",
        reads_settings: &[EPSILON, DEEPSEEK_SETTINGS, SHARED_INDEXERS],
        needed_keys: |model| deepseek_keys(model).into_iter().chain(missing_indexer_key(model)).collect(),
        ..DEEPSEEK
    },
    ModelClass {
        name: "Glm4MoeForCausalLM",
        reads_settings: &[EPSILON, HEAD_SIZE, GLM4_ATTENTION, DEEPSEEK_SETTINGS],
        head: HeadRule::AlwaysUntied,
        reads_kv_scales: &[],
        convention_finding: |outline| skips_packed_experts(outline, "GLM-4.5"),
        stack_problem: skips_stacks,
        fuses_shared_expert: |_| true,
        draft_name: DraftName::Decoder,
        // Its router does not follow a map of experts.
        obeys_placement: false,
        holds_expert_copies: false,
        ..LARGE_MIXTURE
    },
    ModelClass {
        name: "MiniMaxM2ForCausalLM",
        reads_settings: &[EPSILON, HEAD_SIZE, &["rotary_dim"]],
        needed_keys: missing_minimax_keys,
        head: HeadRule::AlwaysUntied,
        convention_finding: |outline| skips_packed_experts(outline, "MiniMax"),
        stack_problem: skips_stacks,
        names_written: &[USUAL_EXPERT_NAMES],
        names_read: &[USUAL_EXPERT_NAMES],
        needs_an_expert_per_rank: true,
        quantizes_vocabulary: &[],
        ..USUAL
    },
    ModelClass {
        name: "Gemma2ForCausalLM",
        other_heads: &[SEQUENCE_LABELS],
        reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, GEMMA_SETTINGS, &["attn_logit_softcapping"]],
        applies_rotary_scaling: false,
        reads_kv_scales: &[Attention],
        refuses_kv_scales: &[Projection],
        needed_keys: activation_key,
        ..GEMMA
    },
    ModelClass { name: "Gemma3ForCausalLM", ..GEMMA3 },
    ModelClass {
        name: "Gemma3ForConditionalGeneration",
        names_written: TOWER_OUTPUT,
        names_read: TOWER_OUTPUT,
        ..GEMMA3
    },
    ModelClass { name: "Gemma4ForCausalLM", ..GEMMA4 },
    ModelClass { name: "Gemma4ForConditionalGeneration", renames_tower: true, ..GEMMA4 },
    ModelClass {
        name: "Llama4ForCausalLM",
        config_finding: |_| {
            Some(Finding::new(
                Misreads,
                "its class for Llama 4 without a tower has Llama's loader, which skips the experts",
            ))
        },
        stack_problem: |_, _| None,
        ..LLAMA4
    },
    ModelClass {
        name: "Llama4ForConditionalGeneration",
        convention_finding: |outline| reorders_without_scales(outline).or(cannot_find_packed_experts(outline)),
        stack_problem: wants_transposed_stacks,
        renames_tower: true,
        ..LLAMA4
    },
    ModelClass {
        name: "NemotronHForCausalLM",
        reads_settings: &[HEAD_SIZE, NEMOTRON_SETTINGS],
        convention_finding: |outline| skips_packed_experts(outline, "Nemotron").or(cuts_time_steps(outline)),
        needed_keys: mamba_groups_key,
        names_written: NEMOTRON_MODULES,
        names_read: &[&[("backbone.", "model.")]],
        ..USUAL
    },
    // Only its router follows a map of experts, so tokens would reach the wrong ones.
    ModelClass {
        name: "GptOssForCausalLM",
        reads_settings: &[EPSILON, HEAD_SIZE, ATTENTION_BIAS, &["sliding_window", "layer_types", "swiglu_limit"]],
        head: HeadRule::AlwaysUntied,
        expert_division: Some(ExpertDivision::EvenIfQuantized(
            "it cannot divide gpt-oss's unquantized experts among ranks",
        )),
        quantizes_vocabulary: &[],
        ..USUAL
    },
];

fn drops_native_scales(outline: &Outline) -> Option<Finding> {
    let reason = "its Llama loader drops every block scale of native FP8";
    (outline.convention == Convention::NativeFp8).then(|| Finding::new(Misreads, reason))
}

fn ignores_window(model: &Model) -> Option<Finding> {
    let family = model.family?;
    let positions = family.max_positions(model.config()).ok()?;
    let windows = family.sparsity(model.architecture.as_ref()?, model.config()).ok()?.windows;
    let window = windows.into_iter().flatten().find(|&window| window < positions)?;
    Some(Finding::new(Misreads, format!("its class does not follow the `sliding_window` of {window}")))
}

/// A block holds whole heads, so its rows may be reordered among themselves.
fn reorders_without_scales(outline: &Outline) -> Option<Finding> {
    let reason =
        "its Llama 4 loader reorders the rows of queries and keys only by their plain name, and never their scales";
    rotary_formats(outline).any(|format| format != Format::Fp8Block).then(|| Finding::new(Misreads, reason))
}

fn cuts_time_steps(outline: &Outline) -> Option<Finding> {
    let reason =
        "it takes Mamba's in_proj in FP8 blocks only if the heads fill whole blocks. Keep the role mamba-input";
    let is_cut = |linear: &Linear| {
        outline.convention != Convention::CompressedTensors
            && linear.role == Role::MambaInput
            && linear.format == Some(Format::Fp8Block)
            && !linear.rows.is_multiple_of(FP8_BLOCK)
    };
    outline.linears.iter().any(is_cut).then(|| Finding::new(Refused, reason))
}

/// With DeepGEMM it takes `wo_a` only in FP8. Without, it decodes that, and finds its scales only as `.scale`.
fn grouped_output_finding(outline: &Outline) -> Option<Finding> {
    if !matches!(outline.convention, Convention::DeepseekV4 { .. }) {
        let reason = "it may skip the scales of wo_a, unless they are named .scale";
        return outline.quantizes(Role::GroupedOutput).then(|| Finding::new(Misreads, reason));
    }
    let is_kept = |linear: &Linear| linear.role == Role::GroupedOutput && linear.format.is_none() && !linear.site.draft;
    outline
        .linears
        .iter()
        .any(is_kept)
        .then(|| Finding::new(Refused, "under quant_method fp8, it takes every wo_a only in FP8"))
}

fn skips_packed_latents(outline: &Outline) -> Option<Finding> {
    let mut latents = outline.linears.iter().filter(|linear| linear.role == Role::QueryLatent);
    let format = latents.find_map(|linear| linear.format.filter(|format| format.is_packed()))?;
    Some(Finding::new(
        Misreads,
        format!("its DeepSeek-V4 loader skips wq_a and wkv in {}", format.to_string().to_uppercase()),
    ))
}

fn needs_published_v4_config(model: &Model) -> Option<Finding> {
    let reason =
        "it reads this family's config only as it is published, and not as transformers saves it. Use the base model's";
    let is_saved_form = model.config().get("compress_ratios").is_none() || model.config().get("layer_types").is_some();
    is_saved_form.then(|| Finding::new(Refused, reason))
}

/// It reads this config with DeepSeek-V3's class, whose defaults are others.
fn deepseek_v4_keys(model: &Model) -> Vec<NeededKey> {
    let defaults = [
        ("scoring_func", json!("sqrtsoftplus")),
        ("topk_method", json!("noaux_tc")),
        ("routed_scaling_factor", json!(1.5)),
        ("swiglu_limit", json!(10.0)),
        ("num_hash_layers", json!(3)),
        ("num_experts_per_tok", json!(6)),
    ];
    let keys = defaults.map(|(key, value)| NeededKey { key, value, without_it: Misreads });
    if needs_published_v4_config(model).is_some() { Vec::new() } else { missing_keys(model, keys) }
}

fn kimi_keys(model: &Model) -> Vec<NeededKey> {
    let class =
        NeededKey { key: "text_config.architectures", value: json!(["DeepseekV3ForCausalLM"]), without_it: Refused };
    deepseek_keys(model).into_iter().chain(missing_keys(model, [class])).collect()
}

/// It builds Mamba with an older key, and takes a part of a larger matrix without a word.
fn mamba_groups_key(model: &Model) -> Vec<NeededKey> {
    const DEFAULT_GROUPS: u64 = 8;
    let groups = model.config().get("n_groups").filter(|groups| **groups != DEFAULT_GROUPS);
    missing_keys(
        model,
        groups.map(|groups| NeededKey { key: "mamba_n_groups", value: groups.clone(), without_it: Misreads }),
    )
}

fn has_packed_experts(outline: &Outline) -> bool {
    outline.convention == Convention::CompressedTensors && outline.experts_use(Format::Mxfp4)
}

fn skips_packed_experts(outline: &Outline, family: &str) -> Option<Finding> {
    let reason = format!("its {family} loader skips compressed-tensors MXFP4 experts and serves zeros");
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

fn qwen3_5_stack_problem(outline: &Outline, _: Stacks) -> Option<(Status, &'static str)> {
    let reason =
        "its Qwen3.5 loader skips the scales of stacked experts, and any expert that is stored by itself beside them";
    (!outline.has_unquantized_experts()).then_some((Misreads, reason))
}

/// `n`, if every `n`th layer has softmax attention and no other does.
fn attention_interval(model: &Architecture) -> Option<usize> {
    let is_linear: Vec<_> = model.mixers().map(|mixer| matches!(mixer, Mixer::DeltaNet(_))).collect();
    let interval = is_linear.iter().position(|linear| !linear).unwrap_or(is_linear.len()) + 1;
    let mut layers = is_linear.iter().enumerate();
    layers.all(|(layer, &linear)| linear != (layer + 1).is_multiple_of(interval)).then_some(interval)
}

fn irregular_layer_types(model: &Model) -> Option<Finding> {
    let reason = "it ignores layer_types, and these follow no full_attention_interval";
    attention_interval(model.architecture.as_ref()?).is_none().then(|| Finding::new(Refused, reason))
}

fn attention_interval_key(model: &Model) -> Option<NeededKey> {
    const DEFAULT_INTERVAL: usize = 4;
    let interval = attention_interval(model.architecture.as_ref()?)?;
    let key = "full_attention_interval";
    let stated = model.config().text_config().optional_size(key).ok().flatten();
    let without_it = if stated.unwrap_or(DEFAULT_INTERVAL) == interval { Loads } else { Refused };
    (stated != Some(interval)).then_some(NeededKey { key, value: interval.into(), without_it })
}

/// Its own config class for Qwen3-Next raises at this.
fn scaling_in_rope_parameters(model: &Model) -> Option<Finding> {
    let reason = "it takes this family's rotary scaling only as `rope_scaling`, and not in `rope_parameters`. Move it";
    let is_misplaced = model.config().rotary_scaling().is_some() && model.config().get("rope_scaling").is_none();
    is_misplaced.then(|| Finding::new(Refused, reason))
}

/// Keys that Qwen3-Next's config class reads only outside `rope_parameters`, where transformers saves them, and their defaults.
const ROTARY_BASE: (&str, f64) = ("rope_theta", 1e4);
const ROTATED_SHARE: (&str, f64) = ("partial_rotary_factor", 0.25);

fn qwen3_5_keys(model: &Model) -> Vec<NeededKey> {
    attention_interval_key(model).into_iter().chain(top_level_rotary_keys(model, &[ROTATED_SHARE])).collect()
}

fn top_level_rotary_keys(model: &Model, keys: &[(&'static str, f64)]) -> Vec<NeededKey> {
    let config = model.config().text_config();
    let needed = |(key, default): (&'static str, f64)| {
        let value = config.section("rope_parameters")?.get(key).filter(|value| value.as_f64() != Some(default))?;
        config.get(key).is_none().then(|| NeededKey { key, value: value.clone(), without_it: Misreads })
    };
    keys.iter().copied().filter_map(needed).collect()
}

fn deepseek_keys(model: &Model) -> Vec<NeededKey> {
    let mut keys = missing_router_keys(model, Refused);
    let mut defaults = vec![("moe_layer_freq", 1, Refused)];
    let mut mixers = model.architecture.iter().flat_map(|known| known.mixers());
    if let Some(indexer) = mixers.find_map(Mixer::indexer) {
        defaults.extend([
            ("index_n_heads", indexer.heads, Refused),
            ("index_head_dim", indexer.head_size, Refused),
            // It takes a model without this key to attend to every token.
            ("index_topk", DEFAULT_INDEXED_KEYS, Misreads),
        ]);
    }
    keys.extend(missing_keys(
        model,
        defaults.into_iter().map(|(key, value, without_it)| NeededKey { key, value: value.into(), without_it }),
    ));
    keys
}

/// Every class for Qwen3-VL renames these entries of an ignore list, and not the modules that they are for.
pub(super) fn lost_prefix(model: &Model) -> Option<&'static str> {
    model.config().class()?.starts_with("Qwen3VL").then_some("model.language_model.")
}

/// It takes the period of the queries' growth from outside the rotary settings, and has a default of its own.
fn query_growth_key(model: &Model) -> Vec<NeededKey> {
    const DEFAULT_PERIOD: usize = 16_384;
    let key = "original_max_position_embeddings";
    let growth = query_growth(model).filter(|growth| growth.period != DEFAULT_PERIOD);
    missing_keys(model, growth.map(|growth| NeededKey { key, value: growth.period.into(), without_it: Misreads }))
}

fn activation_key(model: &Model) -> Vec<NeededKey> {
    let value = model.config().text("hidden_activation").unwrap_or("gelu_pytorch_tanh").into();
    missing_keys(model, [NeededKey { key: "hidden_act", value, without_it: Refused }])
}
