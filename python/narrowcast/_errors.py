"""The package's exception and its warning."""

from __future__ import annotations

from typing import Literal


class Error(Exception):
    """A job could not be done.

    Attributes:
        message: The file, the cause and the next step.
        kind: What it is about: the `options`, a `source` that is read, a `download`, an output that the engine has
            `refused`, the `output` folder or the `device`.
        transient: Whether the same call may succeed later, as after an outage, a full disk or another run's lock.
    """

    def __init__(
        self,
        message: str,
        kind: Literal["options", "source", "download", "refused", "output", "device"],
        transient: bool = False,
    ) -> None:
        # With all of its arguments here, it survives pickling.
        super().__init__(message, kind, transient)
        self.message = message
        self.kind = kind
        self.transient = transient

    def __str__(self) -> str:
        return self.message


class NarrowcastWarning(UserWarning):
    """What the command would print as a warning."""
