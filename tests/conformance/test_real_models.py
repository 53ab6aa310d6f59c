"""Trained models, converted straight from the Hub."""

from pathlib import Path

import oracle
import pytest
import torch
from huggingface_hub import hf_hub_download
from safetensors import safe_open

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def test_smollm_in_mxfp4_is_compressed_tensors_bit_for_bit(convert):
    stored = oracle.load(convert(SMOLLM, "--scheme", "mxfp4")[0])
    source = oracle.load(Path(hf_hub_download(SMOLLM, "model.safetensors")).parent)
    for name, weight in source.items():
        if name.endswith("_proj.weight"):
            codes, scales = oracle.encode_mxfp4(weight)
            assert torch.equal(stored.pop(f"{name}_packed"), codes) and torch.equal(stored.pop(f"{name}_scale"), scales)
        else:
            assert torch.equal(stored.pop(name), weight)
    assert not stored


@pytest.mark.parametrize(("scheme", "bound"), [("fp8-block", 0.03), ("mxfp4-fp8", 0.13)])
def test_granites_experts_come_apart_as_gate_up_and_down(convert, scheme, bound):
    stored = oracle.load(convert(GRANITE, "--scheme", scheme)[0])
    source = safe_open(hf_hub_download(GRANITE, "model.safetensors"), "pt")
    for layer in (0, 23):
        block = f"model.layers.{layer}.block_sparse_moe"
        found = oracle.decode({name: tensor for name, tensor in stored.items() if name.startswith(block)})
        stacks = (source.get_tensor(f"{block}.{side}_linear.weight").float() for side in ("input", "output"))
        for expert, (gate_up, down) in enumerate(zip(*stacks, strict=True)):
            for part, weight in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
                assert (found[f"{block}.experts.{expert}.{part}_proj.weight"] - weight).norm() < bound * weight.norm()
