"""Converts a checkpoint in parts on a Ray cluster, with retries, then finishes it.

    python examples/ray_convert.py SOURCE OUT --parts 16 --address auto -- --scheme mxfp4-fp8 --drop-downloads

Every node needs the narrowcast package, and OUT on a file system that all of them share. A part that runs again keeps
the shards that it has already written.
"""

import argparse
import os
import sys
from typing import Any

import ray

import narrowcast
import narrowcast.ray


def keywords_of(flags: list[str]) -> dict[str, Any]:
    """`--keep a --keep=b --drop-downloads` is `keep=["a", "b"], drop_downloads=True`."""
    values: dict[str, list[str]] = {}
    current: list[str] = []
    for word in flags:
        if word.startswith("--"):
            name, *inline = word[2:].split("=", 1)
            current = values.setdefault(name.replace("-", "_"), [])
            current += inline
        else:
            current.append(word)
    return {name: given[0] if len(given) == 1 else given or True for name, given in values.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source")
    parser.add_argument("out")
    parser.add_argument("--parts", type=int, required=True)
    parser.add_argument("--cpus", type=int, default=1, help="cores for each part")
    parser.add_argument("--retries", type=int, default=3)
    parser.add_argument("--pause", type=float, default=10, help="seconds before a part that failed runs again")
    parser.add_argument("--address", help="the cluster's (default: a running one, or else a new one on this machine)")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = vars(parser.parse_args(sys.argv[1:split]))

    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    ray.init(args.pop("address"))
    try:
        print(narrowcast.ray.convert(**args, **keywords_of(sys.argv[split + 1 :])))
    except (narrowcast.Error, TypeError, ray.exceptions.RayError) as error:
        parser.exit(2, f"error: {error}\n")


if __name__ == "__main__":
    main()
