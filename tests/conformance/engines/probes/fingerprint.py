"""Tells whether a config's setting reached an engine's model. If two configs build the same modules, it did not."""

import dataclasses
import enum
import hashlib
from typing import Any

import torch
from torch.nn import Module

# These hold the config itself, whether or not anything reads it.
CONFIG_HOLDERS = ("config", "hf_config", "text_config", "model_config", "vllm_config", "quant_config")
# A class may note these and never pass them to its rotary embedding, which is compared by its tables instead.
NOTED_ONLY = ("rope_theta", "rope_scaling", "rope_parameters", "partial_rotary_factor", "max_position_embeddings")
# Layers keep settings in helpers, such as an attention backend or a router, which have helpers of their own.
HELPER_DEPTH = 2
ROTARY_TABLES = ("cos_sin_cache", "inv_freq")
COMPARED_POSITIONS = 64


def describe(value: Any, depth: int) -> Any:
    if isinstance(value, (bool, int, float, str, enum.Enum)):
        return value
    if isinstance(value, (list, tuple)):
        return [describe(item, depth) for item in value]
    is_helper = dataclasses.is_dataclass(value) or type(value).__name__.endswith(("Impl", "Router", "Config"))
    return attributes(value, depth - 1) if is_helper and depth else None


def attributes(holder: Any, depth: int) -> dict[str, Any]:
    if hasattr(holder, "model_type") or type(holder).__name__ == "VllmConfig":
        return {}
    names = getattr(holder, "__dict__", None) or getattr(holder, "__struct_fields__", ())
    kept = [name for name in names if name not in CONFIG_HOLDERS + NOTED_ONLY and "name_or_path" not in name]
    return {name: describe(getattr(holder, name), depth) for name in kept}


def fingerprint(model: Module) -> str:
    digest = hashlib.sha256()
    for name, module in model.named_modules():
        shapes = {leaf: list(parameter.shape) for leaf, parameter in module.named_parameters(recurse=False)}
        digest.update(repr((name, type(module).__name__, attributes(module, HELPER_DEPTH), shapes)).encode())
        for table in (getattr(module, leaf, None) for leaf in ROTARY_TABLES):
            if isinstance(table, torch.Tensor):
                digest.update(table[:COMPARED_POSITIONS].float().numpy().tobytes())
    return digest.hexdigest()
