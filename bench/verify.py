"""Times verification beside transformers, and measures its memory as the model deepens and the text lengthens.

The benchmark fails if narrowcast takes more memory than it planned.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import inputs
from measuring import NARROWCAST, Command, Run, Table, add_rounds_and_baseline, binaries, made, measure

# The peer gets the candidate already decoded, and times itself, to leave its imports out.
PEER = """
import json, sys, time, torch
from transformers import AutoModelForCausalLM
start = time.perf_counter()
rows = [torch.tensor([json.loads(line)["input_ids"]]) for line in open(sys.argv[3])]
def predictions(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return [model(row).logits[0].log_softmax(-1) for row in rows]
with torch.inference_mode():
    print(torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in zip(*map(predictions, sys.argv[1:3]))]).mean())
print(f"seconds={time.perf_counter() - start}")
"""


def random_ids(file: Path, sequences: int, length: int) -> Path:
    draw = random.Random(0)
    records = ({"input_ids": draw.choices(range(49_000), k=length)} for _ in range(sequences))
    file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def weights_only(binary: str) -> list[str]:
    """The flags that leave inputs as they are, as the peer does. Early binaries do so unasked, and take no value."""
    usage = subprocess.run([binary, "verify", "--help"], capture_output=True, text=True, check=True).stdout
    return ["--activations=false"] if "--activations[=" in usage else []


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a folder (default: made from Granite 3.1 1B-A400M)")
    parser.add_argument("--copies", type=int, default=1, help="repeat the default model's layers, for a larger input")
    parser.add_argument("--no-peer", action="store_true", help="leave out transformers, which loads a model whole")
    add_rounds_and_baseline(parser, rounds=1)
    parser.add_argument("--work", type=Path, default=Path(NARROWCAST).parents[1] / "bench")
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    source = args.model or made(args.work / f"moe-{args.copies}", lambda to: inputs.granite_as_mixtral(to, args.copies))
    with tempfile.TemporaryDirectory(dir=args.work) as temporary:
        out, other, decoded, ids = (Path(temporary, name) for name in ("out", "other", "decoded", "ids.jsonl"))
        measure([NARROWCAST, "convert", source, out, "--scheme", "fp8-block"])
        # It is no plain rounding of the source, so that the baseline takes a pass of its own, as for a calibration.
        measure([NARROWCAST, "convert", out, other, "--scheme", "fp8-block", "--scales", "float"])
        table = Table("transformers")
        peer_seconds = None
        if not args.no_peer:
            measure([NARROWCAST, "convert", out, decoded, "--scheme", "bf16"])
            peer = measure([sys.executable, "-c", PEER, source, decoded, random_ids(ids, 8, 512)])
            peer_seconds = peer.seconds
            table.row("transformers, 8 x 512", [peer], peer_seconds)
        # Random tokens are for timing, so the gate is opened.
        flags: Command = ["--max-kl", "1e9", "--min-top1", "0", "--max-tensor-error", "1", "--text", ids, "--json"]
        for kind, candidate, sequences, length in [
            ("plain", out, 8, 512),
            ("other", other, 8, 512),
            ("plain", out, 1, 8192),
        ]:
            job: Command = ["verify", source, candidate, *flags]
            random_ids(ids, sequences, length)
            runs: dict[str, list[Run]] = {}
            for _ in range(args.rounds):
                for label, binary in binaries(args.baseline).items():
                    name = f"narrowcast verify, {kind}, {sequences} x {length}{label}"
                    runs.setdefault(name, []).append(measure([binary, *job, *weights_only(binary)]))
            for name, results in runs.items():
                table.row(name, results, peer_seconds if length == 512 else None)
    table.fail_if_over_plan()


if __name__ == "__main__":
    main()
