"""Writes formats/vectors/layouts from the specification: a small MXFP4 checkpoint, and its experts in each layout."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torchao.prototype.mx_formats.utils import to_blocked

FOLDER = Path(__file__).parents[2] / "formats/vectors/layouts"
EXPERTS, HIDDEN, WIDTH = 3, 160, 64
LAYER = "model.layers.0"
MODULE = f"{LAYER}.mlp.experts"
Tensors = dict[str, torch.Tensor]


def checkpoint() -> Tensors:
    attention = {"q_proj": [2, HIDDEN], "k_proj": [2, HIDDEN], "v_proj": [2, HIDDEN], "o_proj": [HIDDEN, 2]}
    shapes = {
        f"{LAYER}.self_attn.{name}": shape for name, shape in (attention | {"q_norm": [2], "k_norm": [2]}).items()
    }
    shapes |= {
        name: [HIDDEN] for name in ("model.norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm")
    }
    shapes |= {"model.embed_tokens": [2, HIDDEN], f"{LAYER}.mlp.gate": [EXPERTS, HIDDEN]}
    tensors = {f"{name}.weight": torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    for expert in range(EXPERTS):
        for part, (rows, columns) in {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}.items():
            name = f"{MODULE}.{expert}.{part}_proj.weight"
            tensors[f"{name}_packed"] = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
            tensors[f"{name}_scale"] = torch.randint(100, 130, (rows, columns // 32), dtype=torch.uint8)
    return tensors


def stacks(tensors: Tensors, ending: str, experts: range, ways: int) -> list[torch.Tensor]:
    """w13 and w2 of the last of `ways` slices."""

    def last(expert: int, part: str, axis: int) -> torch.Tensor:
        return tensors[f"{MODULE}.{expert}.{part}_proj.weight_{ending}"].chunk(ways, axis)[-1]

    w13 = [torch.cat([last(expert, "gate", 0), last(expert, "up", 0)]) for expert in experts]
    return [torch.stack(w13), torch.stack([last(expert, "down", 1) for expert in experts])]


def in_words(scales: torch.Tensor) -> torch.Tensor:
    """DeepGEMM's packing: four exponents to a word, and the words column-major. The rows here need no padding."""
    padded = torch.nn.functional.pad(scales, (0, -scales.shape[-1] % 4))
    return padded.view(torch.int32).transpose(1, 2).contiguous()


def main() -> None:
    torch.manual_seed(0)
    tensors = checkpoint()
    sizes = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS, "num_experts_per_tok": 2}
    sizes |= {
        "vocab_size": 2,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 2,
    }
    kinds = {"model_type": "qwen3_moe", "tie_word_embeddings": True}
    (FOLDER / "per-expert").mkdir(parents=True, exist_ok=True)
    config = kinds | sizes | {"quantization_config": {"quant_method": "compressed-tensors"}}
    (FOLDER / "per-expert/config.json").write_text(json.dumps(config, indent=2) + "\n")
    save_file(tensors, FOLDER / "per-expert/model.safetensors")

    stacked: dict[str, torch.Tensor] = {}
    grouped: dict[str, torch.Tensor] = {}
    for ending, suffix in (("packed", ""), ("scale", "_scale")):
        whole, part = stacks(tensors, ending, range(EXPERTS), 1), stacks(tensors, ending, range(2), 2)
        stacked |= {f"{MODULE}.gate_up_proj_{ending}": whole[0], f"{MODULE}.down_proj_{ending}": whole[1]}
        grouped |= {f"{MODULE}.w13_weight{suffix}": part[0], f"{MODULE}.w2_weight{suffix}": part[1]}
    swizzled = {
        name: torch.stack([to_blocked(slot).view(-(-len(slot) // 128) * 128, -1) for slot in tensor])
        for name, tensor in grouped.items()
        if name.endswith("_scale")
    }
    packed = {name: in_words(grouped[name]) for name in swizzled}
    layouts = {
        "stacked": stacked,
        "grouped": grouped,
        "grouped-sm100": grouped | swizzled,
        "grouped-sm100-deepgemm": grouped | packed,
    }
    for name, content in layouts.items():
        save_file(content, FOLDER / f"{name}.safetensors")


if __name__ == "__main__":
    main()
