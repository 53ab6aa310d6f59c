"""The README's Python example on the real model, and data as `datasets`, pandas and PyTorch hold it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import datasets
import pandas
import torch
from huggingface_hub import snapshot_download

import narrowcast as package

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
README = Path(__file__).parents[2] / "README.md"


def test_the_readmes_example_writes_the_commands_bytes(tmp_path, convert):
    [example] = re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL)
    saving = (
        "import json; open('in-memory.jsonl', 'w').writelines(json.dumps({'messages': c}) + '\\n' for c in chats[:64])"
    )
    subprocess.run([sys.executable, "-c", f"{example}\n{saving}"], cwd=tmp_path, check=True)
    theirs, _ = convert(MODEL, "--scheme", "mxfp4", "--calibration", tmp_path / "in-memory.jsonl")
    ours = tmp_path / "smol-fp4"
    assert json.loads((ours / "narrowcast.json").read_text())["verification"]["passed"]
    # The example has recorded its verdict in these two.
    names = set(os.listdir(theirs)) - {"README.md", "narrowcast.json"}
    assert "config.json" in names and all((ours / name).read_bytes() == (theirs / name).read_bytes() for name in names)


def test_each_librarys_data_gives_the_tokens_of_its_file(tmp_path):
    source = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])

    def tokens_of(data):
        report = package.convert(source, tmp_path / "out", scheme="mxfp4", calibration=data, dry_run=True)
        return report.calibration.fingerprint

    turns = [[("user", f"Say {number}."), ("assistant", str(number))] for number in range(20)]
    chats = datasets.Dataset.from_list([{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in turns])
    chats.to_parquet(tmp_path / "chats.parquet")
    forms = [chats, chats.to_iterable_dataset(), chats["messages"], pandas.read_parquet(tmp_path / "chats.parquet")]
    assert {tokens_of(form) for form in forms} == {tokens_of(tmp_path / "chats.parquet")}

    ids = torch.randint(1000, (20, 30), generator=torch.Generator().manual_seed(0))
    tokenized = datasets.Dataset.from_dict({"input_ids": ids.tolist()})
    tokenized.to_json(tmp_path / "ids.jsonl")
    forms = [ids, tokenized, tokenized.with_format("torch")]
    assert {tokens_of(form) for form in forms} == {tokens_of(tmp_path / "ids.jsonl")} != {tokens_of(chats)}
