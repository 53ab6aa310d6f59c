"""Small random models of every family, built and saved by transformers."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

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
GLM_ROUTED = {"moe_intermediate_size": 128, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "full_attention_interval": 2}
TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 80, "num_heads": 4, "patch_size": 2}
QWEN_ROTARY = {"rope_type": "default", "rope_theta": 1e5, "mrope_interleaved": True}
QWEN3_VL = COMMON | {"rope_parameters": QWEN_ROTARY | {"mrope_section": [24, 20, 20]}}
QWEN3_5 = COMMON | DELTA_NET | {"rope_parameters": QWEN_ROTARY | {"mrope_section": [6, 5, 5]}}
QWEN3_5_ROUTED = QWEN3_5 | QWEN_ROUTED | {"shared_expert_intermediate_size": 128}
MISTRAL = COMMON | {"sliding_window": None}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
MINISTRAL3 = COMMON | {"rope_parameters": YARN | {"original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3}}
PIXTRAL = {"model_type": "pixtral", "hidden_size": 64, "image_size": 16, "patch_size": 8}
# Its config class takes a head to be as wide as the hidden size over their number.
PHI3 = {key: value for key, value in COMMON.items() if key != "head_dim"} | {
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "original_max_position_embeddings": 256,
}

GEMMA4 = COMMON | {"global_head_dim": 256, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4_SMALL = GEMMA4 | {"hidden_size_per_layer_input": 128, "vocab_size_per_layer_input": 128}
GEMMA4_ROUTED = GEMMA4 | {
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 128,
}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 2, "head_dim": 24, "patch_size": 4, "position_embedding_size": 16}
LLAMA4 = COMMON | {
    "hidden_size": 384,
    "intermediate_size": 128,
    "intermediate_size_mlp": 256,
    "num_local_experts": 4,
    "interleave_moe_layer_step": 2,
    "attention_chunk_size": 64,
}
LLAMA4_TOWER = TOWER | {"intermediate_size": 192, "image_size": 28, "patch_size": 14}
LLAMA4_PROJECTOR = dict.fromkeys(("projector_input_dim", "projector_output_dim", "vision_output_dim"), 64)
# The servers read the tower's sizes under the second names, as it is published.
MOON_VIT = TOWER | {f"vt_{key}": size for key, size in TOWER.items()} | {"mm_hidden_size": 48, "text_hidden_size": 256}
MOON_VIT |= {f"{prefix}pos_emb_{side}": 4 for prefix in ("", "init_") for side in ("height", "width")}
DEEPSEEK_V4 = {key: value for key, value in COMMON.items() if key != "intermediate_size"} | {
    "num_key_value_heads": 1,
    "head_dim": 512,
    "q_lora_rank": 128,
    "o_groups": 2,
    "o_lora_rank": 128,
    "moe_intermediate_size": 256,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "index_n_heads": 2,
    "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["hash_moe", "moe"],
}
NEMOTRON = (
    {key: value for key, value in COMMON.items() if key != "num_hidden_layers"}
    | GLM_ROUTED
    | {
        "layers_block_type": ["mamba", "moe", "attention", "mlp"],
        "mamba_num_heads": 8,
        "mamba_head_dim": 32,
        "n_groups": 2,
        "ssm_state_size": 64,
        "moe_latent_size": 128,
        "moe_shared_expert_intermediate_size": 256,
    }
)


def beside_pixtral(text: dict[str, Any], model_type: str) -> dict[str, Any]:
    text_config = text | {"model_type": model_type}
    return {"text_config": text_config, "vision_config": TOWER | PIXTRAL, "tie_word_embeddings": False}


def beside_qwen_tower(text: dict[str, Any], deepstack: list[int]) -> dict[str, Any]:
    sizes = {"out_hidden_size": text["hidden_size"], "num_position_embeddings": 16}
    tokens = {"vision_start_token_id": 124, "vision_end_token_id": 125, "image_token_id": 126, "video_token_id": 127}
    return {"text_config": text, "vision_config": QWEN_TOWER | sizes | {"deepstack_visual_indexes": deepstack}} | tokens


FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", COMMON),
    "qwen2": ("Qwen2ForCausalLM", COMMON),
    "qwen3": ("Qwen3ForCausalLM", COMMON | {"tie_word_embeddings": True}),
    "qwen3_moe": ("Qwen3MoeForCausalLM", COMMON | QWEN_ROUTED),
    "qwen3_next": ("Qwen3NextForCausalLM", COMMON | QWEN_ROUTED | DELTA_NET | {"shared_expert_intermediate_size": 128}),
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", beside_qwen_tower(QWEN3_VL, [0])),
    # transformers cannot tell which way a square stack lies.
    "qwen3_vl_moe": (
        "Qwen3VLMoeForConditionalGeneration",
        beside_qwen_tower(QWEN3_VL | QWEN_ROUTED | {"hidden_size": 384}, [0]),
    ),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", QWEN3_5),
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", beside_qwen_tower(QWEN3_5, [])),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", QWEN3_5_ROUTED),
    "qwen3_5_moe": ("Qwen3_5MoeForConditionalGeneration", beside_qwen_tower(QWEN3_5_ROUTED, [])),
    "mistral": ("MistralForCausalLM", MISTRAL),
    "ministral3": ("Ministral3ForCausalLM", MINISTRAL3),
    "mistral3": ("Mistral3ForConditionalGeneration", beside_pixtral(MINISTRAL3, "ministral3")),
    "mistral3_small": ("Mistral3ForConditionalGeneration", beside_pixtral(MISTRAL, "mistral")),
    "phi3": ("Phi3ForCausalLM", PHI3),
    # SGLang takes its heads to be as wide as the hidden size over their number.
    "mixtral": ("MixtralForCausalLM", COMMON | ROUTED | {"num_attention_heads": 2, "intermediate_size": 128}),
    "granitemoe": ("GraniteMoeForCausalLM", COMMON | ROUTED | {"head_dim": 64, "intermediate_size": 128}),
    "deepseek_v3": ("DeepseekV3ForCausalLM", DEEPSEEK),
    "deepseek_v32": ("DeepseekV32ForCausalLM", DEEPSEEK | {"index_n_heads": 2, "index_topk": 64}),
    "glm4_moe": ("Glm4MoeForCausalLM", COMMON | GLM_ROUTED | {"attention_bias": True, "use_qk_norm": True}),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", DEEPSEEK | GLM_ROUTED | {"index_n_heads": 2, "index_topk": 64}),
    "minimax_m2": ("MiniMaxM2ForCausalLM", COMMON | ROUTED | {"intermediate_size": 128, "rotary_dim": 64}),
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
    "gemma4_text": ("Gemma4ForCausalLM", GEMMA4_SMALL),
    "gemma4": ("Gemma4ForConditionalGeneration", {"text_config": GEMMA4_ROUTED, "vision_config": GEMMA4_TOWER}),
    "llama4_text": ("Llama4ForCausalLM", LLAMA4),
    "llama4": (
        "Llama4ForConditionalGeneration",
        {"text_config": LLAMA4, "vision_config": LLAMA4_TOWER | LLAMA4_PROJECTOR},
    ),
    "kimi_k25": (
        "Kimi_K25ForConditionalGeneration",
        {
            "text_config": DEEPSEEK | {"model_type": "deepseek_v3", "num_nextn_predict_layers": 0},
            "vision_config": MOON_VIT,
        }
        | {"projection_hidden_size": 48, "tie_word_embeddings": False},
    ),
    "deepseek_v4": ("DeepseekV4ForCausalLM", DEEPSEEK_V4),
    "nemotron_h": ("NemotronHForCausalLM", NEMOTRON),
    # Square experts, as published: no shape gives a missed transpose away.
    "gpt_oss": ("GptOssForCausalLM", COMMON | ROUTED | {"head_dim": 64, "hidden_size": 160, "intermediate_size": 160}),
}


# Where transformers' "original format" is not the published one.
MISSED_RENAMINGS = {
    "kimi_k25": {r"model\.blocks": "model.layers", r"encoder\.patch_embed": "patch_embed", r"^model\.": ""},
    "deepseek_v4": {
        r"^model\.": "",
        "embed_tokens": "embed",
        r"hc_head\.hc_": "hc_head_",
        r"attn\.norm": "attn.kv_norm",
    },
}


def expert_table(shape: list[int]) -> torch.Tensor:
    """DeepSeek-V4's experts for each token id: neighbours among four."""
    return (torch.arange(shape[0])[:, None] + torch.arange(shape[1])) % 4


def build(family: str, changes: dict[str, Any]) -> transformers.PreTrainedModel:
    name, settings = FAMILIES[family]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    if "text_config" in settings and "text_config" not in changes:
        tie = {key: value for key, value in changes.items() if key == "tie_word_embeddings"}
        changes = tie | {"text_config": settings["text_config"] | changes}
    model = model_class(model_class.config_class(**copy.deepcopy(settings | changes)))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=0.06)
        for name, buffer in model.named_buffers():
            if name.endswith("tid2eid"):
                buffer.copy_(expert_table(list(buffer.shape)))
    return model.to(torch.bfloat16)


def as_published(family: str, name: str) -> str:
    for pattern, replacement in MISSED_RENAMINGS.get(family, {}).items():
        name = re.sub(pattern, replacement, name)
    return name


def write(model: transformers.PreTrainedModel, folder: Path, *, published_names: bool, shard_size: str = "1GB") -> Path:
    """Saves a model as its family is published, or else in the other form that transformers writes."""
    family = model.config.model_type
    # Qwen3.5 is published as transformers holds it, and its "original format" is another.
    is_original = published_names != family.startswith("qwen3_5")
    model.save_pretrained(folder, save_original_format=is_original, max_shard_size=shard_size)
    if published_names and family in ("qwen3_vl_moe", *MISSED_RENAMINGS):
        for shard in folder.glob("*.safetensors"):
            stored = {as_published(family, name): tensor for name, tensor in load_file(shard).items()}
            if family == "qwen3_vl_moe":
                stored |= {name: model.state_dict()[name].mT.contiguous() for name in stored if ".experts." in name}
            save_file(stored, shard, {"format": "pt"})
        for index in folder.glob("*.index.json"):
            content = json.loads(index.read_text())
            content["weight_map"] = {as_published(family, name): file for name, file in content["weight_map"].items()}
            index.write_text(json.dumps(content))
    return folder


def save(family: str, folder: Path, *, published_names: bool) -> Path:
    return write(build(family, {}), folder, published_names=published_names, shard_size="1MB")
