"""Small models in which every setting of the forward pass shows, and their logits from transformers.

Weights come from a generator that `tests/cli/support/model.rs` repeats, so a fixture holds none.
"""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import oracle
import tiny
import torch
import transformers
from safetensors.torch import save_file

LENGTHS = (40, 7)
WINDOW = {"sliding_window": 11}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
DEEPSEEK = {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.2}, "n_routed_experts": 8}
SLIDING_FIRST = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
GEMMA = SLIDING_FIRST | {"query_pre_attn_scalar": 80}
GEMMA3_ROTARY = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 2e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
}
# One of the two sequences is longer than the trained length, and one is not.
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 32,
    "short_factor": [1 + pair / 32 for pair in range(48)],
    "long_factor": [2 + pair / 4 for pair in range(48)],
}
GRANITE = {"embedding_multiplier": 9.0, "attention_multiplier": 0.2, "residual_multiplier": 0.4, "logits_scaling": 1.5}
LLAMA4 = {"attention_chunk_size": 11, "no_rope_layer_interval": 2}
GEMMA4_SHARING = {
    "num_hidden_layers": 4,
    "layer_types": 2 * SLIDING_FIRST["layer_types"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
DEEPSEEK_V4 = {
    "head_dim": 128,
    "partial_rotary_factor": 0.25,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 12},
    "index_n_heads": 16,
    "index_topk": 5,
    "swiglu_limit": 1.5,
    "rope_parameters": YARN,
}

# A name, then its family and what differs from that family's tiny model.
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama31": ("llama", {"rope_parameters": LLAMA3}),
    "qwen2": ("qwen2", WINDOW | {"use_sliding_window": True, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": False, "mlp_only_layers": [0]}),
    "qwen3_next": ("qwen3_next", {}),
    "qwen3_vl": ("qwen3_vl", {"tie_word_embeddings": True}),
    "qwen3_vl_moe": ("qwen3_vl_moe", {"mlp_only_layers": [0]}),
    "qwen3_5_text": ("qwen3_5_text", {"linear_conv_kernel_dim": 3}),
    "qwen3_5": ("qwen3_5", {"linear_num_value_heads": 6, "tie_word_embeddings": True}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", {"num_experts_per_tok": 3}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "mistral": ("mistral", WINDOW),
    "ministral3": ("ministral3", WINDOW),
    "mistral3": ("mistral3", {"tie_word_embeddings": True}),
    "mistral3_small": ("mistral3_small", {}),
    "phi3": ("phi3", WINDOW | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32}),
    "mixtral": ("mixtral", WINDOW),
    "granitemoe": ("granitemoe", GRANITE | {"tie_word_embeddings": True}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "deepseek_v3_plain_query": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False, "n_shared_experts": 2}),
    "deepseek_v32": ("deepseek_v32", DEEPSEEK | {"index_n_heads": 16, "index_topk": 13}),
    "glm4_moe": ("glm4_moe", {"routed_scaling_factor": 1.5}),
    "glm_moe_dsa": ("glm_moe_dsa", {"index_n_heads": 16, "index_topk": 13}),
    "glm_moe_dsa_shared": ("glm_moe_dsa", {"index_n_heads": 16, "index_topk": 13, "index_topk_pattern": "FS"}),
    "minimax_m2": ("minimax_m2", {}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3_text": ("gemma3_text", GEMMA | {"rope_parameters": GEMMA3_ROTARY}),
    "gemma3": ("gemma3", {"text_config": tiny.COMMON | GEMMA}),
    "gemma4_text": ("gemma4_text", WINDOW | GEMMA4_SHARING | {"final_logit_softcapping": 3.0}),
    "gemma4": ("gemma4", WINDOW),
    "llama4_text": ("llama4_text", LLAMA4 | {"use_qk_norm": False, "num_experts_per_tok": 2}),
    "llama4": ("llama4", LLAMA4 | {"floor_scale": 8, "attn_scale": 0.5}),
    "kimi_k25": ("kimi_k25", DEEPSEEK),
    "deepseek_v4": ("deepseek_v4", WINDOW | DEEPSEEK_V4),
    "nemotron_h": ("nemotron_h", {"routed_scaling_factor": 1.5}),
    "gpt_oss": ("gpt_oss", WINDOW),
}


def noise(name: str, shape: list[int], centre: float, spread: float) -> torch.Tensor:
    """Triangular values from SplitMix64, seeded by the name."""
    if name.endswith("tid2eid"):
        return tiny.expert_table(shape)
    seed = 1
    for byte in name.encode():
        seed = (seed * 1_099_511_628_211 ^ byte) % 2**64
    state = np.uint64(seed) + np.arange(math.prod(shape), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    high, low = ((state >> np.uint64(shift)).astype(np.uint16).astype(np.float32) for shift in (48, 32))
    return torch.from_numpy(np.float32(centre) + (high - low) / 32768 * np.float32(spread)).bfloat16().reshape(shape)


def centre_and_spread(family: str, name: str, shape: list[int]) -> tuple[float, float]:
    """Keeps activations near 1, decay slow, and gpt-oss's clamp within reach."""
    if name.endswith(("A_log", "dt_bias")):
        return -1.5, 0.5
    if name.endswith("bias"):
        return 0.0, 0.25
    if family.startswith("gemma4") and name.endswith("k_norm.weight"):
        # Nothing else scales its scores.
        return 0.078125, 0.03125
    if len(shape) == 1:
        adds_one = family.startswith(("gemma2", "gemma3", "qwen3_next", "qwen3_5")) and "linear_attn" not in name
        return (0.0 if adds_one else 1.0), 0.375
    gains = {"gate_up_proj": 5, "down_proj": 0.125} if family == "gpt_oss" else {}
    gain = gains.get(name.rpartition(".")[2], 1.25)
    return 0.0, round(1024 * gain / math.sqrt(shape[-1])) / 1024


def save(case: str, folder: Path, *, published_names: bool = True) -> dict[str, Any]:
    """Writes the model, and gives what it can be made again from."""
    family, changes = CASES[case]
    tiny.write(tiny.build(family, changes), folder, published_names=published_names)
    shapes = {name: list(tensor.shape) for name, tensor in sorted(oracle.load(folder).items())}
    tensors = {name: (shape, *centre_and_spread(family, name, shape)) for name, shape in shapes.items()}
    weights = {name: noise(name, *recipe) for name, recipe in tensors.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return {"config": json.loads((folder / "config.json").read_text()), "tensors": tensors}


def logits(case: str, folder: Path, lengths: tuple[int, ...] = LENGTHS) -> oracle.Tensors:
    """The content of a logits file, on random tokens."""
    model_class = getattr(transformers, tiny.FAMILIES[CASES[case][0]][0])
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = model_class.from_pretrained(folder, dtype=torch.float32, **eager)
    torch.manual_seed(1)
    found = {}
    for number, length in enumerate(lengths):
        ids = found[f"input_ids.{number}"] = torch.randint(3, 127, (length,))
        with torch.no_grad():
            found[f"logits.{number}"] = model(input_ids=ids[None], use_cache=False).logits[0]
    return found
