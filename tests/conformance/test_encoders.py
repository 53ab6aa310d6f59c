"""The written bytes are those of PyTorch and compressed-tensors."""

import json

import oracle
import pytest
import torch
from safetensors.torch import save_file

MODULE = "model.layers.0.mlp.down_proj"


@pytest.fixture
def encode(tmp_path, convert):
    def run(weight, *flags):
        source = tmp_path / "source"
        source.mkdir(exist_ok=True)
        (source / "config.json").write_text(json.dumps({"model_type": "one_matrix"}))
        save_file({f"{MODULE}.weight": weight.contiguous()}, source / "model.safetensors")
        stored = oracle.load(convert(source, "--engine", "transformers", *flags)[0])
        scales = stored.pop(f"{MODULE}.weight_scale")
        (codes,) = stored.values()
        return codes.view(torch.uint8), scales

    return run


def test_every_bf16_in_range_gives_pytorchs_e4m3(encode):
    values = oracle.every_bf16()
    values = values[values.abs() <= 448]
    weight = torch.zeros(-(-len(values) // 127) * 127, dtype=torch.bfloat16)
    weight[: len(values)] = values
    # A 448 in each row makes every scale 1.
    weight = torch.nn.functional.pad(weight.view(-1, 127), (0, 1), value=448)
    codes, scales = encode(weight, "--scheme", "fp8-block")
    assert (scales == 1).all()
    assert torch.equal(codes, weight.to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("scales", ["pow2", "float"])
@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel"])
def test_fp8_matches_pytorch(encode, scheme, scales, dtype):
    torch.manual_seed(1)
    weight = (torch.randn(2001, 1001) ** 3 * 0.02).to(dtype)
    block = (128, 128) if scheme == "fp8-block" else (1, 1001)
    expected_codes, expected_scales = oracle.encode_fp8(weight, block, pow2=scales == "pow2")
    codes, found_scales = encode(weight, "--scheme", scheme, "--scales", scales)
    assert torch.equal(found_scales, expected_scales)
    assert torch.equal(codes, expected_codes.view(torch.uint8))


def mxfp4_inputs():
    torch.manual_seed(2)
    values = oracle.every_bf16()
    # From 1.75 * 2^127 on, compressed-tensors rounds the peak up to infinity; narrowcast saturates.
    values = values[values.abs() < 1.75 * 2.0**127]
    yield "neighbours", values.view(-1, 32)
    yield "shuffled", values[torch.randperm(len(values))].view(-1, 32)
    small = values[values.abs() <= 6]
    yield "beside a six", torch.nn.functional.pad(small[:, None].expand(-1, 31), (0, 1), value=6)
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        yield str(dtype), (torch.randn(1500, 1024) ** 3 * 0.02).to(dtype)


@pytest.mark.parametrize("weight", [pytest.param(weight, id=name) for name, weight in mxfp4_inputs()])
def test_mxfp4_matches_compressed_tensors(encode, weight):
    expected_codes, expected_scales = oracle.encode_mxfp4(weight)
    codes, scales = encode(weight, "--scheme", "mxfp4")
    assert torch.equal(scales, expected_scales)
    assert torch.equal(codes, expected_codes)
