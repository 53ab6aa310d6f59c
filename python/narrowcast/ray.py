"""Converts a checkpoint in parts on a Ray cluster. Every node needs this package, and the driver needs Ray."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import tempfile
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import narrowcast
from narrowcast import _native
from narrowcast._call import recipe_keys
from narrowcast._data import StrPath
from narrowcast.reports import FinishReport

__all__ = ["convert"]

# The options that may name a small file of the driver's, which then travels with each task.
SMALL_FILES = ("loads", "gpu")


def convert(
    source: StrPath, out: StrPath, *, parts: int, cpus: int = 1, retries: int = 3, pause: float = 10, **options: Any
) -> FinishReport:
    """Runs each part of a conversion as a task, and then finishes it.

    The workers get the driver's `HF_*` variables, its Hub token and its recipe, and all read one commit of a Hub id.

    Args:
        source: A Hub id, or a folder that every node has.
        out: A folder on a file system that all nodes share.
        parts: How many tasks share the shards.
        cpus: The cores of each.
        retries: How often a task runs again after a transient error, and how often after the loss of its worker.
        pause: The seconds between an error and the next attempt.
        **options: Those of `narrowcast.convert`, which are checked here before any task starts.
    """
    import ray

    for name in options.keys() & {"part", "dry_run", "progress"}:
        raise narrowcast.Error(f"{name} is not for a conversion on Ray. Leave it out", "options")
    options = {"threads": cpus, **options}
    out = os.path.abspath(out)
    plan = narrowcast.convert(source, out, **options, part=f"0/{parts}", dry_run=True)
    source = _for_any_node(source, [plan.pinned_source, *plan.adapters])
    if "recipe" in options:
        options["recipe"] = recipe_keys(options["recipe"])
    if plan.recipe.adapters:
        options["adapter"] = [_for_any_node(adapter, plan.adapters) for adapter in plan.recipe.adapters]
    named = {name: getattr(plan.recipe, name) for name in SMALL_FILES}
    files = {name: Path(path) for name, path in named.items() if path is not None and os.path.isfile(path)}
    worker = _Worker(
        _hub_variables(), {name: (path.name, path.read_bytes()) for name, path in files.items()}, retries, pause
    )

    task = ray.remote(_run).options(num_cpus=cpus, max_retries=retries)
    pending = [
        task.remote(worker, "convert", source, out, **options, part=f"{index}/{parts}") for index in range(parts)
    ]
    # The other parts' work is kept for a rerun, so they go on even if one fails.
    ray.wait(pending, num_returns=len(pending))
    for result in ray.get(pending):
        _unless_error(result)
    report: FinishReport = _unless_error(ray.get(task.remote(dataclasses.replace(worker, files={}), "finish", out)))
    return report


def _for_any_node(model: StrPath, pinned_names: list[str]) -> str:
    """A folder's absolute path, or a Hub id with the commit that the driver saw."""
    if os.path.exists(model):
        return os.path.abspath(model)
    name = os.fspath(model)
    return next((pinned for pinned in pinned_names if pinned.split("@")[0] == name.split("@")[0]), name)


def _hub_variables() -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    token = _native.hub_token()
    return variables if token is None else {**variables, "HF_TOKEN": token}


def _unless_error(result: Any) -> Any:
    if isinstance(result, narrowcast.Error):
        raise result
    return result


@dataclasses.dataclass(frozen=True, repr=False)
class _Worker:
    """What a task takes from the driver. It is an argument, since Ray's dashboard shows a runtime environment."""

    variables: dict[str, str]
    files: dict[str, tuple[str, bytes]]
    retries: int
    pause: float

    @contextlib.contextmanager
    def set_up(self) -> Iterator[dict[str, Path]]:
        """Gives the options that name its files. The process may run others' tasks later, so nothing stays."""
        earlier = {name: os.environ[name] for name in self.variables if name in os.environ}
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            # The driver's dry run has shown them.
            warnings.simplefilter("ignore", narrowcast.NarrowcastWarning)
            for name, content in self.files.values():
                Path(folder, name).write_bytes(content)
            os.environ.update(self.variables)
            try:
                yield {option: Path(folder, name) for option, (name, _) in self.files.items()}
            finally:
                for name in self.variables:
                    del os.environ[name]
                os.environ.update(earlier)


def _run(worker: _Worker, command: str, *arguments: Any, **options: Any) -> Any:
    """Gives the report, or the last error."""
    with worker.set_up() as files:
        attempts_left = worker.retries
        while True:
            try:
                return getattr(narrowcast, command)(*arguments, **{**options, **files})
            except narrowcast.Error as error:
                if not error.transient or attempts_left <= 0:
                    return error
            attempts_left -= 1
            time.sleep(worker.pause)
