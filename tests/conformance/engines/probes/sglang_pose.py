"""Imports SGLang so that it takes its CUDA paths, and allocates on the CPU. Its ROCm paths cannot be posed."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from gpus import Gpu
from stand_ins import mock_packages

GPUS_IN_A_NODE = 8


def submit_now(_: ThreadPoolExecutor, job: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:
    """The audit sees one thread only, so loaders must not hand work to others."""
    future: Future[Any] = Future()
    future.set_result(job(*args, **kwargs))
    return future


def pose_as(gpu: Gpu) -> None:
    # These must see the real device.
    for name in ("torchvision", "torch._dynamo", "compressed_tensors"):
        import_module(name)
    mock_packages("sgl_kernel", "flashinfer", "deep_gemm", "cutlass", "cuda")
    major, minor = gpu.capability
    answers = {
        "is_available": True,
        "device_count": GPUS_IN_A_NODE,
        "current_device": 0,
        "set_device": None,
        "get_device_capability": gpu.capability,
        "get_device_name": gpu.name,
        "mem_get_info": (gpu.memory, gpu.memory),
        "get_device_properties": SimpleNamespace(
            name=gpu.name, major=major, minor=minor, total_memory=gpu.memory, multi_processor_count=gpu.multiprocessors
        ),
    }
    for query, answer in answers.items():
        setattr(torch.cuda, query, MagicMock(return_value=answer))
    for name in ("Stream", "Event"):
        setattr(torch.cuda, name, MagicMock)
    torch.library.register_fake = MagicMock()
    setattr(ThreadPoolExecutor, "submit", submit_now)  # noqa: B010
    import_module("sglang.srt.model_loader")
    # Its rotary embedding for the CPU has only one kind of scaling.
    rotary: Any = import_module("sglang.srt.layers.rotary_embedding.factory")
    rotary.get_rope_cpu = lambda *arguments: rotary.get_rope(*arguments[:-1])
