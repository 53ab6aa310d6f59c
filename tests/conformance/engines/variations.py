"""For each family, changes to its tiny config that make another model in transformers."""

from typing import Any

Changes = dict[str, Any]

SLIDING = ["sliding_attention"] * 2


def rotary(**settings: object) -> Changes:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 10000.0} | settings}


COMMON: dict[str, Changes] = {
    "rms_norm_eps": {"rms_norm_eps": 1e-3},
    "rope_theta": rotary(rope_theta=777.0),
    "rope_scaling": rotary(rope_type="yarn", factor=4.0, original_max_position_embeddings=64),
}
BIAS: dict[str, Changes] = {"attention_bias": {"attention_bias": True}}
HEAD: dict[str, Changes] = {"head_dim": {"head_dim": 256}}
GELU: dict[str, Changes] = {"hidden_act": {"hidden_act": "gelu_pytorch_tanh"}}
TOP_K: dict[str, Changes] = {"num_experts_per_tok": {"num_experts_per_tok": 1}}
QWEN_WINDOW: Changes = {"use_sliding_window": True, "sliding_window": 16}
QWEN_LAYERS: dict[str, Changes] = {
    "mlp_only_layers": {"mlp_only_layers": [0]},
    "decoder_sparse_step": {"decoder_sparse_step": 2},
}
QWEN_DENSE: dict[str, Changes] = {"layer_types": QWEN_WINDOW | {"layer_types": SLIDING}}
DEEPSEEK: dict[str, Changes] = {
    "norm_topk_prob": {"norm_topk_prob": False},
    "routed_scaling_factor": {"routed_scaling_factor": 1.5},
    "topk_group": {"topk_group": 2},
    "n_shared_experts": {"n_shared_experts": 2},
    "first_k_dense_replace": {"first_k_dense_replace": 0, "mlp_layer_types": None},
    "mlp_layer_types": {"mlp_layer_types": ["sparse", "dense"]},
}
GEMMA: dict[str, Changes] = {
    "hidden_activation": {"hidden_activation": "silu"},
    "query_pre_attn_scalar": {"query_pre_attn_scalar": 64},
    "sliding_window": {"sliding_window": 16},
    "layer_types": {"layer_types": ["full_attention", "sliding_attention"]},
    "final_logit_softcapping": {"final_logit_softcapping": 10.0},
}


def gemma3_rotary(sliding_theta: float = 1e4, **full: object) -> Changes:
    sections = {
        "full_attention": {"rope_type": "default", "rope_theta": 1e6} | full,
        "sliding_attention": {"rope_type": "default", "rope_theta": sliding_theta},
    }
    return {"rope_parameters": sections}


GEMMA3: dict[str, Changes] = GEMMA | {
    "rope_theta": gemma3_rotary(rope_theta=777.0),
    "rope_scaling": gemma3_rotary(rope_type="linear", factor=8.0),
    "rope_local_base_freq": gemma3_rotary(sliding_theta=777.0),
}
# These keep the other rotary settings, such as sections that must add up to a head's pairs.
KEEPING_ROTARY: dict[str, Changes] = COMMON | {
    "rope_theta": {"rope_parameters": {"rope_theta": 777.0}},
    "rope_scaling": {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
}
QWEN3_5: dict[str, Changes] = KEEPING_ROTARY | BIAS | GELU | {"linear_conv_kernel_dim": {"linear_conv_kernel_dim": 3}}
WINDOW: dict[str, Changes] = {"sliding_window": {"sliding_window": 16}}
MINISTRAL3: dict[str, Changes] = (
    {"rms_norm_eps": COMMON["rms_norm_eps"], "rope_theta": KEEPING_ROTARY["rope_theta"]} | HEAD | GELU | WINDOW
)
LONG_ROPE: Changes = {"original_max_position_embeddings": 64} | rotary(
    rope_type="longrope", short_factor=[2.0] * 64, long_factor=[4.0] * 64, original_max_position_embeddings=64
)
GLM_ROUTING = ("norm_topk_prob", "routed_scaling_factor", "n_shared_experts")
GLM: dict[str, Changes] = COMMON | GELU | TOP_K | {key: DEEPSEEK[key] for key in GLM_ROUTING}
GLM4: dict[str, Changes] = {
    "rope_theta": KEEPING_ROTARY["rope_theta"],
    "attention_bias": {"attention_bias": False},
    "use_qk_norm": {"use_qk_norm": False},
    "first_k_dense_replace": {"first_k_dense_replace": 0},
}
GLM5: dict[str, Changes] = {"index_topk": {"index_topk": 128}, "indexer_types": {"indexer_types": ["full", "full"]}}
GEMMA4: dict[str, Changes] = BIAS | {
    key: (COMMON | GEMMA)[key] for key in ("rms_norm_eps", "sliding_window", "final_logit_softcapping")
}


def each_of(**settings: object) -> dict[str, Changes]:
    return {key: {key: value} for key, value in settings.items()}


LLAMA4 = each_of(
    num_experts_per_tok=2, use_qk_norm=False, attn_temperature_tuning=False, attn_scale=0.3, floor_scale=16
) | {
    "no_rope_layers": {"no_rope_layers": [0, 1, 1, 1]},
    "moe_layers": {"moe_layers": [0, 2]},
}
DEEPSEEK_V4 = each_of(
    rms_norm_eps=1e-3,
    rope_theta=777.0,
    compress_rope_theta=777.0,
    sliding_window=64,
    hc_eps=1e-3,
    hc_sinkhorn_iters=5,
    swiglu_limit=3.0,
    routed_scaling_factor=2.0,
    index_topk=1024,
    num_hash_layers=2,
)
NEMOTRON = each_of(
    layer_norm_epsilon=1e-3,
    routed_scaling_factor=2.0,
    norm_topk_prob=False,
    conv_kernel=3,
    use_conv_bias=False,
    use_bias=True,
    mlp_bias=True,
    ssm_state_size=128,
)
GRANITE_MULTIPLIERS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")

# What the variations start from, where the tiny config would hide one of them.
BASES: dict[str, Changes] = {
    "deepseek_v4": {"compress_ratios": [4, 0, 0]},
    "llama4": rotary()
    | {"layer_types": None, "num_hidden_layers": 4, "moe_layers": [1, 3], "no_rope_layers": [1, 1, 1, 0]},
    "gemma2": rotary() | {"sliding_window": 32},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "gemma3": {"layer_types": ["sliding_attention", "full_attention"]},
    **{family: rotary() for family in ("llama", "qwen2", "qwen3", "qwen3_moe", "mixtral", "granitemoe")},
}

VARIATIONS: dict[str, dict[str, Changes]] = {
    "llama": COMMON | BIAS | HEAD | GELU | {"mlp_bias": {"mlp_bias": True}},
    "qwen2": COMMON | HEAD | GELU | QWEN_DENSE,
    "qwen3": COMMON | BIAS | HEAD | GELU | QWEN_DENSE,
    "qwen3_moe": COMMON
    | BIAS
    | HEAD
    | GELU
    | TOP_K
    | QWEN_LAYERS
    | {"norm_topk_prob": {"norm_topk_prob": True}, "use_sliding_window": QWEN_WINDOW},
    "qwen3_next": COMMON
    | {"rope_theta": {"rope_parameters": {"rope_theta": 777.0}}}
    | BIAS
    | HEAD
    | GELU
    | TOP_K
    | QWEN_LAYERS
    | {"norm_topk_prob": {"norm_topk_prob": False}},
    "qwen3_vl": KEEPING_ROTARY | BIAS | GELU,
    "qwen3_vl_moe": KEEPING_ROTARY | BIAS | GELU | TOP_K | {"mlp_only_layers": {"mlp_only_layers": [0]}},
    "qwen3_5_text": QWEN3_5,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe_text": QWEN3_5 | TOP_K,
    "qwen3_5_moe": QWEN3_5 | TOP_K,
    "mistral": COMMON | HEAD | GELU | WINDOW,
    "ministral3": MINISTRAL3,
    "mistral3": MINISTRAL3,
    "mistral3_small": COMMON | HEAD | GELU | WINDOW,
    "phi3": {key: COMMON[key] for key in ("rms_norm_eps", "rope_theta")}
    | GELU
    | WINDOW
    | {"partial_rotary_factor": rotary(partial_rotary_factor=0.5), "longrope": LONG_ROPE},
    "mixtral": COMMON | HEAD | GELU | TOP_K | {"sliding_window": {"sliding_window": 16}},
    "granitemoe": COMMON | BIAS | HEAD | GELU | TOP_K | {key: {key: 0.5} for key in GRANITE_MULTIPLIERS},
    "deepseek_v3": COMMON | BIAS | GELU | TOP_K | DEEPSEEK | {"rope_interleave": {"rope_interleave": False}},
    "deepseek_v32": COMMON | BIAS | GELU | TOP_K | DEEPSEEK | {"index_topk": {"index_topk": 128}},
    "glm4_moe": GLM | HEAD | GLM4,
    "glm_moe_dsa": GLM | GLM5,
    "minimax_m2": KEEPING_ROTARY | GELU | TOP_K,
    "gemma2": COMMON | BIAS | HEAD | GEMMA | {"attn_logit_softcapping": {"attn_logit_softcapping": 10.0}},
    "gemma3_text": COMMON | BIAS | HEAD | GEMMA3,
    "gemma3": {key: value for key, value in (COMMON | BIAS | HEAD | GEMMA3).items() if "softcapping" not in key},
    "gemma4_text": GEMMA4
    | {
        "num_kv_shared_layers": {
            "num_kv_shared_layers": 1,
            "layer_types": 2 * ["full_attention"],
            "per_layer_config": {},
        }
    },
    "gemma4": GEMMA4 | {"top_k_experts": {"top_k_experts": 1}},
    "llama4": COMMON | BIAS | GELU | LLAMA4,
    "kimi_k25": COMMON | BIAS | GELU | TOP_K | DEEPSEEK,
    "deepseek_v4": TOP_K | DEEPSEEK_V4,
    "nemotron_h": TOP_K | NEMOTRON,
    "gpt_oss": COMMON
    | TOP_K
    | {
        "rope_theta": {"rope_parameters": {"rope_theta": 777.0}},
        "rope_scaling": {"rope_parameters": {"factor": 4.0}},
        "attention_bias": {"attention_bias": False},
        "head_dim": {"head_dim": 128},
        "sliding_window": {"sliding_window": 16},
        "layer_types": {"layer_types": ["full_attention", "sliding_attention"]},
        "swiglu_limit": {"swiglu_limit": 3.0},
    },
}


def varied(config: dict[str, Any], changes: Changes) -> dict[str, Any]:
    """A config with its text model changed. Changes to part of the rotary settings keep the rest."""
    if "text_config" in config:
        return config | {"text_config": varied(config["text_config"], changes)}
    rotary_changes = changes.get("rope_parameters", {})
    if set(rotary_changes) & {"rope_theta", "factor"} and not {"rope_type", "rope_theta"} <= set(rotary_changes):
        changes = changes | {"rope_parameters": config["rope_parameters"] | rotary_changes}
    return config | changes
