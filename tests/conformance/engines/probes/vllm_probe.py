"""Asks vLLM, on a CPU posing as a GPU, what it makes of a command. `protocol.py` says how."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from audit import Audit, is_spare, raw
from fingerprint import fingerprint
from gpus import Gpu
from protocol import Jobs, serve
from vllm_build import configure, on_rank
from vllm_pose import pose_as

MXFP4_GROUP = 32


def parse(command: str) -> dict[str, Any]:
    """Where the command puts this node."""
    parallel = configure(command).parallel_config
    return {
        "gpus": parallel.world_size * parallel.data_parallel_size,
        "nodes": parallel.nnodes,
        "node": parallel.node_rank,
        "head": parallel.master_addr,
    }


@contextmanager
def without_values() -> Iterator[None]:
    """Builds on the meta device, where a class that moves its tower to the GPU has nothing to move."""
    with torch.device("meta"), mock.patch.object(torch.nn.Module, "to", lambda module, *_, **__: module):
        yield


def build(command: str) -> dict[str, Any]:
    """The kernels that the first rank chooses for its quantized layers, and the bytes of its parameters."""
    config = configure(command)
    with on_rank(config, 0) as loader, without_values():
        model = loader.create_model(config, config.model_config)
    dense = set()
    experts = set()
    for layer in model.modules():
        method = getattr(layer, "scheme", None) or getattr(layer, "quant_method", None)
        if "Unquantized" in type(method).__name__:
            continue
        if kernel := getattr(method, "experts_cls", None):
            experts.add(kernel.__name__)
        for name in ("fp8_linear", "kernel", "linear_kernel"):
            if kernel := getattr(method, name, None):
                dense.add(type(kernel).__name__)
    size = sum(parameter.nbytes for parameter in model.parameters())
    return {"dense": sorted(dense), "experts": sorted(experts), "bytes": size}


def cache(command: str) -> list[dict[str, Any]]:
    """What each layer of the first rank asks the cache's planner for."""
    config = configure(command)
    with on_rank(config, 0) as loader, without_values():
        loader.create_model(config, config.model_config)
        layers = config.compilation_config.static_forward_context.values()
        owners = [layer for layer in layers if not getattr(layer, "kv_sharing_target_layer_name", None)]
        requests = [layer.get_kv_cache_config(config) for layer in owners if hasattr(layer, "get_kv_cache_config")]
    return [
        {
            "manager": request.manager_cls.__name__,
            "bytes": request.spec.real_page_size_bytes,
            "tokens": request.spec.block_size,
            "dtype": str(getattr(request.spec, "dtype", None)),
        }
        for request in requests
        if request
    ]


def settings(command: str) -> str:
    config = configure(command)
    with on_rank(config, 0) as loader:
        return fingerprint(loader.create_model(config, config.model_config))


def padding(layer: Any, name: str) -> int:
    """How many elements of an expert parameter only round it up to a kernel's tile size."""
    parameter = getattr(layer, name)
    if not (hasattr(layer, "moe_config") and hasattr(parameter, "fill_on_reload")):
        return 0
    moe = layer.moe_config
    even = moe.intermediate_size_per_partition_unpadded
    # Ranks take whole groups, so the last ones run short.
    share = -(-even // MXFP4_GROUP) * MXFP4_GROUP
    width = max(0, min(share, even * moe.tp_size - share * moe.tp_rank))
    used = parameter.numel()
    if name != "w2_bias":
        used = used * width // moe.intermediate_size_per_partition
    if name != "w13_bias":
        used = used * moe.hidden_dim_unpadded // moe.hidden_dim
    return parameter.numel() - used


def audit_rank(config: Any, model_config: Any, rank: int, audit: Audit) -> None:
    with on_rank(config, rank) as loader:
        from_disk = loader.get_all_weights
        loader.get_all_weights = lambda *arguments: audit.watch(from_disk(*arguments))
        model = loader.create_model(config, model_config)
        audit.run(model, lambda: loader.load_weights(model, model_config), padding)
    for name, layer in model.named_modules():
        block = getattr(layer, "weight_block_size", None)
        # Where vLLM waives its own check, rows of scales overlap.
        if block and getattr(layer, "allow_fp8_block_shape_mismatch", False):
            parts = layer.output_partition_sizes
            if any(rows % block[0] for rows in parts[:-1]):
                audit.problems.append(f"misaligned: {name} has parts of {parts} rows")


def load(command: str) -> list[str]:
    """The audit's problems, over all ranks."""
    config = configure(command)
    audit = Audit()
    for rank in range(config.parallel_config.tensor_parallel_size):
        audit_rank(config, config.model_config, rank, audit)
    return audit.finish(Path(config.model_config.model), partial(is_spare, config.model_config.hf_text_config))


def load_draft(command: str) -> list[str]:
    """The audit's problems in the draft model of speculative decoding."""
    config = configure(f"{command} --speculative-config.method mtp --speculative-config.num_speculative_tokens 1")
    audit = Audit()
    audit_rank(config, config.speculative_config.draft_model_config, 0, audit)
    return audit.finish_draft(Path(config.model_config.model), config.model_config.hf_text_config.num_hidden_layers)


def loaded_state(config: Any, rank: int) -> dict[str, torch.Tensor]:
    with on_rank(config, rank) as loader:
        model = loader.create_model(config, config.model_config)
        loader.load_weights(model, config.model_config)
    return model.state_dict()


# Rank files must have these, but no kernel that takes unquantized inputs reads them. The ordinary loader leaves the
# scales unset, and keeps whichever shape came last.
UNREAD = ("_input_global_scale", "weight_shape")


def compare(command: str, other: str) -> dict[str, Any]:
    """How many tensors the ranks hold under one command, and those that differ in any bit under the other."""
    configs = [configure(command), configure(other)]
    count = 0
    differing = []
    for rank in range(configs[0].parallel_config.tensor_parallel_size):
        expected, found = (loaded_state(config, rank) for config in configs)
        count += len(expected)
        for name, tensor in expected.items():
            if not name.endswith(UNREAD) and not torch.equal(raw(tensor), raw(found[name])):
                differing.append(f"{name} on rank {rank}")
    return {"tensors": count, "differing": differing}


def state_shapes(command: str, rank: int) -> dict[str, str]:
    """What a rank's file must hold for `sharded_state`. This is where to start when a new release renames things."""
    from vllm.model_executor.model_loader.sharded_state_loader import ShardedStateLoader

    state = ShardedStateLoader._filter_subtensors(loaded_state(configure(command), rank))
    return {
        name: f"{t.dtype} {list(t.shape)}" + (f" = {t.item()}" if t.numel() == 1 else "") for name, t in state.items()
    }


def prepare(gpu: Gpu) -> Jobs:
    pose_as(gpu)
    return {
        "parse": parse,
        "build": build,
        "cache": cache,
        "settings": settings,
        "load": load,
        "load_draft": load_draft,
        "compare": compare,
        "state_shapes": state_shapes,
    }


if __name__ == "__main__":
    serve(prepare)
