//! What several engines' modules say alike.

use narrowcast_arch::{QueryGrowth, Role, Rotary};
use narrowcast_codec::{Format, Group};
use narrowcast_weights::Model;

use crate::Status::{self, Caveat, Misreads, Refused};
use crate::outline::{Outline, Stacks};
use crate::rules::{Case, NeededKey, Renaming};
use crate::verdict::Finding;

pub(crate) const CONVERT_FOR_SGLANG: &str = "Convert with --engine sglang for the name that it reads";

/// vLLM and transformers both take the names of every version of transformers.
pub(crate) const GEMMA3_MULTIMODAL_NAMES: &[Renaming] = &[
    &[],
    &[("language_model.model.", "model.language_model."), ("vision_tower.", "model.vision_tower.")],
    &[("vision_tower.vision_model.", "model.vision_tower.")],
    &[("vision_tower.vision_model.", "vision_tower.")],
];

/// Likewise for Mistral 3.
pub(crate) const MISTRAL3_NAMES: &[Renaming] = &[&[], MISTRAL3_IN_MEMORY];
pub(crate) const MISTRAL3_IN_MEMORY: Renaming = &[
    ("language_model.model.", "model.language_model."),
    ("language_model.lm_head", "lm_head"),
    ("vision_tower.", "model.vision_tower."),
    ("multi_modal_projector.", "model.multi_modal_projector."),
];

// Settings that several classes read, for their `reads_settings`.
pub(crate) const EPSILON: &[&str] = &["rms_norm_eps"];
pub(crate) const HEAD_SIZE: &[&str] = &["head_dim"];
pub(crate) const ATTENTION_BIAS: &[&str] = &["attention_bias"];
pub(crate) const QWEN_WINDOWS: &[&str] = &["use_sliding_window", "sliding_window", "max_window_layers", "layer_types"];
pub(crate) const QWEN_DENSE_LAYERS: &[&str] = &["decoder_sparse_step", "mlp_only_layers"];
pub(crate) const QWEN3_NEXT: &[&str] = &[
    "layer_types",
    "full_attention_interval",
    "linear_num_key_heads",
    "linear_num_value_heads",
    "linear_key_head_dim",
    "linear_value_head_dim",
    "linear_conv_kernel_dim",
    "shared_expert_intermediate_size",
    "partial_rotary_factor",
    "norm_topk_prob",
];
/// What Qwen3.5 has beside those.
pub(crate) const QWEN3_5: &[&str] = &["mtp_num_hidden_layers"];
pub(crate) const GRANITE_MULTIPLIERS: &[&str] =
    &["attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"];
pub(crate) const DEEPSEEK_SETTINGS: &[&str] = &[
    "q_lora_rank",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
    "first_k_dense_replace",
    "moe_layer_freq",
    "n_shared_experts",
    "n_group",
    "topk_group",
    "norm_topk_prob",
    "routed_scaling_factor",
    "num_nextn_predict_layers",
    "index_n_heads",
    "index_head_dim",
    "index_topk",
];
pub(crate) const GLM4_ATTENTION: &[&str] = &["attention_bias", "use_qk_norm", "partial_rotary_factor"];
pub(crate) const SHARED_INDEXERS: &[&str] =
    &["indexer_types", "index_topk_pattern", "index_topk_freq", "index_skip_topk_offset"];
pub(crate) const GEMMA_SETTINGS: &[&str] = &["query_pre_attn_scalar", "sliding_window", "final_logit_softcapping"];
/// Both servers ask about three matrices of an expert, and vLLM has no name for the third.
pub(crate) const NEMOTRON_MODULES: &[Renaming] = &[
    &[("backbone.", "model.")],
    &[(".experts.0.up_proj", ".experts.0.gate_proj")],
    // vLLM asks about a third matrix, whose name is Python's `None`.
    &[(".experts.0.up_proj", ".experts.0.None")],
];
pub(crate) const GEMMA4_SETTINGS: &[&str] = &[
    "sliding_window",
    "layer_types",
    "final_logit_softcapping",
    "global_head_dim",
    "num_global_key_value_heads",
    "per_layer_config",
    "attention_k_eq_v",
    "num_kv_shared_layers",
    "use_double_wide_mlp",
    "enable_moe_block",
    "top_k_experts",
    "hidden_size_per_layer_input",
    "vocab_size_per_layer_input",
];
pub(crate) const LLAMA4_SETTINGS: &[&str] = &[
    "intermediate_size_mlp",
    "interleave_moe_layer_step",
    "attention_chunk_size",
    "use_qk_norm",
    "attn_scale",
    "floor_scale",
];
pub(crate) const DEEPSEEK_V4_SETTINGS: &[&str] = &[
    "q_lora_rank",
    "o_lora_rank",
    "o_groups",
    "qk_rope_head_dim",
    "partial_rotary_factor",
    "layer_types",
    "mlp_layer_types",
    "compress_ratios",
    "compress_rates",
    "compress_rope_theta",
    "num_hash_layers",
    "hc_mult",
    "hc_eps",
    "hc_sinkhorn_iters",
    "index_n_heads",
    "index_head_dim",
    "index_topk",
    "routed_scaling_factor",
    "swiglu_limit",
    "num_nextn_predict_layers",
];
pub(crate) const NEMOTRON_SETTINGS: &[&str] = &[
    "layer_norm_epsilon",
    "layers_block_type",
    "hybrid_override_pattern",
    "mamba_num_heads",
    "mamba_head_dim",
    "n_groups",
    "ssm_state_size",
    "conv_kernel",
    "use_conv_bias",
    "use_bias",
    "mlp_bias",
    "mamba_ssm_cache_dtype",
    "moe_latent_size",
    "moe_shared_expert_intermediate_size",
    "n_group",
    "topk_group",
    "norm_topk_prob",
    "routed_scaling_factor",
    "num_nextn_predict_layers",
    "mtp_layers_block_type",
    "mtp_hybrid_override_pattern",
    // The servers have no floor under a time step, and neither has the publisher's own code.
    "time_step_min",
];
pub(crate) const GEMMA3_LAYERS: &[&str] = &["layer_types", "sliding_window_pattern", "rope_local_base_freq"];

// For a class's `quantizes_vocabulary`.
pub(crate) const HEAD: &[Role] = &[Role::Head];
pub(crate) const HEAD_AND_EMBEDDING: &[Role] = &[Role::Head, Role::Embedding];

/// Both servers divide a head by the rows of the vocabulary, which the scales of blocks do not have.
pub(crate) fn head_in_blocks(format: Format) -> Option<Finding> {
    has_blocks(format).then(|| Finding::new(Refused, "it takes no head in FP8 blocks. Give lm-head fp8-channel"))
}

/// transformers does not save how DeepSeek's router scores, since it knows one way. The servers know others.
pub(crate) fn missing_router_keys(model: &Model, without_it: Status) -> Vec<NeededKey> {
    let keys = [("scoring_func", "sigmoid"), ("topk_method", "noaux_tc")];
    missing_keys(model, keys.map(|(key, value)| NeededKey { key, value: value.into(), without_it }))
}

/// Those of some keys that the config lacks.
pub(crate) fn missing_keys(model: &Model, keys: impl IntoIterator<Item = NeededKey>) -> Vec<NeededKey> {
    keys.into_iter()
        .filter(|needed| model.config().text_config().get(needed.key.trim_start_matches("text_config.")).is_none())
        .collect()
}

/// transformers knows only one indexer for GLM-5, and the servers take DeepSeek's unless they are told.
pub(crate) fn missing_indexer_key(model: &Model) -> Vec<NeededKey> {
    missing_keys(model, [NeededKey { key: "indexer_rope_interleave", value: true.into(), without_it: Misreads }])
}

/// transformers takes all of these for granted in MiniMax-M2.
pub(crate) fn missing_minimax_keys(model: &Model) -> Vec<NeededKey> {
    let Some(rotary) = first_rotary(model) else { return Vec::new() };
    missing_keys(
        model,
        [
            NeededKey { key: "scoring_func", value: "sigmoid".into(), without_it: Refused },
            NeededKey { key: "use_routing_bias", value: true.into(), without_it: Misreads },
            NeededKey { key: "use_qk_norm", value: true.into(), without_it: Misreads },
            NeededKey { key: "rotary_dim", value: (2 * rotary.frequencies.len()).into(), without_it: Misreads },
        ],
    )
}

fn first_rotary(model: &Model) -> Option<Rotary> {
    let (settings, _) = model.family?.forward_settings(model.architecture.as_ref()?, model.config()).ok()?;
    Some(settings.attention.into_iter().flatten().next()?.rotary)
}

/// How Ministral 3's queries grow with their position, if they do.
pub(crate) fn query_growth(model: &Model) -> Option<QueryGrowth> {
    first_rotary(model)?.query_growth
}

/// Both servers turn every stack of Qwen3-VL's, whatever its shape.
pub(crate) fn wants_transposed_stacks(_: &Outline, stacks: Stacks) -> Option<(Status, &'static str)> {
    (!stacks.are_transposed).then_some((Refused, "it takes this family's stacks only with their matrices as [in, out]"))
}

/// transformers does not save this for Qwen3-VL, since it always renormalizes.
pub(crate) fn missing_renormalization_key(model: &Model) -> Vec<NeededKey> {
    missing_keys(model, [NeededKey { key: "norm_topk_prob", value: true.into(), without_it: Refused }])
}

pub(crate) fn only_sglang_reads() -> Finding {
    Finding::new(Refused, "the MXFP4 experts are stored in a way that only SGLang reads")
}

/// What follows where a server skips the KV-cache scales.
pub(crate) fn skipped_kv_scales(case: Case, advice: &str) -> Finding {
    if case.outline.convention.declares_kv_cache() {
        let reason = "it switches to the FP8 KV cache that the config declares, and skips its scales";
        Finding::new(Misreads, format!("{reason}. {advice}"))
    } else {
        Finding::new(Caveat, format!("it skips the KV-cache scales, and an FP8 cache would use 1. {advice}"))
    }
}

/// Whether a format's scales are each shared by a fixed number of rows above one.
pub(crate) fn has_blocks(format: Format) -> bool {
    matches!(format.spec().group, Group::Block([rows, _]) if rows > 1)
}

/// The formats of its quantized queries and keys.
pub(crate) fn rotary_formats(outline: &Outline) -> impl Iterator<Item = Format> {
    outline
        .linears
        .iter()
        .filter(|linear| matches!(linear.role, Role::Query | Role::Key))
        .filter_map(|linear| linear.format)
}

/// transformers has three matrices for the queries, keys and values of Kimi's tower, in another order of rows.
pub(crate) fn misnamed_kimi_tower(model: &Model) -> Option<Finding> {
    let reason = "its tower has transformers' own names. Save it with save_original_format=True";
    let is_such = model.weights.iter().any(|weight| weight.spec.name.starts_with("vision_tower.layers."));
    is_such.then(|| Finding::new(Refused, reason))
}
