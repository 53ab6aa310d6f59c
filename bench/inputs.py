"""The models that the benchmark converts."""

import json
import math
import struct
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.torch import save_file

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHARDS_PER_COPY = 4
LORA_RANK = 16


def write_model_files(folder: Path, config: dict[str, object], weight_map: dict[str, str]) -> None:
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(config))


def granite_as_mixtral(folder: Path, copies: int) -> None:
    """Granite's trained weights under Mixtral's names, which the peer reads too. For timing only: it drops
    Granite's multipliers, and repeats the layers `copies` times."""
    config = json.loads(Path(hf_hub_download(GRANITE, "config.json")).read_text())
    granite = safe_open(hf_hub_download(GRANITE, "model.safetensors"), "pt")
    names, depth = granite.keys(), config["num_hidden_layers"]
    per_shard = depth // SHARDS_PER_COPY
    weight_map: dict[str, str] = {}
    for shard in range(copies * SHARDS_PER_COPY):
        tensors = {name: granite.get_tensor(name) for name in names if shard == 0 and ".layers." not in name}
        if shard == 0:
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
        for layer in range(shard * per_shard, (shard + 1) * per_shard):
            origin = f"model.layers.{layer % depth}."
            for name in (name for name in names if name.startswith(origin)):
                tensor, target = granite.get_tensor(name), name.replace(origin, f"model.layers.{layer}.")
                block, _, stack = target.removesuffix(".weight").rpartition(".")
                parts = {"input_linear": ["w1", "w3"], "output_linear": ["w2"]}.get(stack)
                if parts is None:
                    tensors[target.replace("router.layer", "gate")] = tensor
                    continue
                for index, matrix in enumerate(tensor.flatten(0, 1).chunk(len(tensor) * len(parts))):
                    tensors[f"{block}.experts.{index // len(parts)}.{parts[index % len(parts)]}.weight"] = matrix
        file = f"model-{shard + 1:05}-of-{copies * SHARDS_PER_COPY:05}.safetensors"
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, file)
    mixtral = {"architectures": ["MixtralForCausalLM"], "model_type": "mixtral", "tie_word_embeddings": False}
    config = {key: value for key, value in config.items() if not key.endswith(("_multiplier", "_scaling"))}
    write_model_files(folder, config | mixtral | {"num_hidden_layers": depth * copies}, weight_map)


def lora_for(model: Path, folder: Path) -> None:
    """A random adapter on every matrix of a model's layers, each expert's included."""
    torch.manual_seed(0)
    factors = {}
    for file in sorted(model.glob("*.safetensors")):
        shard = safe_open(file, "pt")
        for name in sorted(shard.keys()):
            shape = shard.get_slice(name).get_shape()
            if ".layers." in name and len(shape) == 2:
                module = "base_model.model." + name.removesuffix(".weight")
                factors[f"{module}.lora_A.weight"] = 0.01 * torch.randn(LORA_RANK, shape[1])
                factors[f"{module}.lora_B.weight"] = 0.01 * torch.randn(shape[0], LORA_RANK)
    save_file(factors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": LORA_RANK, "lora_alpha": 32}))


def kimi_layer(layer: int) -> Iterator[tuple[str, str, list[int]]]:
    hidden = 7168
    linears = {
        "self_attn.q_a_proj": [1536, hidden],
        "self_attn.q_b_proj": [64 * 192, 1536],
        "self_attn.kv_a_proj_with_mqa": [576, hidden],
        "self_attn.kv_b_proj": [64 * 256, 512],
        "self_attn.o_proj": [hidden, 64 * 128],
    }
    experts = ["mlp.shared_experts", *(f"mlp.experts.{expert}" for expert in range(384))]
    for module, width in [("mlp", 18432)] if layer == 0 else [(expert, 2048) for expert in experts]:
        linears |= {f"{module}.{part}_proj": [width, hidden] for part in ("gate", "up")}
        linears[f"{module}.down_proj"] = [hidden, width]
    for module, shape in linears.items():
        yield f"{module}.weight", "F8_E4M3", shape
        yield f"{module}.weight_scale_inv", "F32", [math.ceil(side / 128) for side in shape]
    for norm, size in [("input", hidden), ("post_attention", hidden), ("self_attn.q_a", 1536), ("self_attn.kv_a", 512)]:
        yield f"{norm}_layernorm.weight", "BF16", [size]
    yield "self_attn.rotary_emb.inv_freq", "BF16", [56]
    if layer > 0:
        yield "mlp.gate.weight", "BF16", [384, hidden]
        yield "mlp.gate.e_score_correction_bias", "F32", [384]


def hollow_kimi(folder: Path) -> None:
    """Kimi K2's 139,644 tensors as real headers on sparse files: a terabyte that takes no room."""
    weight_map: dict[str, str] = {}
    for layer in range(61):
        tensors = [(f"model.layers.{layer}.{name}", dtype, shape) for name, dtype, shape in kimi_layer(layer)]
        if layer == 0:
            tensors += [(f"{name}.weight", "BF16", [163840, 7168]) for name in ("model.embed_tokens", "lm_head")]
            tensors.append(("model.norm.weight", "BF16", [7168]))
        header, end = {}, 0
        for name, dtype, shape in tensors:
            start, end = end, end + math.prod(shape) * {"F8_E4M3": 1, "BF16": 2, "F32": 4}[dtype]
            header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        text, file = json.dumps(header).encode(), f"model-{layer + 1}-of-61.safetensors"
        with (folder / file).open("wb") as shard:
            shard.write(struct.pack("<Q", len(text)) + text)
            shard.truncate(8 + len(text) + end)
        weight_map |= dict.fromkeys(header, file)
    config: dict[str, object] = {
        "model_type": "kimi_k2",
        "vocab_size": 163840,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "num_hidden_layers": 61,
        "num_attention_heads": 64,
        "n_routed_experts": 384,
        "first_k_dense_replace": 1,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    }
    write_model_files(folder, config, weight_map)
