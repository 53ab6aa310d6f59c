"""Asks SGLang, on a CPU posing as a GPU, what it makes of a command. `protocol.py` says how."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from audit import Audit, is_spare
from fingerprint import fingerprint
from gpus import Gpu
from protocol import Jobs, serve
from sglang_pose import pose_as
from stand_ins import AllocateOnCpu, process_group

PROGRAM = ["python", "-m", "sglang.launch_server"]
GROUPS = ("tp", "pp", "moe_ep", "moe_dp", "moe_tp", "attn_tp", "attn_cp")


def configure(command: str, rank: int = 0) -> Any:
    """Takes the steps of `launch_server` up to the start of a scheduler. Tiny models have no tokenizer."""
    from sglang.srt import runtime_context
    from sglang.srt.server_args import prepare_server_args

    words = shlex.split(command)
    assert words[:3] == PROGRAM, command
    runtime_context.reset_context()
    arguments = prepare_server_args([*words[3:], "--device", "cuda", "--skip-tokenizer-init"])
    runtime_context.publish(arguments, role="scheduler", ranks=runtime_context.SpawnRanks(world_rank=rank, gpu_id=0))
    arguments.check_server_args()
    return arguments


@contextmanager
def on_rank(command: str, rank: int, *, is_draft: bool = False) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Gives one rank's model loader, and the arguments of its steps."""
    from sglang.srt import runtime_context
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
    from sglang.srt.model_loader.loader import get_model_loader, resolve_model_shared_experts

    arguments = configure(command, rank)
    parallel = runtime_context.get_parallel()
    for name in GROUPS:
        group = process_group(getattr(parallel, f"{name}_rank"), getattr(parallel, f"{name}_size"))
        parallel.override_permanently(**{f"{name}_group": group})
    initialize_moe_config()
    initialize_fp8_gemm_config()

    config = ModelConfig.from_server_args(arguments, is_draft_model=is_draft)
    load_config = LoadConfig()
    with (
        runtime_context.get_model().override(shared_experts=resolve_model_shared_experts(config, load_config)),
        runtime_context.get_device().override(device="cpu"),
        AllocateOnCpu(),
    ):
        yield get_model_loader(load_config, config), {"model_config": config, "device_config": DeviceConfig("cpu")}


def parse(command: str) -> dict[str, Any]:
    """Where the command puts this node, and the share of memory that it comes to."""
    from sglang.srt.arg_groups.model_override_base import resolved_view

    arguments = configure(command)
    return {
        "memory_fraction": resolved_view(arguments).mem_fraction_static,
        "gpus": arguments.tp_size * arguments.pp_size * arguments.dp_size,
        "nodes": arguments.nnodes,
        "node": arguments.node_rank,
        "head": (arguments.dist_init_addr or "").partition(":")[0],
    }


def settings(command: str) -> str:
    with on_rank(command, 0) as (loader, step_arguments):
        return fingerprint(loader.construct_model(**step_arguments))


def padding(layer: Any, name: str) -> int:
    """How many elements of an MXFP4 expert parameter stand for nothing in the checkpoint."""
    method: Any = getattr(layer, "quant_method", None)
    size = getattr(layer, name).numel()
    if name.endswith("_input_global_scale") and type(layer.scheme).__name__ == "CompressedTensorsW4A16Mxfp4MoE":
        return size  # It runs weight-only, and deletes these after loading.
    if type(method).__name__ != "Mxfp4MoEMethod":
        return 0
    if name.endswith("_weight_bias") and not method.with_bias:
        return size  # Allocated as zeros for every model.
    used = size
    if name != "w2_weight_bias":
        width = getattr(layer, "loaded_intermediate_size", layer.intermediate_size_per_partition)
        used = used * width // method.intermediate_size_per_partition
    if name != "w13_weight_bias":
        used = used * layer.hidden_size_unpadded // method.hidden_size
    return size - used


def audit_rank(command: str, rank: int, audit: Audit, *, is_draft: bool = False) -> Any:
    """Gives the model's config."""
    with on_rank(command, rank, is_draft=is_draft) as (loader, step_arguments):
        from_disk = loader._get_all_weights
        loader._get_all_weights = lambda *arguments: audit.watch(from_disk(*arguments))
        loader.load_weights_and_postprocess = lambda model, weights, _: model.load_weights(weights)
        model = loader.construct_model(**step_arguments)
        # DeepSeek post-processes and runs kernels inside `load_weights`.
        for part in (model, getattr(model, "language_model", model)):
            part.post_load_weights = part._prewarm_mhc_kernels = MagicMock()
        audit.run(model, lambda: loader.load_weights(model=model, **step_arguments), padding)
    return step_arguments["model_config"]


def load(command: str) -> list[str]:
    """The audit's problems, over all ranks."""
    audit = Audit()
    if "llama4" in (Path(configure(command).model_path) / "config.json").read_text():
        # It leaves this family's tower out unless it is told.
        command += " --enable-multimodal"
    configs = [audit_rank(command, rank, audit) for rank in range(configure(command).tp_size)]
    return audit.finish(Path(configs[0].model_path), partial(is_spare, configs[0].hf_text_config))


def load_draft(command: str) -> list[str]:
    """The audit's problems in the draft model of speculative decoding."""
    audit = Audit()
    config = audit_rank(command, 0, audit, is_draft=True)
    return audit.finish_draft(Path(config.model_path), config.hf_text_config.num_hidden_layers)


def prepare(gpu: Gpu) -> Jobs:
    pose_as(gpu)
    return {"parse": parse, "settings": settings, "load": load, "load_draft": load_draft}


if __name__ == "__main__":
    serve(prepare)
