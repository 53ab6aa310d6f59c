"""Repacked checkpoints, through the PyTorch example and through transformers."""

import runpy
from pathlib import Path

import forward
import pytest
import torch
import transformers

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/grouped_moe.py"))
CASES = [
    (case, scheme) for case in ("mixtral", "qwen3_moe", "deepseek_v3") for scheme in ("bf16", "fp8-block", "mxfp4")
]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


@pytest.mark.parametrize(
    ("case", "scheme"), [*CASES, ("gpt_oss", "bf16"), ("gpt_oss", "mxfp4"), ("mixtral", "fp8-channel")]
)
def test_the_ranks_shares_add_up_to_transformers_experts(tmp_path, narrowcast, convert, case, scheme):
    forward.save(case, tmp_path / "model")
    out, ranks = convert(tmp_path / "model", "--scheme", scheme)[0], 3 if scheme == "fp8-block" else 6
    flags = ["--layout", "grouped", "--ep", "3", "--tp", str(ranks), "--redundant", "3"]
    narrowcast("repack", out, tmp_path / "grouped", *flags)
    # BF16 holds MXFP4 and power-of-two FP8 exactly, and other FP8 to a rounding.
    model = load(convert(out, "--scheme", "bf16")[0])
    block, x, seen = model.model.layers[1].mlp, torch.randn(40, model.config.hidden_size), []
    block.experts.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs[1:], output.clone()]))
    with torch.no_grad():
        block(x[None])
    routes, weights, expected = seen
    found = sum(EXAMPLE["share"](tmp_path / "grouped", rank, 1, x, routes, weights) for rank in range(ranks))
    assert (found - expected).norm() < (1e-2 if scheme == "fp8-channel" else 1e-5) * expected.norm()


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe", "qwen3_next", "deepseek_v3", "granitemoe"])
def test_transformers_loads_unquantized_stacks(tmp_path, narrowcast, case):
    forward.save(case, tmp_path / "model")
    narrowcast("repack", tmp_path / "model", tmp_path / "stacked", "--layout", "stacked", "--engine", "transformers")
    expected, found = (load(tmp_path / name).state_dict() for name in ("model", "stacked"))
    assert all(torch.equal(tensor, found[name]) for name, tensor in expected.items())
