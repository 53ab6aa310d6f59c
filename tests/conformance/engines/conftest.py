import functools
import json
import os
import subprocess

import pytest
import tiny
import torch
from client import Probe
from safetensors.torch import load_file, save_file

# Sparse attention has kernels only for its published sizes, and slices need wider matrices.
CHANGES = {
    "deepseek_v3": {"moe_intermediate_size": 256},
    "deepseek_v32": {"moe_intermediate_size": 256, "kv_lora_rank": 512, "index_n_heads": 16, "index_topk": 2048},
    "glm_moe_dsa": {"moe_intermediate_size": 256, "kv_lora_rank": 512, "index_n_heads": 16, "index_topk": 2048}
    | {"index_topk_pattern": "FS"},
    "kimi_k25": {"moe_intermediate_size": 256},
    "nemotron_h": {"moe_latent_size": 256, "moe_intermediate_size": 256},
    "glm4_moe": {"moe_intermediate_size": 256},
    "qwen3_next": {"shared_expert_intermediate_size": 256},
    **{family: {"shared_expert_intermediate_size": 256} for family in ("qwen3_5_moe", "qwen3_5_moe_text")},
    "granitemoe": {"num_attention_heads": 2, "head_dim": 128, "tie_word_embeddings": True, "vocab_size": 131},
}
NORMS = ("layers.1.input_layernorm.weight", "layers.1.attn_norm.weight", "layers.1.norm.weight")
# Each takes over a gigabyte, so only those that were used last stay.
RUNNING_PROBES = 3


def add_draft_layer(folder, family):
    """transformers builds none. This one is a copy of the last layer, with its experts one by one."""
    tensors = load_file(folder / "model.safetensors")
    last = {name.partition("layers.1.")[2]: tensor for name, tensor in tensors.items() if "layers.1." in name}
    for expert, gate_up in enumerate(last.pop("mlp.experts.gate_up_proj", [])):
        matrices = [*gate_up.chunk(2), last["mlp.experts.down_proj"][expert]]
        parts = zip(("gate", "up", "down"), matrices, strict=True)
        last |= {f"mlp.experts.{expert}.{part}_proj.weight": matrix for part, matrix in parts}
    last.pop("mlp.experts.down_proj", None)
    norm = next(tensor for name, tensor in tensors.items() if name.endswith(NORMS))
    joining = torch.randn(len(norm), 2 * len(norm)).bfloat16()
    config = json.loads((folder / "config.json").read_text())
    if family == "deepseek_v4":
        own = dict.fromkeys(("e_proj", "h_proj"), joining[:, : len(norm)]) | dict.fromkeys(
            ("enorm", "hnorm", "norm"), norm
        )
        last = {name: tensor for name, tensor in last.items() if "compressor" not in name}
        last |= {name: tensor for name, tensor in tensors.items() if name.startswith("hc_head")}
        last |= {f"{module}.weight": tensor for module, tensor in own.items()}
        draft = {f"mtp.0.{name}": tensor for name, tensor in last.items()}
    elif family == "nemotron_h":
        attention = {name.partition("layers.2.")[2]: tensor for name, tensor in tensors.items() if "layers.2." in name}
        attention |= {"eh_proj.weight": joining, "enorm.weight": norm, "hnorm.weight": norm}
        layers = enumerate([attention, last | {"final_layernorm.weight": norm}])
        draft = {f"mtp.layers.{index}.{name}": tensor for index, layer in layers for name, tensor in layer.items()}
        config |= {"num_nextn_predict_layers": 1, "mtp_hybrid_override_pattern": "*E"}
    elif family.startswith("qwen"):
        own = {"fc": joining} | dict.fromkeys(("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"), norm)
        draft = {f"mtp.layers.0.{name}": tensor for name, tensor in last.items()}
        draft |= {f"mtp.{module}.weight": tensor for module, tensor in own.items()}
    else:
        own = {"eh_proj": joining} | dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), norm)
        last |= {name.partition(".layers.0.")[2]: tensor for name, tensor in tensors.items() if ".indexer." in name}
        last |= {f"{module}.weight": tensor for module, tensor in own.items()}
        draft = {f"model.layers.2.{name}": tensor for name, tensor in last.items()}
        config["num_nextn_predict_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    tensors |= {name: tensor.contiguous().clone() for name, tensor in draft.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def use_published_keys(folder):
    """SGLang does not read DeepSeek-V4's config as transformers saves it."""
    config = json.loads((folder / "config.json").read_text())
    for key in ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor"):
        del config[key]
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64, "beta_fast": 32, "beta_slow": 1}
    published = {"compress_ratios": [4, 128, 0], "num_hash_layers": 1, "topk_method": "noaux_tc", "rope_scaling": yarn}
    (folder / "config.json").write_text(json.dumps(config | published))


def run_narrowcast(*arguments):
    """The report, or None after an error."""
    done = subprocess.run([os.environ["NARROWCAST"], *map(str, arguments), "--json"], capture_output=True, text=True)
    assert done.returncode != 2 or " would " in done.stderr or "gpt-oss" in done.stderr, done.stderr
    return None if done.returncode == 2 else json.loads(done.stdout)


@pytest.fixture(scope="session")
def report_of():
    return run_narrowcast


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    running = {}

    def get(script, gpu="h100"):
        key = (script if "_" in script else f"{script}_probe", gpu)
        running[key] = running.pop(key, None) or Probe(*key, tmp_path_factory.mktemp("probe") / "log")
        while len(running) > RUNNING_PROBES:
            running.pop(next(iter(running))).close()
        return running[key]

    yield get
    for each in running.values():
        each.close()


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    @functools.cache
    def get(family):
        folder = tmp_path_factory.mktemp(family)
        tiny.write(tiny.build(family, CHANGES.get(family, {})), folder, published_names=True)
        if family == "deepseek_v4":
            use_published_keys(folder)
        if family.startswith(("qwen3_5", "glm", "deepseek_v4", "nemotron")):
            add_draft_layer(folder, family)
        return folder

    return get


@pytest.fixture(scope="session")
def output(tmp_path_factory, source):
    """A family's tiny model under some flags of `convert`: the folder and the report, or None if it is refused."""

    @functools.cache
    def get(family, *flags):
        folder = tmp_path_factory.mktemp("out")
        report = run_narrowcast("convert", source(family), folder, *flags)
        return report and (folder, report)

    return get
