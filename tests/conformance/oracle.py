"""The formats as PyTorch and compressed-tensors compute them, with no code of narrowcast's."""

from pathlib import Path

import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8, unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32, unpack_from_int32
from compressed_tensors.quantization import QuantizationArgs, preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import dequantize, fake_quantize, quantize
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


def weight_arguments(preset: str, group_size: int) -> QuantizationArgs:
    return preset_name_to_scheme(preset, ["Linear"]).weights.model_copy(update={"group_size": group_size})


def least_error_scales(
    weight: torch.Tensor, arguments: QuantizationArgs, peak_values: tuple[float, ...], mantissa_bits: int
) -> torch.Tensor:
    """The search of formats/checkpoints.md, with compressed-tensors' rounding of the values."""
    groups = weight.float().unflatten(-1, (-1, arguments.group_size))
    candidates = []
    costs = []
    for peak_value in peak_values:
        mantissas, exponents = torch.frexp(groups.abs().amax(-1) / peak_value)
        steps = 2 << mantissa_bits
        scales = torch.ldexp((mantissas * steps + 0.5).floor() / steps, exponents)
        rounded = quantize(weight.float(), scales, None, arguments).float().unflatten(-1, groups.shape[-2:])
        candidates.append(scales)
        costs.append((rounded.double() * scales[..., None] - groups).square().sum(-1))
    return torch.stack(candidates).gather(0, torch.stack(costs).argmin(0, keepdim=True))[0]


def encode_nvfp4(weight: torch.Tensor, divisor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    arguments = weight_arguments("NVFP4A16", 16)
    scales = least_error_scales(weight, arguments, (6, 4, 6.5), mantissa_bits=3)
    return pack_fp4_to_uint8(quantize(weight.float(), scales, None, arguments)), (scales * divisor).to(
        torch.float8_e4m3fn
    )


def encode_int4(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    arguments = weight_arguments("W4A16", 32)
    scales = least_error_scales(weight, arguments, (7.5, 7, 8), mantissa_bits=7)
    return pack_to_int32(quantize(weight.float(), scales, None, arguments, torch.int8), 4), scales.bfloat16()


def round_each_token(values: torch.Tensor) -> torch.Tensor:
    arguments = preset_name_to_scheme("FP8_DYNAMIC", ["Linear"]).input_activations
    scales, zero_points = calculate_qparams(values.amin(-1, keepdim=True), values.amax(-1, keepdim=True), arguments)
    return fake_quantize(values, scales, zero_points, arguments)


def decode_mxfp4(codes: torch.Tensor, exponents: torch.Tensor) -> torch.Tensor:
    pairs = codes.view(torch.uint8).reshape(-1, 16)
    values = unpack_fp4_from_uint8(pairs, len(pairs), 32, torch.float32)
    scales = (exponents.view(torch.uint8).double() - 127).exp2().reshape(-1, 1)
    return (values * scales).float().reshape(*exponents.shape[:-1], -1)


def decode_nvfp4(codes: torch.Tensor, scales: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    values = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
    return dequantize(
        values,
        scales.float(),
        args=weight_arguments("NVFP4A16", 16),
        global_scale=divisor.reshape(1),
        dtype=torch.float32,
    )


def decode_int4(codes: torch.Tensor, scales: torch.Tensor, shape: torch.Tensor) -> torch.Tensor:
    values = unpack_from_int32(codes, 4, torch.Size(shape.tolist()))
    arguments = weight_arguments("W4A16", values.shape[1] // scales.shape[1])
    return dequantize(values, scales.float(), args=arguments, dtype=torch.float32)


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
        if is_deepseek_scale or name.endswith(
            ("_scale_inv", "weight_scale", "_proj_scales", "weight_global_scale", "weight_shape")
        ):
            continue
        if scales is None:
            weights[name] = tensor.float()
        elif tensor.dtype == torch.int32:
            weights[stem] = decode_int4(tensor, scales, stored[f"{stem}_shape"])
        elif scales.dtype == torch.float8_e4m3fn:
            weights[stem] = decode_nvfp4(tensor, scales, stored[f"{stem}_global_scale"])
        elif tensor.dtype == torch.float8_e4m3fn:
            block = (1, tensor.shape[1]) if scales.shape == (len(tensor), 1) else (128, 128)
            weights[name] = tensor.float() * spread(scales.float(), block, tensor.shape)
        else:
            values = decode_mxfp4(tensor, scales)
            weights[stem] = values.mT.contiguous() if name.endswith("_blocks") else values
    return weights
