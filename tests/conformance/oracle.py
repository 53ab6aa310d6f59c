"""The formats as PyTorch and compressed-tensors compute them, with no code of narrowcast's."""

from pathlib import Path

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file

Tensors = dict[str, torch.Tensor]


def load(folder: Path) -> Tensors:
    return {name: t for shard in sorted(folder.glob("*.safetensors")) for name, t in load_file(shard).items()}


def every_bf16() -> torch.Tensor:
    """All 65,536 values, in the order of their bits."""
    return torch.arange(1 << 16, dtype=torch.int32).to(torch.uint16).view(torch.bfloat16)


def spread(scales: torch.Tensor, block: tuple[int, int], shape: torch.Size) -> torch.Tensor:
    return scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[: shape[0], : shape[1]]


def encode_fp8(weight: torch.Tensor, block: tuple[int, int], *, pow2: bool) -> tuple[torch.Tensor, torch.Tensor]:
    values = weight.float()
    peaks = torch.nn.functional.max_pool2d(values.abs()[None], block, ceil_mode=True)[0]
    scales = peaks / 448
    if pow2:
        scales = scales.double().log2().ceil().exp2().float()
    scaled = values / spread(scales, block, weight.shape)
    return scaled.clamp(-448, 448).to(torch.float8_e4m3fn), scales


def encode_mxfp4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    arguments = preset_name_to_scheme("MXFP4A16", ["Linear"]).weights
    groups = weight.unflatten(-1, (-1, 32))
    scales, zero_points = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments)
    codes = pack_fp4_to_uint8(quantize(weight, scales, zero_points, arguments))
    return codes, (scales.double().log2() + 127).round().to(torch.uint8)


def round_each_token(values: torch.Tensor) -> torch.Tensor:
    arguments = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"]).input_activations
    scales, zero_points = calculate_qparams(values.amin(-1, keepdim=True), values.amax(-1, keepdim=True), arguments)
    return fake_quantize(values, scales, zero_points, arguments)


def decode_mxfp4(codes: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    pairs = codes.view(torch.uint8).reshape(-1, 16)
    values = unpack_fp4_from_uint8(pairs, len(pairs), 32, torch.float32)
    scales = (exponents.view(torch.uint8).double() - 127).exp2().reshape(-1, 1)
    return (values * scales).float().reshape(*exponents.shape[:-1], -1)


def decode(stored: Tensors) -> Tensors:
    """A checkpoint's weights under their unquantized names, in float32."""
    weights = {}
    for name, tensor in stored.items():
        stem = name.removesuffix("_packed").removesuffix("_blocks")
        scale_names = [stem + end for end in ("_scale_inv", "_scale", "_scales")] + [
            stem.removesuffix("weight") + "scale"
        ]
        scales = next((stored[scale] for scale in scale_names if scale in stored), None)
        is_deepseek_scale = name.endswith(".scale") and name.removesuffix("scale") + "weight" in stored
        if is_deepseek_scale or name.endswith(("_scale_inv", "weight_scale", "_proj_scales")):
            continue
        if scales is None:
            weights[name] = tensor.float()
        elif tensor.dtype == torch.float8_e4m3fn:
            block = (1, tensor.shape[1]) if scales.shape == (len(tensor), 1) else (128, 128)
            weights[name] = tensor.float() * spread(scales.float(), block, tensor.shape)
        else:
            values = decode_mxfp4(tensor, scales)
            weights[stem] = values.mT.contiguous() if name.endswith("_blocks") else values
    return weights
