"""Runs vLLM's own forward pass on a CPU posing as an H100, and writes a logits file. `protocol.py` says how.

vLLM's own are the model classes, the loader, the step after loading, and every product with a weight. FP8 blocks and
all experts go through its Triton kernels, interpreted, dense FP8 channels through its PyTorch kernel, and MXFP4 through
its emulation. The scheduler, several ranks and DeepSeek-V3.2 do not run, nor do the Marlin, CUTLASS, DeepGEMM, Humming
and FlashInfer kernels.
"""

import json
import os
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import vllm_operations as operations
from gpus import Gpu
from protocol import Jobs, serve
from safetensors.torch import save_file
from torch import Tensor
from vllm_build import configure, on_rank
from vllm_pose import pose_as

SWITCHES = {
    "TRITON_INTERPRET": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_USE_DEEP_GEMM": "0",
    "VLLM_DISABLE_SHARED_EXPERTS_STREAM": "1",
    "VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0",
}
LINEAR_BACKENDS = {"fp8_block_w8a8": "triton", "fp8_w8a8": "torch", "mxfp4": "emulation"}
LINEAR_BACKENDS |= {"mixed_precision": "triton", "nvfp4_w4a4": "emulation"}


def repair_interpreter() -> None:
    """Triton's interpreter truncates to BF16, and multiplies BF16 matrices as integers."""
    import triton.language as tl
    from triton.runtime import interpreter

    kinds = {tl.float32: torch.float32, tl.float16: torch.float16}
    kinds |= {tl.bfloat16: torch.bfloat16, tl.float8e4nv: torch.float8_e4m3fn}

    def convert(data: Any, source: Any, target: Any, _: Any = None) -> Any:
        values = torch.from_numpy(data.flatten().view("u1")).view(kinds[source]).to(kinds[target])
        return values.view(torch.uint8).numpy().view(f"u{values.itemsize}").reshape(data.shape)

    def dot(_: Any, a: Any, b: Any, total: Any, *__: Any) -> Any:
        a, b = (convert(m.data, m.dtype.scalar, tl.float32).view("f4") for m in (a, b))
        return interpreter.TensorHandle(a @ b + total.data, total.dtype.scalar)

    interpreter._convert_float = convert
    interpreter.InterpreterBuilder.create_dot = dot


def widen_int4_kernel() -> None:
    """It computes in the type of its inputs, and the interpreter has no arithmetic in BF16."""
    from vllm.model_executor.kernels.linear.mixed_precision import triton_w4a16

    multiply = triton_w4a16.triton_w4a16_gemm

    def in_f32(a: Tensor, scales: Tensor, **others: Any) -> Any:
        return multiply(a=a.float(), scales=scales.float(), **others).to(a.dtype)

    triton_w4a16.triton_w4a16_gemm = in_f32


def emulate_mxfp4(round_inputs: Callable[[Tensor], Tensor]) -> None:
    """Sends MXFP4 to vLLM's emulation kernels, with vLLM's own decoder in the place of Quark's."""
    from vllm.model_executor.kernels.linear.mxfp4 import emulation as dense
    from vllm.model_executor.layers.fused_moe import utils
    from vllm.model_executor.layers.fused_moe.experts import ocp_mx_emulation_moe as experts
    from vllm.model_executor.layers.fused_moe.experts import triton_moe
    from vllm.model_executor.layers.quantization.utils.mxfp4_utils import dequantize_mxfp4_e8m0

    def quantize_input(x: Tensor, *arguments: Any, quantization_emulation: bool = False, **named: Any) -> Any:
        if quantization_emulation:
            return round_inputs(x), None
        return utils.moe_kernel_quantize_input(x, *arguments, **named)

    for module in (dense, experts):
        module.has_quark = lambda: True
        module.dequant_mxfp4 = dequantize_mxfp4_e8m0
    dense._ACTIVATION_QUANT_DEQUANT_FUNCS[dense.kMxfp4Dynamic] = round_inputs
    experts.activation_quant_dtype = lambda _: None
    triton_moe.moe_kernel_quantize_input = quantize_input


@torch.no_grad()
def logits(folder: str, ids: str, out: str, rounds_mxfp4_inputs: bool) -> None:
    """Each line of `ids` is a record with `input_ids`."""
    from vllm.distributed import parallel_state
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader.utils import process_weights_after_loading

    emulate_mxfp4(operations.through_fp8_by_token if rounds_mxfp4_inputs else lambda x: x)
    sequences = [json.loads(line)["input_ids"] for line in Path(ids).read_text().splitlines()]
    flags = {
        "--max-model-len": str(max(map(len, sequences))),
        "--compilation-config": json.dumps({"custom_ops": ["none"]}),
        "--kernel-config": json.dumps({"linear_backend_per_quant": LINEAR_BACKENDS}),
        "--moe-backend": "emulation" if "mxfp4" in Path(folder, "config.json").read_text() else "triton",
    }
    config = configure(shlex.join(["vllm", "serve", folder, *(word for flag in flags.items() for word in flag)]))
    tensors = {}
    with on_rank(config, 0) as loader:
        group = parallel_state.get_tp_group()
        group.all_reduce = group.all_gather = group.gather = lambda x, *_, **__: x
        model = loader.create_model(config, config.model_config).eval()
        loader.load_weights(model, config.model_config)
        process_weights_after_loading(model, config.model_config, torch.device("cpu"))
        torch.set_default_dtype(torch.float32)
        torch.ops._C.reset_mock()
        for number, sequence in enumerate(sequences):
            tokens = torch.tensor(sequence)
            with set_forward_context(None, config, num_tokens=len(tokens)):
                hidden = model(input_ids=tokens, positions=torch.arange(len(tokens)))
            tensors[f"input_ids.{number}"] = tokens
            tensors[f"logits.{number}"] = model.compute_logits(hidden).float().contiguous()
    compiled: Any = torch.ops._C
    if skipped := {name for name, *_ in compiled.mock_calls if not name.endswith("__")}:
        raise NotImplementedError(f"no stand-in for {', '.join(sorted(skipped))}")
    save_file(tensors, out)


def prepare(gpu: Gpu) -> Jobs:
    os.environ.update(SWITCHES)
    pose_as(gpu, with_kernel_packages=False)
    repair_interpreter()
    from vllm.platforms import current_platform

    type(current_platform).dispatch_key = "CPU"
    widen_int4_kernel()
    namespaces: Any = torch.ops
    namespaces._moe_C = namespaces._C
    for name, stand_in in operations.COMPILED.items():
        setattr(torch.ops._C, name, stand_in)

    from vllm.model_executor.layers.attention import Attention, MLAAttention
    from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention

    Attention.forward = operations.plain_attention
    MLAAttention.forward = operations.latent_attention
    QwenGatedDeltaNetAttention._forward_core = operations.delta_rule
    return {"logits": logits}


if __name__ == "__main__":
    serve(prepare)
