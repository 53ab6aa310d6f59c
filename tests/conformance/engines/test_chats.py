"""Published chat templates, as TRL collects them, give the tokens that vLLM's preprocessing gives."""

import importlib.metadata
import json
import os
import subprocess
from pathlib import Path

import chats
import pytest

FOLDER = Path(str(importlib.metadata.distribution("trl").locate_file("trl/chat_templates")))
TEMPLATES = sorted(file for file in FOLDER.glob("*.jinja") if "training" not in file.name)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bytes")
    return folder, chats.save_byte_model(folder)


@pytest.mark.parametrize("template", TEMPLATES, ids=lambda file: file.stem)
def test_chats_render_as_in_vllm(template, model, probe, tmp_path):
    folder, tokenizer = model
    source = template.read_text()
    (folder / "chat_template.jinja").write_text(source)
    [expected] = probe("vllm_chat").ask("tokens", folder=folder, templates=[source], chats=chats.CHATS)
    served = [(chat, ids) for chat, ids in zip(chats.CHATS, expected, strict=True) if ids]
    assert served
    (tmp_path / "chats.json").write_text(json.dumps([chat for chat, _ in served]))
    command = ["logits", folder, "--text", tmp_path / "chats.json", "--out", tmp_path / "logits"]
    done = subprocess.run([os.environ["NARROWCAST"], *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for found, (_, ids) in zip(chats.ids_in(tmp_path / "logits"), served, strict=True):
        assert tokenizer.decode(found, skip_special_tokens=False) == tokenizer.decode(ids, skip_special_tokens=False)
