"""Data from memory. It reaches a job as a temporary file of JSON lines, and so gives the same tokens as one."""

from __future__ import annotations

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Union

from narrowcast._errors import Error

StrPath = Union[str, "os.PathLike[str]"]
Data = Union[StrPath, "Records", Iterable[Any]]

# It ends an iterable that has no end, and is far more than a job's four million tokens take.
MAX_BYTES = 4 << 30
# One word that has a slash or a data file's extension.
NAME_OF_DATA = re.compile(r"\S*/\S*|\S+\.(jsonl?|parquet|[ct]sv|txt|gz|zst)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Records:
    """Data from memory with a name, which reports show. Several of these, and paths, can be given in one list.

    Attributes:
        records: Strings, chats, lists of token ids, or mappings such as a `datasets.Dataset` yields.
        name: A word or two, without a slash.
    """

    records: Iterable[Any]
    name: str = "in-memory"


def sources_of(data: Data) -> list[StrPath | Records]:
    """Tells a list of names from a list of records."""
    if isinstance(data, (str, os.PathLike, Records)):
        return [data]
    if hasattr(data, "itertuples") and hasattr(data, "to_dict"):
        # A DataFrame would yield the names of its columns.
        return [Records(data.to_dict("records"))]
    if isinstance(data, (Mapping, bytes)) or not isinstance(data, Iterable):
        raise Error(f"the data is a {type(data).__name__}. Give a path, or one split or list of records", "options")
    if isinstance(data, (list, tuple)):
        return list(data) if data and all(map(_is_name, data)) else [Records(data)]
    items = iter(data)
    first = list(itertools.islice(items, 1))
    if first and isinstance(first[0], (os.PathLike, Records)):
        return [*first, *items]
    return [Records(itertools.chain(first, items))]


def _is_name(item: object) -> bool:
    if isinstance(item, str):
        return bool(NAME_OF_DATA.fullmatch(item)) or os.path.exists(item)
    return isinstance(item, (os.PathLike, Records))


def save(data: Records, folder: Path, count: int | None) -> Path:
    """Writes the first `count` records, or all."""
    path = folder / f"{data.name}.jsonl"
    if path.parent != folder or path.exists():
        raise Error(f"Records are named {data.name!r}. Give each a name of its own, without a slash", "options")
    size = 0
    with open(path, "w", encoding="ascii") as file:
        for number, item in enumerate(itertools.islice(data.records, count), 1):
            size += file.write(_line(_record(item, f"record {number} of {data.name}")))
            if size > MAX_BYTES:
                raise Error(f"{data.name} is over the limit of {MAX_BYTES} bytes. Pass a sample of it", "options")
    return path


def _record(item: Any, place: str) -> Mapping[str, Any]:
    if hasattr(item, "tolist"):
        item = item.tolist()
    if isinstance(item, str):
        return {"text": item}
    if isinstance(item, Mapping):
        if item.keys() >= {"role", "content"}:
            raise Error(f"{place} is one message. Give a list of chats, each a list of messages", "options")
        return item
    if isinstance(item, (list, tuple)):
        return {"messages" if item and isinstance(item[0], Mapping) else "input_ids": item}
    raise Error(f"{place} is of type {type(item).__name__}. Give strings, chats, lists of ids or mappings", "options")


def _line(record: Mapping[str, Any]) -> str:
    fields = (f"{json.dumps(str(name))}: {_field(value)}" for name, value in record.items())
    return "{" + ", ".join(fields) + "}\n"


def _field(value: object) -> str:
    """An image or a date does no harm in a column that is not read, and is refused in one that is."""
    try:
        return json.dumps(value, default=plain_data)
    except TypeError as problem:
        return json.dumps({"unreadable": str(problem)})


def plain_data(value: object) -> object:
    """What JSON has for an array, a tensor, a path or any mapping."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a {type(value).__name__} is no JSON")
