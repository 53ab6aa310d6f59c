"""Imports vLLM so that it chooses as it would on a GPU with its default dependencies, and allocates on the CPU."""

import sys
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from gpus import Gpu
from stand_ins import mock_packages

# They need a driver.
EXTENSIONS = ["_C_stable_libtorch", "vllm_flash_attn._vllm_fa2_C", "vllm_flash_attn._vllm_fa3_C"]
# What its compiled code answers, by compute capability. These follow its C++ source.
COMPILED_QUERIES = {
    "cutlass_scaled_mm_supports_fp8": lambda capability: capability >= 89,
    "cutlass_scaled_mm_supports_block_fp8": lambda capability: capability >= 90,
    "cutlass_group_gemm_supported": lambda capability: 90 <= capability < 110,
    "cutlass_scaled_mm_supports_fp4": lambda capability: capability >= 100,
    "mxfp4_experts_quant_supported": lambda capability: capability >= 100,
}
# The functions of FlashInfer that are asked for when a kernel is chosen for a linear layer or for experts.
FLASHINFER_QUERIES = [
    "has_flashinfer",
    "has_flashinfer_moe",
    "has_flashinfer_cutedsl",
    "has_flashinfer_trtllm_fused_moe",
    "has_flashinfer_cutlass_fused_moe",
]


def pose_as(gpu: Gpu, with_kernel_packages: bool = True) -> None:
    sys.modules.update({f"vllm.{name}": MagicMock() for name in EXTENSIONS})
    operations: Any = torch.ops
    operations._C = MagicMock(**COMPILED_QUERIES)
    torch.library.register_fake = MagicMock()
    for name in ("Stream", "Event"):
        setattr(torch.cuda, name, MagicMock)
    install_platform(gpu)
    if with_kernel_packages:
        claim_kernel_packages(gpu)

    from vllm.model_executor.models import registry
    from vllm.utils import torch_utils
    from vllm.v1.attention.ops import cp_common
    from vllm.v1.worker.workspace import init_workspace_manager

    # A child process would not see these stand-ins.
    registry._run_in_subprocess = lambda inspect: inspect()
    torch_utils._aux_stream = MagicMock()
    cp_common.symm_mem_available = False
    init_workspace_manager(torch.device("cpu"))


def install_platform(gpu: Gpu) -> None:
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability

    answers = {
        "get_device_capability": DeviceCapability(*gpu.capability),
        "get_device_name": gpu.name,
        "get_device_total_memory": gpu.memory,
        "device_count": 1024,
        "num_compute_units": gpu.multiprocessors,
        "is_pin_memory_available": False,
        "is_integrated_gpu": False,
    }
    methods = {name: MagicMock(return_value=value) for name, value in answers.items()}
    platform = type("PosedPlatform", (platform_class(gpu),), methods | {"device_type": "cpu"})
    vllm.platforms._current_platform = platform()


def platform_class(gpu: Gpu) -> Any:
    if gpu.amd_architecture is None:
        from vllm.platforms.cuda import NonNvmlCudaPlatform

        return NonNvmlCudaPlatform
    properties = SimpleNamespace(gcnArchName=gpu.amd_architecture, multi_processor_count=gpu.multiprocessors)
    torch.cuda.get_device_properties = MagicMock(return_value=properties)
    from vllm.platforms.rocm import RocmPlatform

    return RocmPlatform


def claim_kernel_packages(gpu: Gpu) -> None:
    """This must happen before any module binds these functions by name. AITER is off by default."""
    from vllm.utils import import_utils

    import_utils.has_quark = lambda: True
    import_utils.has_triton_kernels = lambda: True
    mock_packages("triton_kernels", "quark")
    if gpu.amd_architecture is not None:
        mock_packages("flash_attn")
        return
    # Humming's own rules for inputs do run, so only its kernels and its view of the device are replaced.
    mock_packages("humming.ops", "humming.device", "flashinfer", "deep_gemm", "cuda", "cutlass", "quack")
    import_module("humming.device").current_device.sm_version = 10 * gpu.capability[0] + gpu.capability[1]
    from vllm.utils import deep_gemm, flashinfer

    deep_gemm._deep_gemm_nvcc_path = lambda: "nvcc"
    deep_gemm._nvcc_version = lambda _: (13, 0)
    for query in FLASHINFER_QUERIES:
        setattr(flashinfer, query, lambda: True)
    attention: Any = import_module("vllm.v1.attention.backends.flashinfer")
    attention._get_multi_ctas_kv_counter_buffer = MagicMock()
