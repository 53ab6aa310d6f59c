import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

WORDS = ["?", "user", "assistant", *(f"w{number}" for number in range(61))]
TEMPLATE = "{% for message in messages %}{{ message.role }} {{ message.content }} {% endfor %}"


def write_llama(folder, hidden=128, layers=2):
    """A random model, with a tokenizer that splits at spaces."""
    random = np.random.default_rng(0)
    shapes = {"model.embed_tokens": (len(WORDS), hidden), "model.norm": (hidden,), "lm_head": (len(WORDS), hidden)}
    for layer in range(layers):
        for module in ("input_layernorm", "post_attention_layernorm"):
            shapes[f"model.layers.{layer}.{module}"] = (hidden,)
        for module in ("self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"):
            shapes[f"model.layers.{layer}.{module}_proj"] = (hidden, hidden)
    folder.mkdir()
    values = {name: random.normal(len(shape) == 1, 0.08, shape) for name, shape in shapes.items()}
    save_file({f"{name}.weight": tensor.astype("f2") for name, tensor in values.items()}, folder / "model.safetensors")
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": hidden // 32,
        "vocab_size": len(WORDS),
        "max_position_embeddings": 4096,
        "dtype": "float16",
    }
    lookup = {"type": "WordLevel", "vocab": {word: id for id, word in enumerate(WORDS)}, "unk_token": "?"}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer.json").write_text(json.dumps({"pre_tokenizer": {"type": "WhitespaceSplit"}, "model": lookup}))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(autouse=True)
def alone(tmp_path, monkeypatch):
    """Each test has a folder of its own, and reaches no Hub and no GPU."""
    monkeypatch.chdir(tmp_path)
    for name, value in {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hf"), "CUDA_VISIBLE_DEVICES": ""}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def llama(tmp_path):
    return lambda name, **sizes: write_llama(tmp_path / name, **sizes)


@pytest.fixture
def source(llama):
    return llama("source")


@pytest.fixture
def texts():
    random = np.random.default_rng(1)
    return [" ".join(random.choice(WORDS[3:], 30)) for _ in range(12)]


@pytest.fixture
def command():
    """Runs the command that the wheel has installed."""

    def run(*arguments):
        return subprocess.run(
            [Path(sys.executable).with_name("narrowcast"), *arguments], capture_output=True, text=True
        )

    return run


@pytest.fixture
def files_of():
    return lambda folder, pattern="*": {file.name: file.read_bytes() for file in Path(folder).glob(pattern)}
