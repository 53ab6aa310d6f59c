"""Calibrates beside llm-compressor's GPTQ: time, peak memory, and mean KL on each of some texts.

Each text is judged for the weights alone, and the first also as vLLM serves it on each of some GPUs.
The benchmark fails if narrowcast takes more memory than it planned.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from measuring import NARROWCAST, Command, Run, Table, add_rounds_and_baseline, binaries, measure

SERVING_GPUS = ["A100", "H100", "B200"]
PEER_SCHEMES = {"mxfp4": "MXFP4A16", "nvfp4": "NVFP4A16", "int4": "W4A16"}

# The peer times itself, to leave its imports and the loading of the model out.
PEER = """
import sys, time
from compressed_tensors.quantization import preset_name_to_scheme
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.gptq import GPTQModifier
from transformers import AutoModelForCausalLM, AutoTokenizer
source, out, text, preset = sys.argv[1:]
scheme = preset_name_to_scheme(preset, ["Linear"])
if preset == "W4A16":
    scheme.weights.group_size = 32
tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModelForCausalLM.from_pretrained(source, dtype="auto")
ids = tokenizer(open(text).read(), add_special_tokens=False).input_ids
rows = [{"input_ids": ids[at : at + 512], "attention_mask": [1] * 512} for at in range(0, 32 * 512, 512)]
start = time.perf_counter()
recipe = GPTQModifier(ignore=["lm_head", "re:.*[.]gate$"], config_groups={"group_0": scheme})
oneshot(model, processor=tokenizer, dataset=Dataset.from_list(rows), recipe=recipe, num_calibration_samples=32)
model.save_pretrained(out, save_compressed=True)
print(f"seconds={time.perf_counter() - start}")
"""


def mean_kl(source: str, candidate: Path, text: Path, *flags: str) -> str:
    command: Command = [NARROWCAST, "verify", source, candidate, "--text", text, "--sequences", "8", "--json", *flags]
    return f"{json.loads(subprocess.run(command, capture_output=True).stdout)['mean_kl']:.3f}"


def divergences(source: str, candidate: Path, texts: list[Path]) -> list[str]:
    of_weights = [mean_kl(source, candidate, text, "--activations=false") for text in texts]
    return of_weights + [mean_kl(source, candidate, texts[0], "--gpu", gpu) for gpu in SERVING_GPUS]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="plain text of over 34 x 512 tokens")
    parser.add_argument("texts", type=Path, nargs="+", help="to judge on, up to 8 x 512 tokens of each")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--scheme", default="mxfp4", help="the peer runs for mxfp4, nvfp4 and int4, which has groups of 32"
    )
    parser.add_argument("--no-peer", action="store_true", help="leave llm-compressor out")
    add_rounds_and_baseline(parser, rounds=1)
    args = parser.parse_args()
    table = Table(None, [text.name for text in args.texts] + SERVING_GPUS)
    with tempfile.TemporaryDirectory() as temporary:
        out = Path(temporary, "out")

        def take_turns(contenders: dict[str, Command], rounds: int) -> None:
            runs: dict[str, list[Run]] = {name: [] for name in contenders}
            for _ in range(rounds):
                for name, command in contenders.items():
                    shutil.rmtree(out, ignore_errors=True)
                    runs[name].append(measure(command))
                    if len(runs[name]) == rounds:
                        table.row(name, runs[name], None, divergences(args.model, out, args.texts))

        plain: Command = ["convert", args.model, out, "--scheme", args.scheme, "--json"]
        if args.scheme == "int4":
            plain += ["--group-size", "32"]
        calibrated: Command = [*plain, "--calibration", args.calibration, "--sequences", "32"]
        for name, job in [("plain rounding", plain), ("narrowcast", calibrated)]:
            take_turns({name + label: [binary, *job] for label, binary in binaries(args.baseline).items()}, args.rounds)
        if args.scheme in PEER_SCHEMES and not args.no_peer:
            peer: Command = [sys.executable, "-c", PEER, args.model, out, args.calibration, PEER_SCHEMES[args.scheme]]
            take_turns({"llm-compressor": peer}, 1)
    table.fail_if_over_plan()


if __name__ == "__main__":
    main()
