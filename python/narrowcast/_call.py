"""Takes a call's keywords to the extension module, and its report back."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from narrowcast import _data, _native, _report
from narrowcast._errors import Error, NarrowcastWarning

# A job skips empty records, so it is given far more than it asks for: so many for each, and so many beside those.
RECORDS_PER_SEQUENCE = 16
SPARE_RECORDS = 4096
# From `call`, through the command's function, to its caller.
CALLER = 3
DATA_KEYWORDS = {
    keyword["name"]
    for command in json.loads(_native.describe())
    for keyword in command["keywords"]
    if keyword["kind"] == "data"
}


@dataclasses.dataclass(frozen=True)
class Progress:
    """How far a job has come.

    Attributes:
        stage: What it is working on, such as `converting` or `layer 3`.
        done: The work that is done: bytes in a conversion, and steps otherwise.
        total: All of it.
        job: In a batch, the job's name. `done` and `total` are then those of its stage.
    """

    stage: str
    done: int
    total: int
    job: str | None = None


ProgressFunction = Callable[[Progress], object]


def call(command: str, kind: type[_report.ReportT], keywords: dict[str, Any]) -> _report.ReportT:
    given = {name: value for name, value in keywords.items() if value is not None}
    progress = given.pop("progress", None)
    relay = None if progress is None else lambda *fields: progress(Progress(*fields))
    with contextlib.ExitStack() as cleanup:
        files = _TemporaryFiles(cleanup, given.get("scratch"))
        for name in given.keys() & DATA_KEYWORDS:
            count = _records_needed(command, given)
            given[name] = [files.data(source, count) for source in _data.sources_of(given[name])]
        if isinstance(given.get("recipe"), Mapping):
            given["recipe"] = files.recipe(given["recipe"])
        try:
            document, text, notes = _native.run(command, {name: _values(given[name]) for name in given}, relay)
        except Error as error:
            raise Error(files.hide(error.message), error.kind, error.transient) from None
    for note in notes:
        warnings.warn(files.hide(note), NarrowcastWarning, stacklevel=CALLER)
    return _report.parse(kind, files.hide(document), files.hide(text))


def _records_needed(command: str, given: dict[str, Any]) -> int | None:
    """None if a job may read them all, as it does to draw from them."""
    settings = {**recipe_keys(given.get("recipe", {})), **given}
    sequences = settings.get("sequences")
    if settings.get("seed") is not None or (sequences is None and command not in ("convert", "search")):
        return None
    return SPARE_RECORDS + RECORDS_PER_SEQUENCE * (int(str(sequences)) if str(sequences).isdigit() else 0)


def recipe_keys(recipe: _data.StrPath | Mapping[str, Any]) -> dict[str, Any]:
    return dict(recipe if isinstance(recipe, Mapping) else json.loads(_native.read_recipe(os.fspath(recipe))))


def _values(value: object) -> bool | list[str]:
    if isinstance(value, bool):
        return value
    is_list = isinstance(value, Iterable) and not isinstance(value, (str, bytes, os.PathLike))
    items = value if isinstance(value, Iterable) and is_list else [value]
    return [os.fsdecode(item) if isinstance(item, (bytes, os.PathLike)) else str(item) for item in items]


class _TemporaryFiles:
    """The files that stand for what was given in memory. Their folder is private, and is made only if it is needed."""

    def __init__(self, cleanup: contextlib.ExitStack, scratch: _data.StrPath | None) -> None:
        self._cleanup = cleanup
        self._parent = scratch if scratch is not None and os.path.isdir(scratch) else None
        self._folder: Path | None = None

    def data(self, source: _data.StrPath | _data.Records, count: int | None) -> _data.StrPath:
        return _data.save(source, self._make_folder(), count) if isinstance(source, _data.Records) else source

    def recipe(self, keys: Mapping[str, Any]) -> Path:
        path = self._make_folder() / "recipe.toml"
        path.write_text(_native.write_recipe(json.dumps(keys, default=_data.plain_data)), encoding="utf-8")
        return path

    def hide(self, text: str) -> str:
        """Leaves their names without the folder, which is gone by the time that anyone reads them."""
        return text if self._folder is None else text.replace(f"{self._folder}/", "")

    def _make_folder(self) -> Path:
        if self._folder is None:
            folder = tempfile.TemporaryDirectory(prefix="narrowcast-", dir=self._parent)
            self._folder = Path(self._cleanup.enter_context(folder)).absolute()
        return self._folder
