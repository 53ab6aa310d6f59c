"""Each server's own argument parser and config checks, on the commands for published models."""

import json

import pytest
from client import PROGRAMS, USABLE, verdict_of

ROUTER = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
CONFIGS = {
    "qwen3-8b": {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"], "hidden_size": 4096}
    | {"num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8, "intermediate_size": 12288},
    "qwen3-235b": {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "hidden_size": 4096}
    | {"num_hidden_layers": 94, "num_attention_heads": 64, "num_key_value_heads": 4, "head_dim": 128}
    | {"num_experts": 128, "moe_intermediate_size": 1536},
    "deepseek-v3": {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"], "hidden_size": 7168}
    | {"num_hidden_layers": 61, "num_attention_heads": 128, "intermediate_size": 18432, "n_routed_experts": 256}
    | {"moe_intermediate_size": 2048, **ROUTER},
}
CONFIGS["deepseek-v3.2"] = CONFIGS["deepseek-v3"] | {
    "model_type": "deepseek_v32",
    "architectures": ["DeepseekV32ForCausalLM"],
    "index_topk": 2048,
    "index_head_dim": 128,
    "index_n_heads": 64,
}
SHARED = {"vocab_size": 129280, "max_position_embeddings": 32768, "dtype": "bfloat16"}
# The probes pose with a round number of GiB.
MAX_FRACTION_GAP = 0.01
CASES = [
    ("h100", "qwen3-8b", "--gpus 4 --kv-dtype fp8 --memory-fraction 0.85"),
    ("h100", "qwen3-8b", "--gpus 16 --scheme mxfp4"),
    ("h100", "qwen3-235b", "--gpus 16 --scheme fp8-block"),
    ("h100", "deepseek-v3", "--gpus 24 --scheme mxfp4-fp8"),
    ("h100", "deepseek-v3", "--ep 72 --dp 72 --redundant 32 --scheme fp8-block"),
    ("b200", "deepseek-v3.2", "--gpus 8 --scheme mxfp4"),
]


def check_nodes(probe, commands, gpus):
    for node, command in enumerate(commands):
        found = probe.ask("parse", command=command.replace("HEAD_NODE", "127.0.0.2"))
        assert (found["gpus"], found["nodes"], found["node"]) == (gpus, len(commands), node), command
        assert len(commands) == 1 or found["head"] == "127.0.0.2"


@pytest.mark.parametrize(("gpu", "model", "flags"), CASES)
@pytest.mark.parametrize("engine", PROGRAMS)
def test_every_split_of_a_published_model(tmp_path, probe, report_of, engine, gpu, model, flags):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS[model] | SHARED))
    report = report_of("capacity", tmp_path, "--engine", engine, "--gpu", gpu, *flags.split())
    assert report["fits"], report["setup"]["reason"]
    # On 72 GPUs, only the split that was asked for.
    setups = report["splits"] if "--gpus" in flags else [report["setup"]]
    for setup in filter(lambda setup: setup["status"] in USABLE, setups):
        commands = [command.replace("MODEL", str(tmp_path)) for command in setup["commands"]]
        assert len(commands) == -(-setup["tp"] * setup["pp"] // 8)
        check_nodes(probe(engine, gpu), commands, setup["tp"] * setup["pp"])
        if engine == "sglang" and setup["fits"]:
            fraction = probe(engine, gpu).ask("parse", command=commands[0])["memory_fraction"]
            assert fraction == pytest.approx(setup["memory_fraction"], abs=MAX_FRACTION_GAP), commands[0]


@pytest.mark.parametrize("gpu", ["a100", "h100", "b200", "rtx5090"])
@pytest.mark.parametrize("engine", PROGRAMS)
def test_the_commands_of_conversions(probe, output, engine, gpu):
    checked = 0
    for family in ("llama", "qwen3_moe", "deepseek_v3", "gpt_oss"):
        for scheme in ("fp8-block", "mxfp4", "mxfp4-fp8"):
            if made := output(family, "--scheme", scheme, "--engine", engine, "--gpu", gpu, "--tp", 2, "--nodes", 2):
                check_nodes(probe(engine, gpu), verdict_of(made[1], engine)["commands"], 2)
                checked += 1
    assert checked >= 3


def test_a_placement_whose_experts_divide_only_with_their_copies(tmp_path, probe, report_of, source):
    report = report_of("place", source("qwen3_moe"), tmp_path / "map.json", "--ep", 2, "--redundant", 2)
    check_nodes(probe("sglang"), report["commands"], 2)
