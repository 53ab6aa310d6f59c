"""Runs a command for its time and peak memory, and prints a table's row."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

NARROWCAST = os.environ["NARROWCAST"]
Command = list[str | Path]
# A process's peak memory starts at its parent's, so a bare interpreter launches each command.
MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, text=True)
own_figure = child.stdout.read().rpartition("seconds=")
_, status, usage = os.wait4(child.pid, 0)
print(own_figure[2].strip() if own_figure[1] else time.perf_counter() - start, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


def measure(command: Command) -> tuple[float, float]:
    """Seconds, and peak resident MiB. A command that ends by printing `seconds=X` has timed itself."""
    done = subprocess.run([sys.executable, "-S", "-c", MEASURE, *command], capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{command} failed:\n{done.stderr}")
    seconds, mebibytes = map(float, done.stdout.split())
    return seconds, mebibytes


def heading(baseline: str) -> None:
    print(f"\n| run | seconds | range | times {baseline} | peak MiB |\n|---|--:|--:|--:|--:|")


def report(name: str, runs: list[tuple[float, float]], baseline_seconds: float | None) -> None:
    seconds = sorted(run[0] for run in runs)
    median = statistics.median(seconds)
    ratio = f"{median / baseline_seconds:.2f}" if baseline_seconds else ""
    spread = f"{seconds[0]:.2f} to {seconds[-1]:.2f}"
    print(f"| {name} | {median:.2f} | {spread} | {ratio} | {max(run[1] for run in runs):.0f} |", flush=True)


def made(folder: Path, make: Callable[[Path], None]) -> Path:
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        make(folder)
    return folder
