"""Quantizes Hugging Face checkpoints to FP8, MXFP4, NVFP4 or INT4, ready for vLLM and SGLang.

Each command of `narrowcast` is a function here. Its keywords are the flags, and its report's attributes are the keys of
`--json`. A check that fails is a report that has not `passed`, and any other failure raises `Error`.

    report = narrowcast.convert("Qwen/Qwen3-8B", "qwen3-fp4", scheme="mxfp4", calibration=chats)
    result = narrowcast.verify("Qwen/Qwen3-8B", "qwen3-fp4", max_kl=0.1)
    print(report.weight_bytes, result.passed)

`narrowcast.reports` has the reports' classes, and `narrowcast.ray` spreads a conversion over a cluster.
"""

from narrowcast import _native, reports
from narrowcast._call import Progress
from narrowcast._commands import (
    batch,
    capacity,
    check,
    compare,
    convert,
    doctor,
    finish,
    inspect,
    logits,
    place,
    reference,
    repack,
    search,
    verify,
)
from narrowcast._data import Records
from narrowcast._errors import Error, NarrowcastWarning

__version__ = _native.VERSION

__all__ = [
    "Error",
    "NarrowcastWarning",
    "Progress",
    "Records",
    "batch",
    "capacity",
    "check",
    "compare",
    "convert",
    "doctor",
    "finish",
    "inspect",
    "logits",
    "place",
    "reference",
    "repack",
    "reports",
    "search",
    "verify",
]
