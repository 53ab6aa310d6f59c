"""Runs commands for their time and peak memory, holds that against narrowcast's plan, and prints tables."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

NARROWCAST = os.environ["NARROWCAST"]
BASELINE = ", baseline"
MIB = 1 << 20
Command = list[str | Path]
# A process's peak memory starts at its parent's, so a bare interpreter launches each command.
MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, text=True)
output = child.stdout.read()
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
print(output)
sys.exit(status != 0)
"""


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    planned_bytes: int | None

    def is_over_plan(self) -> bool:
        return self.planned_bytes is not None and self.peak_bytes > self.planned_bytes


def add_rounds_and_baseline(parser: argparse.ArgumentParser, rounds: int) -> None:
    parser.add_argument("--baseline", type=Path, help="an earlier narrowcast binary, to take turns with this one")
    parser.add_argument("--rounds", type=int, default=rounds, help="how often each narrowcast command runs")


def binaries(baseline: Path | None) -> dict[str, str]:
    """Each binary, under what its rows' names end with."""
    return {"": NARROWCAST} | ({BASELINE: str(baseline.resolve())} if baseline else {})


def measure(command: Command) -> Run:
    """A command with `--json` is narrowcast's, and reports its plan. A peer times itself by printing `seconds=X`."""
    done = subprocess.run([sys.executable, "-S", "-c", MEASURE, *command], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stderr}")
    figures, _, output = done.stdout.partition("\n")
    seconds, peak_bytes = figures.split()
    if "--json" in command:
        return Run(float(seconds), int(peak_bytes), json.loads(output)["memory_bytes"])
    if "seconds=" in output:
        seconds = output.rpartition("seconds=")[2]
    return Run(float(seconds), int(peak_bytes), None)


def median_seconds(runs: list[Run]) -> float:
    return statistics.median(run.seconds for run in runs)


class Table:
    """Prints rows as they come. With a `yardstick`, times are also given as multiples of that run's."""

    def __init__(self, yardstick: str | None, more_columns: Sequence[str] = ()) -> None:
        self.overruns: list[str] = []
        self.has_ratios = yardstick is not None
        ratios = [f"times {yardstick}"] if self.has_ratios else []
        columns = ["seconds", "range", *ratios, "peak MiB", "planned MiB", *more_columns]
        print(f"\n| run | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")

    def row(self, name: str, runs: list[Run], yardstick_seconds: float | None, more_cells: Sequence[str] = ()) -> None:
        seconds = sorted(run.seconds for run in runs)
        median = median_seconds(runs)
        worst = max(runs, key=lambda run: (run.is_over_plan(), run.peak_bytes))
        ratio = f"{median / yardstick_seconds:.2f}" if yardstick_seconds else ""
        cells = [
            name,
            f"{median:.2f}",
            f"{seconds[0]:.2f} to {seconds[-1]:.2f}",
            *([ratio] if self.has_ratios else []),
            f"{worst.peak_bytes / MIB:.0f}",
            "" if worst.planned_bytes is None else f"{worst.planned_bytes / MIB:.0f}",
            *more_cells,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
        if worst.is_over_plan() and not name.endswith(BASELINE):
            self.overruns.append(f"{name} peaked at {worst.peak_bytes:,} bytes, and planned {worst.planned_bytes:,}")

    def fail_if_over_plan(self) -> None:
        """The baseline is not judged."""
        if self.overruns:
            sys.exit("\n".join(self.overruns))


def made(folder: Path, make: Callable[[Path], None]) -> Path:
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        make(folder)
    return folder
