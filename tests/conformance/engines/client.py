"""Starts a probe in its engine's environment, and puts requests to it. `probes/protocol.py` has the other side."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

PROBES = Path(__file__).parent / "probes"
USABLE = ("loads", "caveat", "unverified")
PROGRAMS = {"vllm": "vllm serve", "sglang": "python -m sglang.launch_server --model-path"}


class EngineError(Exception):
    """The engine's own code raised."""


class Probe:
    def __init__(self, script: str, gpu: str, log: Path) -> None:
        engine = script.partition("_")[0]
        command = [os.environ[f"{engine.upper()}_PYTHON"], "-B", str(PROBES / f"{script}.py"), gpu]
        self.log = log
        with log.open("w") as errors:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True
            )

    def ask(self, job: str, **arguments: Any) -> Any:
        assert self.process.stdin and self.process.stdout
        print(json.dumps({"job": job, **arguments}, default=str), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, f"the probe ended; see {self.log}"
        answer = json.loads(line)
        assert "gap" not in answer, f"a stand-in fell short: {answer['gap']}; see {self.log}"
        if "error" in answer:
            raise EngineError(answer["error"])
        return answer["result"]

    def close(self) -> None:
        self.process.communicate()


def verdict_of(report: dict[str, Any], engine: str) -> dict[str, Any]:
    return next(verdict for verdict in report["engines"] if verdict["engine"] == engine)
