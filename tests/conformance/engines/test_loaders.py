"""Each server's own loader on each output, started with the command that narrowcast prints."""

import shutil

import pytest
import tiny
import transformers
from client import PROGRAMS, USABLE, EngineError, verdict_of

SCHEMES = ["bf16", "fp8-block", "fp8-channel", "mxfp4", "mxfp4-fp8"]
MIXTURES = ["qwen3_moe", "qwen3_next", "mixtral", "granitemoe", "deepseek_v3", "deepseek_v32", "gpt_oss"]
CASES = [(family, "") for family in tiny.FAMILIES] + [(family, "--ep 2") for family in MIXTURES]


@pytest.mark.parametrize(("family", "ranks"), [*CASES, ("qwen3_moe", "--tp 2"), ("gpt_oss", "--tp 2")])
@pytest.mark.parametrize("engine", PROGRAMS)
def test_what_is_said_to_load_does_and_the_rest_raises(probe, output, engine, family, ranks):
    recipes = [("--scheme", scheme, *ranks.split()) for scheme in SCHEMES]
    recipes.append(("--scheme", "mxfp4-fp8", "--engine", engine, *ranks.split()))
    outputs = [made for recipe in recipes if (made := output(family, *recipe))]
    assert outputs
    for folder, report in outputs:
        verdict = verdict_of(report, engine)
        if verdict["status"] in USABLE:
            assert probe(engine).ask("load", command=verdict["command"]) == [], report["recipe"]
        elif not ranks:
            with pytest.raises(EngineError):
                probe(engine).ask("load", command=f"{PROGRAMS[engine]} {folder}")


@pytest.mark.parametrize("engine", PROGRAMS)
def test_a_kept_role_is_found_under_the_names_of_a_class_without_a_row(tmp_path, probe, report_of, engine):
    rotary = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20], "mrope_interleaved": True}
    tower = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 256}
    config = transformers.Qwen3VLConfig(
        text_config=tiny.COMMON | {"rope_parameters": rotary},
        vision_config=tower | {"deepstack_visual_indexes": [0]},
    )
    transformers.Qwen3VLForConditionalGeneration(config).bfloat16().save_pretrained(tmp_path / "model")
    report = report_of(
        "convert", tmp_path / "model", tmp_path / "out", "--scheme", "fp8-block", "--keep-role", "attention"
    )
    shutil.rmtree(tmp_path / "model")
    assert probe(engine).ask("load", command=verdict_of(report, engine)["command"]) == []


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize(("engine", "flag"), [("vllm", "--runner pooling"), ("sglang", "--is-embedding")])
def test_a_backbone_without_a_head_loads_for_embeddings(tmp_path, probe, report_of, engine, flag, is_tied):
    model = tiny.build("qwen3", {"tie_word_embeddings": is_tied})
    model.model.save_pretrained(tmp_path / "model")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(tmp_path / "model")
    report = report_of("convert", tmp_path / "model", tmp_path / "out", "--scheme", "fp8-block", "--keep", "*.o_proj")
    assert any(flag in warning for warning in report["warnings"])
    problems = probe(engine).ask("load", command=f"{verdict_of(report, engine)['command']} {flag}")
    # SGLang builds a head even for embeddings, and never reads it.
    unused = ["unwritten: lm_head.weight[0:128, 0:256] of [128, 256]"] if engine == "sglang" and not is_tied else []
    assert problems == unused
