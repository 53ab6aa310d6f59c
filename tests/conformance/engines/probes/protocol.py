"""How tests talk to a probe. Importing an engine takes most of a run, so one process answers many requests.

A probe is started with the name of a GPU. Each line on its input is a JSON object with a `job` and that job's
arguments. Each line on its output has the job's `result`, or the engine's `error`, or a `gap` in the stand-ins.
"""

import json
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from gpus import GPUS, Gpu

Jobs = dict[str, Callable[..., Any]]

# No usage statistics, no probing for an outside address, and no real GPU.
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "HIP_VISIBLE_DEVICES": "",
}
# Such an error says nothing about the engine, and must never pass for a refusal.
STAND_IN_FELL_SHORT = re.compile("NVIDIA driver|CUDA driver|No CUDA GPUs|SimpleNamespace|MagicMock|no stand-in")
LONGEST_MESSAGE = 600


def describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    in_engine = [frame for frame in frames if re.search("/(vllm|sglang)/", frame.filename)]
    frame = (in_engine or frames)[-1]
    message = " ".join(f"{type(error).__name__}: {error}".split())[:LONGEST_MESSAGE]
    return f"{message} ({Path(frame.filename).name}:{frame.lineno})"


def serve(prepare: Callable[[Gpu], Jobs]) -> None:
    # Engines print, so answers get the real output to themselves.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    logging.disable(logging.ERROR)
    os.environ.update(ENVIRONMENT)
    jobs = prepare(GPUS[sys.argv[1]])
    for line in sys.stdin:
        request = json.loads(line)
        job = jobs[request.pop("job")]
        try:
            answer = {"result": job(**request)}
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            is_gap = isinstance(error, ImportError) or STAND_IN_FELL_SHORT.search(str(error))
            answer = {"gap" if is_gap else "error": describe(error)}
        print(json.dumps(answer), file=answers, flush=True)
