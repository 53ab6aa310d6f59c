"""Times conversion and repacking beside `cp -r` plus `sync` and beside llm-compressor, and measures peak memory.

The contenders take turns in each round. Before each, the source is read through the page cache and the
disk is left to settle; each ends with its output on disk. Medians are reported. The benchmark fails if
narrowcast takes more memory than it planned.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import inputs
from measuring import NARROWCAST, Command, Run, Table, add_rounds_and_baseline, binaries, made, measure, median_seconds

PEER_SCHEMES = {"fp8-block": "FP8_BLOCK", "mxfp4": "MXFP4A16"}

# The peer times itself, to leave its imports out.
PEER = """
import os, sys, time
from llmcompressor import model_free_ptq
start = time.perf_counter()
kept = ["lm_head", "model.embed_tokens", "re:.*block_sparse_moe[.]gate$"]
model_free_ptq(*sys.argv[1:3], scheme=sys.argv[3], ignore=kept, max_workers=os.cpu_count(), device="cpu")
os.sync()
print(f"seconds={time.perf_counter() - start}")
"""


def settle(source: Path, out: Path) -> None:
    shutil.rmtree(out, ignore_errors=True)
    os.sync()
    subprocess.run(["cat", *source.glob("*.safetensors")], stdout=subprocess.DEVNULL, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a Mixtral-spelled folder (default: made from Granite 3.1 1B-A400M)")
    parser.add_argument("--copies", type=int, default=1, help="repeat the default model's layers, for a larger input")
    add_rounds_and_baseline(parser, rounds=5)
    parser.add_argument("--peer-rounds", type=int, default=1, help="0 leaves llm-compressor out")
    parser.add_argument("--work", type=Path, default=Path(NARROWCAST).parents[1] / "bench", help="the disk to measure")
    args = parser.parse_args()
    kimi = made(args.work / "hollow-kimi", inputs.hollow_kimi)
    source = args.model or made(args.work / f"moe-{args.copies}", lambda to: inputs.granite_as_mixtral(to, args.copies))
    adapter = made(args.work / f"lora-{source.name}", lambda to: inputs.lora_for(source, to))

    with tempfile.TemporaryDirectory(dir=args.work) as temporary:
        out = Path(temporary, "out")
        contenders: dict[str, Command] = {"cp -r, sync": ["sh", "-c", 'cp -rL "$0" "$1" && sync', source, out]}
        jobs: dict[str, Command] = {}
        for scheme in ("fp8-block", "mxfp4", "mxfp4-fp8", "nvfp4", "nvfp4-fp8", "int4"):
            jobs[f"convert {scheme}"] = ["convert", source, out, "--scheme", scheme]
        for layout in (["grouped", "--ep", "8"], ["grouped", "--tp", "4"], ["stacked"]):
            jobs[f"repack {' '.join(layout)}"] = ["repack", source, out, "--layout", *layout]
        for name, job in jobs.items():
            contenders |= {name + label: [binary, *job, "--json"] for label, binary in binaries(args.baseline).items()}
        for ranks in (["--ep", "8"], ["--tp", "4"]):
            sharded: Command = [NARROWCAST, "repack", source, out, "--layout", "vllm-sharded", *ranks, "--json"]
            contenders[f"repack vllm-sharded {' '.join(ranks)}"] = sharded
        merge: Command = ["--adapter", adapter, "--scheme", "fp8-block", "--json"]
        contenders["convert fp8-block with an adapter"] = [NARROWCAST, "convert", source, out, *merge]
        peers: dict[str, Command] = {
            f"llm-compressor {scheme}": [sys.executable, "-c", PEER, source, out, name]
            for scheme, name in PEER_SCHEMES.items()
        }
        runs: dict[str, list[Run]] = {}
        for turn in range(args.rounds):
            for name, command in (contenders | (peers if turn < args.peer_rounds else {})).items():
                settle(source, out)
                runs.setdefault(name, []).append(measure(command))

        table = Table("the copy")
        for name, results in runs.items():
            table.row(name, results, median_seconds(runs["cp -r, sync"]))
        shutil.rmtree(out)
        for label, binary in binaries(args.baseline).items():
            plan: Command = [binary, "convert", kimi, out, "--scheme", "mxfp4-fp8", "--dry-run", "--json"]
            table.row(f"planning Kimi K2{label}", [measure(plan) for _ in range(args.rounds)], None)
    table.fail_if_over_plan()


if __name__ == "__main__":
    main()
