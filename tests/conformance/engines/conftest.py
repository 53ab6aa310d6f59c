import functools
import json
import os
import subprocess

import pytest
import tiny
from client import Probe

# Sparse attention has kernels only for its published sizes, and slices need wider matrices.
CHANGES = {
    "deepseek_v3": {"moe_intermediate_size": 256},
    "deepseek_v32": {"moe_intermediate_size": 256, "kv_lora_rank": 512, "index_n_heads": 16, "index_topk": 2048},
    "qwen3_next": {"shared_expert_intermediate_size": 256},
    "granitemoe": {"num_attention_heads": 2, "head_dim": 128, "tie_word_embeddings": True, "vocab_size": 131},
}
# Each takes over a gigabyte, so only those that were used last stay.
RUNNING_PROBES = 3


def run_narrowcast(*arguments):
    """The report, or None after an error."""
    done = subprocess.run([os.environ["NARROWCAST"], *map(str, arguments), "--json"], capture_output=True, text=True)
    assert done.returncode != 2 or " would " in done.stderr or "gpt-oss" in done.stderr, done.stderr
    return None if done.returncode == 2 else json.loads(done.stdout)


@pytest.fixture(scope="session")
def report_of():
    return run_narrowcast


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    running = {}

    def get(script, gpu="h100"):
        key = (script if "_" in script else f"{script}_probe", gpu)
        running[key] = running.pop(key, None) or Probe(*key, tmp_path_factory.mktemp("probe") / "log")
        while len(running) > RUNNING_PROBES:
            running.pop(next(iter(running))).close()
        return running[key]

    yield get
    for each in running.values():
        each.close()


@pytest.fixture(scope="session")
def source(tmp_path_factory):
    @functools.cache
    def get(family):
        folder = tmp_path_factory.mktemp(family)
        tiny.build(family, CHANGES.get(family, {})).save_pretrained(folder, save_original_format=True)
        return folder

    return get


@pytest.fixture(scope="session")
def output(tmp_path_factory, source):
    """A family's tiny model under some flags of `convert`: the folder and the report, or None if it is refused."""

    @functools.cache
    def get(family, *flags):
        folder = tmp_path_factory.mktemp("out")
        report = run_narrowcast("convert", source(family), folder, *flags)
        return report and (folder, report)

    return get
