"""What both probes put in the place of kernel packages and of other ranks."""

import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

from torch.overrides import TorchFunctionMode


class MockImporter:
    """Answers every import from these packages with a mock."""

    def __init__(self, packages: list[str]) -> None:
        self.prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        importer: Any = self
        return ModuleSpec(name, importer, is_package=True) if f"{name}.".startswith(self.prefixes) else None

    def create_module(self, spec: ModuleSpec) -> MagicMock:
        return MagicMock(__name__=spec.name, __spec__=spec, __path__=[])

    def exec_module(self, module: MagicMock) -> None:
        pass


class AllocateOnCpu(TorchFunctionMode):
    """Some attention backends and rotary embeddings ask for the GPU by name."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)


def mock_packages(*packages: str) -> None:
    sys.meta_path.insert(0, MockImporter(list(packages)))


def process_group(rank: int, size: int) -> SimpleNamespace:
    """Loading asks a group for ranks and sizes, and sends nothing."""
    return SimpleNamespace(
        rank=rank,
        rank_in_group=rank,
        world_size=size,
        is_first_rank=rank == 0,
        is_last_rank=rank == size - 1,
        cpu_group=None,
        device_group=SimpleNamespace(rank=lambda: rank, size=lambda: size),
    )
