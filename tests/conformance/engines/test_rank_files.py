"""`--layout vllm-sharded`, through vLLM's `sharded_state` loader and against its ordinary one."""

import json

import pytest
from client import PROGRAMS, EngineError, verdict_of
from test_loaders import MIXTURES, SCHEMES


def compare(tmp_path, probe, report_of, folder, ranks, gpu="h100"):
    """False if vLLM takes the checkpoint on these ranks in no layout."""
    flags = [*ranks.split(), "--gpu", gpu]
    out = tmp_path / f"ranks{len(list(tmp_path.iterdir()))}"
    report = report_of("repack", folder, out, "--layout", "vllm-sharded", "--shard-size", "300kB", *flags)
    if report is None:
        assert not report_of("check", folder, "--engine", "vllm", *flags)["passed"]
        return False
    command = verdict_of(report, "vllm")["command"]
    ordinary = command.replace(str(out), str(folder)).replace("--load-format sharded_state", "")
    found = probe("vllm", gpu).ask("compare", command=ordinary, other=command)
    assert found["tensors"] > 0 and found["differing"] == [], (folder, ranks)
    return True


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.parametrize("ranks", ["--tp 1", "--tp 2", "--ep 2", "--tp 4"])
def test_every_tensor_is_what_the_ordinary_loader_builds(tmp_path, probe, report_of, output, family, ranks):
    # Larger groups would not be whole on a rank.
    groups = {"int4": ("--group-size", "32")}
    outputs = filter(None, (output(family, "--scheme", scheme, *groups.get(scheme, ())) for scheme in SCHEMES))
    compared = [compare(tmp_path, probe, report_of, folder, ranks) for folder, _ in outputs]
    assert ranks == "--tp 4" or all(compared)


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel"])
@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_next"])
def test_measured_scales_of_the_kv_cache(tmp_path, probe, report_of, output, family, scheme):
    ids = tmp_path / "ids.jsonl"
    ids.write_text("".join(json.dumps({"input_ids": list(range(start, start + 32))}) + "\n" for start in range(4)))
    flags = ["--scheme", scheme, "--engine", "vllm", "--kv-scales", "--calibration", ids]
    assert compare(tmp_path, probe, report_of, output(family, *flags)[0], "--ep 2")


def test_stacked_and_unconverted_sources(tmp_path, probe, report_of, source, output):
    stacked, _ = output("qwen3_moe", "--scheme", "fp8-block", "--layout", "stacked")
    for folder in (stacked, source("granitemoe"), source("gpt_oss")):
        assert compare(tmp_path, probe, report_of, folder, "--ep 2")


@pytest.mark.parametrize("gpu", ["a100", "b200"])
def test_padded_experts_on_other_gpus(tmp_path, probe, report_of, output, gpu):
    for family in ("qwen3_moe", "gpt_oss"):
        assert compare(tmp_path, probe, report_of, output(family, "--scheme", "mxfp4")[0], "--tp 2", gpu)


@pytest.mark.parametrize("gpu", ["a100", "b200", "mi300x"])
def test_fp8_on_other_gpus(tmp_path, probe, report_of, output, gpu):
    for family in MIXTURES:
        if made := output(family, "--scheme", "fp8-block"):
            is_served = (family, gpu) != ("deepseek_v32", "a100")
            assert compare(tmp_path, probe, report_of, made[0], "--tp 1", gpu) == is_served


@pytest.mark.parametrize("engine", PROGRAMS)
def test_an_ordinary_loader_raises(tmp_path, probe, report_of, output, engine):
    report_of("repack", output("qwen3_moe", "--scheme", "fp8-block")[0], tmp_path, "--layout", "vllm-sharded")
    with pytest.raises(EngineError, match="weights|rank-files"):
        probe(engine).ask("load", command=f"{PROGRAMS[engine]} {tmp_path}")
