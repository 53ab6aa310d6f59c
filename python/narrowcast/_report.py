"""Builds a report's objects from its JSON."""

from __future__ import annotations

import dataclasses
import functools
import json
import typing
from typing import Any, TypeVar

ReportT = TypeVar("ReportT", bound="Report")

_fields = functools.cache(typing.get_type_hints)


class Report:
    """A command's whole report. `str` gives the summary that the command prints."""

    _json = "{}"
    _text = ""

    def to_json(self) -> str:
        """What `--json` prints."""
        return self._json

    def to_dict(self) -> dict[str, Any]:
        """The same as plain data."""
        return dict(json.loads(self._json))

    def __str__(self) -> str:
        return self._text

    def __bool__(self) -> bool:
        """False if a check has failed, so that `assert verify(...)` is no trap."""
        return bool(getattr(self, "passed", True))


def parse(kind: type[ReportT], document: str, text: str) -> ReportT:
    report: ReportT = _build(kind, json.loads(document))
    # The class is frozen.
    vars(report).update(_json=document, _text=text)
    return report


def _build(kind: Any, value: Any) -> Any:
    """JSON leaves out some keys that are null or empty."""
    origin = typing.get_origin(kind)
    arguments = typing.get_args(kind)
    if origin is list:
        return [_build(arguments[0], item) for item in value or []]
    if value is None:
        return None
    if origin is typing.Union:
        return _build(arguments[0], value)
    if origin is dict:
        return {key: _build(arguments[1], item) for key, item in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return kind(**{name: _build(field, value.get(name)) for name, field in _fields(kind).items()})
    return value
