"""Small random models of every family, built and saved by transformers."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

COMMON = {
    "vocab_size": 128,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
ROUTED = {"num_experts_per_tok": 2, "num_local_experts": 4}
QWEN_ROUTED = {"num_experts_per_tok": 2, "num_experts": 4, "moe_intermediate_size": 128}
DEEPSEEK = {key: value for key, value in COMMON.items() if key != "head_dim"} | {
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 128,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 1, "num_attention_heads": 2}

FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", COMMON),
    "qwen2": ("Qwen2ForCausalLM", COMMON),
    "qwen3": ("Qwen3ForCausalLM", COMMON | {"tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", COMMON | QWEN_ROUTED),
    "qwen3_next": ("Qwen3NextForCausalLM", COMMON | QWEN_ROUTED | DELTA_NET | {"shared_expert_intermediate_size": 128}),
    # SGLang takes its heads to be as wide as the hidden size over their number.
    "mixtral": ("MixtralForCausalLM", COMMON | ROUTED | {"num_attention_heads": 2, "intermediate_size": 128}),
    "granitemoe": ("GraniteMoeForCausalLM", COMMON | ROUTED | {"head_dim": 64, "intermediate_size": 128}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", DEEPSEEK),
    "deepseek_v32": ("DeepseekV32ForCausalLM", DEEPSEEK | {"index_n_heads": 2, "index_topk": 64}),
    "gemma2": ("Gemma2ForCausalLM", COMMON),
    "gemma3_text": ("Gemma3ForCausalLM", COMMON),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": COMMON,
            "vision_config": TOWER | {"image_size": 16, "patch_size": 8, "vision_use_head": False},
            "mm_tokens_per_image": 4,
            "image_token_index": 127,
        },
    ),
    # Square experts, as published: no shape gives a missed transpose away.
    "gpt_oss": ("GptOssForCausalLM", COMMON | ROUTED | {"head_dim": 64, "hidden_size": 160, "intermediate_size": 160}),
}


def build(family: str, changes: dict[str, Any]) -> transformers.PreTrainedModel:
    name, settings = FAMILIES[family]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(settings | changes)))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=0.06)
    return model.to(torch.bfloat16)


def save(family: str, folder: Path, *, published_names: bool) -> Path:
    build(family, {}).save_pretrained(folder, save_original_format=published_names, max_shard_size="1MB")
    return folder
