"""Follows a checkpoint's tensors through an engine's loader.

It says nothing about values, such as a swapped gate and up, or about shapes that only a kernel rejects. It reports:

    unwritten   all or part of a parameter received nothing
    dropped     all or part of a checkpoint's tensor reached no parameter on any rank
    cast        quantized codes were copied into another dtype, or plain values into codes
"""

import re
from collections.abc import Callable, Iterable
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors import safe_open
from torch.nn import Module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

Weights = Iterable[tuple[str, torch.Tensor]]

# These parameters have defaults.
KV_CACHE_SCALE = re.compile(r"\.(q|k|v|prob)_(scale|zero_point)$")
# SGLang discards its experts' tables of groups after loading, and takes q_a_proj's global scales for the fused layer.
NEVER_USED = re.compile(r"unwritten: \S*\.w(13|2)_\w*g_idx|dropped: \S*\.kv_a_proj_with_mqa\.\w*global_scale$")
UNUSED_IF_WEIGHT_ONLY = re.compile(r"unwritten: \S*\.w(13|2)_input_global_scale")


def raw(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, with a last axis of bytes."""
    return tensor.detach().unsqueeze(-1).view(torch.uint8)


class Audit(TorchDispatchMode):
    """Follows one checkpoint's tensors through every torch operation of a loader, on all ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.problems: list[str] = []
        self.arrived: set[str] = set()
        self.read: dict[str, torch.Tensor] = {}  # One flag per byte of each checkpoint tensor.
        self.flags: WeakKeyDictionary[torch.UntypedStorage, torch.Tensor] = WeakKeyDictionary()
        self.sources: WeakKeyDictionary[torch.UntypedStorage, set[str]] = WeakKeyDictionary()

    def watch(self, weights: Weights) -> Weights:
        for name, mapped in weights:
            tensor = mapped.clone()  # A storage of its own identifies it and all its views.
            flags = self.read.setdefault(name, torch.zeros(tensor.nbytes, dtype=torch.bool))
            self.flags[tensor.untyped_storage()] = flags
            self.sources[tensor.untyped_storage()] = {name}
            yield name, tensor

    def origin(self, *tensors: torch.Tensor) -> set[str]:
        return {name for t in tensors for name in self.sources.get(t.untyped_storage(), ())}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if op.is_view:
            return result
        inputs = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        for t in inputs:
            if (flags := self.flags.get(t.untyped_storage())) is not None:
                strides = [step * t.itemsize for step in t.stride()]
                start = t.storage_offset() * t.itemsize
                flags.as_strided([*t.shape, t.itemsize], [*strides, 1], start).fill_(True)
        for t in filter(torch.is_tensor, tree_leaves(result)):
            self.sources[t.untyped_storage()] = self.origin(*inputs)
        if op is torch.ops.aten._local_scalar_dense.default:  # Scalars travel as Python numbers.
            self.arrived |= self.origin(*inputs)
        if op is torch.ops.aten.copy_.default:
            into, source = inputs
            exact = source.dtype in (into.dtype, torch.float8_e8m0fnu)  # E8M0 widens by value.
            if not exact and 1 in (into.itemsize, source.itemsize):
                change = f"from {source.dtype} to {into.dtype}"
                self.problems += [f"cast: {name} {change}" for name in self.origin(source)]
        return result

    def run(self, model: Module, load: Callable[[], Any], padding: Callable[[Module, str], int]) -> None:
        """Load twice, over different poison: a byte that differs between the two was never written.

        `padding(layer, parameter_name)` is how many elements the engine leaves unused on purpose.
        """

        def load_over(poison: int) -> dict[str, torch.Tensor]:
            for parameter in model.parameters():
                raw(parameter).fill_(poison)
            with self:
                load()
            return {name: raw(parameter) for name, parameter in model.named_parameters()}

        first = {name: data.clone() for name, data in load_over(0x00).items()}
        for name, second in load_over(0xFF).items():
            holes = (first[name] != second).any(-1)
            layer, _, leaf = name.rpartition(".")
            if not holes.any() or KV_CACHE_SCALE.search(name):
                continue
            if holes.sum() > padding(model.get_submodule(layer), leaf):
                box = ", ".join(f"{axis.min()}:{axis.max() + 1}" for axis in holes.nonzero().T)
                self.problems.append(f"unwritten: {name}[{box}] of {list(holes.shape)}")
        self.arrived |= self.origin(*model.parameters(), *model.buffers())

    def finish_draft(self, folder: Path, layers: int) -> list[str]:
        """The problems of a draft model, which takes its embedding and its head from a target of so many layers."""
        problems = self.finish(folder, lambda name: not name.startswith(("mtp.", f"model.layers.{layers}.")))
        return [problem for problem in problems if not re.search(r"embed_tokens|lm_head|shared_head\.head", problem)]

    def finish(self, folder: Path, may_go_unread: Callable[[str], bool]) -> list[str]:
        """All the problems, once every rank has been loaded."""
        names_by_file = [safe_open(file, "pt").keys() for file in sorted(folder.glob("*.safetensors"))]
        for name in chain.from_iterable(names_by_file):
            if may_go_unread(name):
                continue
            if name not in self.arrived:
                self.problems.append(f"dropped: {name}")
            elif unread := int((~self.read[name]).sum()):
                self.problems.append(f"dropped: {unread} of {len(self.read[name])} bytes of {name}")
        has_input_scales = any(name.endswith("input_global_scale") for name in chain.from_iterable(names_by_file))
        harmless = [NEVER_USED] if has_input_scales else [NEVER_USED, UNUSED_IF_WEIGHT_ONLY]
        return [
            problem for problem in dict.fromkeys(self.problems) if not any(known.match(problem) for known in harmless)
        ]


def is_spare(config: Any, name: str) -> bool:
    """Draft layers, the copy of a tied head and unused keys may go unread. `config` is that of the text model."""
    layer = re.search(r"(?:model|language_model)\.layers\.(\d+)\.self_attn\.[kv]_", name)
    if layer and int(layer[1]) >= config.num_hidden_layers - getattr(config, "num_kv_shared_layers", 0):
        return True
    drafts = range(getattr(config, "num_nextn_predict_layers", 0))
    roots = ("mtp.", *(f"model.layers.{config.num_hidden_layers + index}." for index in drafts))
    tied = getattr(config, "tie_word_embeddings", False)
    return name.startswith(roots) or (tied and name.endswith("lm_head.weight"))
