"""Searches for recipes at some sizes, and scores each beside rules of thumb of the same size on other text.

The benchmark fails if narrowcast takes more memory than it planned.
"""

import argparse
import json
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from measuring import NARROWCAST, Command, Table, measure

Report = dict[str, Any]
# Each spends the budget on attention first, and ranks the groups by their layer and the model's depth.
RULES_OF_THUMB: dict[str, Callable[[int, int], int]] = {
    "first layers": lambda layer, _: layer,
    "last layers": lambda layer, _: -layer,
    "both ends": lambda layer, depth: min(layer, depth - 1 - layer),
}


def report_of(*arguments: str | Path) -> Report:
    done = subprocess.run([NARROWCAST, *arguments, "--json"], stdout=subprocess.PIPE, check=True)
    report: Report = json.loads(done.stdout)
    return report


def recipe_by_rule(searched: Report, order: Callable[[int, int], int]) -> str:
    groups = searched["groups"]
    depth = groups[-1]["layer"] + 1
    room = searched["budget_bytes"] - searched["curve"][0]["weight_bytes"]
    recipe = f"scheme = '{groups[0]['schemes'][0]['scheme']}'\n"

    def rank(group: Report) -> tuple[bool, int]:
        return group["roles"][0] not in ("query", "attention-output"), order(group["layer"], depth)

    for group in sorted(groups, key=rank):
        small, large = group["schemes"]
        if large["bytes"] - small["bytes"] <= room:
            room -= large["bytes"] - small["bytes"]
            recipe += f"[[rule]]\nroles = {group['roles']}\nlayers = {group['layer']}\nscheme = '{large['scheme']}'\n"
    return recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calibration", type=Path, help="plain text of 32 x 512 tokens, for the search")
    parser.add_argument("text", type=Path, help="other text, to judge on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--schemes", nargs=2, default=["mxfp4", "fp8-channel"], metavar=("SMALL", "LARGE"))
    parser.add_argument("--shares", nargs="+", type=float, default=[0.25], help="of the way between their sizes")
    parser.add_argument("--sequences", default="8", help="of 512 tokens, to judge on")
    parser.add_argument("--folder", type=Path, help="keeps the measurements, the recipes and the outputs")
    args = parser.parse_args()
    small, large = (report_of("capacity", args.model, "--scheme", scheme)["weight_bytes"] for scheme in args.schemes)
    with tempfile.TemporaryDirectory() as temporary:
        folder = args.folder or Path(temporary)
        recipe = folder / "recipe.toml"
        search: Command = ["search", args.model, "--out", recipe, "--overwrite", "--schemes", ",".join(args.schemes)]
        search += ["--calibration", args.calibration, "--sequences", "32"]
        times = Table(None)
        for name in ("search", "search, with saved measurements"):
            times.row(name, [measure([NARROWCAST, *search, "--size", str(large), "--json"])], None)

        predictions = {}
        for share in args.shares:
            searched = report_of(*search, "--size", str(small + int(share * (large - small))))
            predictions[f"{share}, search"] = f"{searched['predicted_kl']:.4f}"
            report_of("convert", args.model, folder / f"{share}, search", "--recipe", recipe, "--overwrite")
            for name, order in RULES_OF_THUMB.items():
                predictions[f"{share}, {name}"] = ""
                recipe.write_text(recipe_by_rule(searched, order))
                report_of("convert", args.model, folder / f"{share}, {name}", "--recipe", recipe, "--overwrite")

        judging: Command = ["--text", args.text, "--sequences", args.sequences, "--activations=false"]
        compared = report_of("compare", args.model, *(folder / name for name in predictions), *judging)
        print("\n| share and recipe | bytes | predicted KL | KL | standard error |\n|---|--:|--:|--:|--:|")
        for (name, predicted), found in zip(predictions.items(), compared["candidates"], strict=True):
            figures = f"{found['mean_kl']:.4f} | {found['kl_standard_error']:.4f}"
            print(f"| {name} | {found['weight_bytes']:,} | {predicted} | {figures} |")
    times.fail_if_over_plan()


if __name__ == "__main__":
    main()
