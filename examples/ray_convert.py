"""Converts a checkpoint in parts on a Ray cluster, with retries, then finishes it.

    python examples/ray_convert.py SOURCE OUT --parts 16 --address auto -- --scheme mxfp4-fp8 --drop-downloads

Every node needs narrowcast on its PATH, and OUT on a file system that all of them share. A part that runs again keeps
the shards that it has already written.
"""

import argparse
import ctypes
import os
import signal
import subprocess
import sys
import time

import ray

PR_SET_PDEATHSIG = 1


def die_with_the_worker() -> None:
    """An orphan would hold its part's lock against the retry."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def run(command: list[str], pause: float) -> str:
    done = subprocess.run(command, capture_output=True, text=True, preexec_fn=die_with_the_worker)
    if done.returncode != 0:
        # Ray retries at once, which is too soon for a full disk or a busy Hub.
        time.sleep(pause)
        raise RuntimeError(done.stderr or f"{command[0]} ended with {done.returncode}")
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("out", type=os.path.abspath)
    parser.add_argument("--parts", type=int, required=True)
    parser.add_argument("--cpus", type=int, default=1, help="cores for each part")
    parser.add_argument("--retries", type=int, default=3)
    parser.add_argument("--pause", type=float, default=10, help="seconds before a part that failed runs again")
    parser.add_argument("--address", help="the cluster's (default: a running one, or else a new one on this machine)")
    parser.add_argument("--narrowcast", default="narrowcast", help="the binary")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args, flags = parser.parse_args(sys.argv[1:split]), sys.argv[split + 1 :]
    source = os.path.abspath(args.source) if os.path.exists(args.source) else args.source
    convert = [args.narrowcast, "convert", source, args.out, "--threads", str(args.cpus), *flags]

    # A wrong flag or a refused scheme would fail on every retry of every part.
    if subprocess.run([*convert, "--dry-run", "--part", f"0/{args.parts}"], stdout=subprocess.DEVNULL).returncode != 0:
        sys.exit(2)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(args.address)
    task = ray.remote(run).options(num_cpus=args.cpus, max_retries=args.retries, retry_exceptions=True)
    parts = [task.remote([*convert, "--part", f"{index}/{args.parts}"], args.pause) for index in range(args.parts)]
    ray.wait(parts, num_returns=len(parts))
    try:
        print(*ray.get(parts), sep="", end="")
        print(ray.get(task.remote([args.narrowcast, "finish", args.out], args.pause)), end="")
    except ray.exceptions.RayError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
