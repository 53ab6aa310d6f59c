"""Each server's own loader on each output, started with the command that narrowcast prints."""

import json

import heads
import pytest
import tiny
from client import PROGRAMS, USABLE, EngineError, verdict_of

SCHEMES = ["bf16", "fp8-block", "fp8-channel", "mxfp4", "mxfp4-fp8", "nvfp4", "nvfp4-fp8", "int4"]
MIXTURES = ["qwen3_moe", "qwen3_next", "mixtral", "granitemoe", "deepseek_v3", "deepseek_v32", "gpt_oss"]
STACKED_OR_NOT = ["qwen3_vl_moe", "qwen3_5_moe_text", "qwen3_5_moe", "glm4_moe", "glm_moe_dsa", "minimax_m2"]
STACKED_OR_NOT += ["gemma4", "kimi_k25"]
MIXTURES += STACKED_OR_NOT
# vLLM's loaders change some of their values, so they have no rank files.
TRANSFORMED = ["llama4", "deepseek_v4", "nemotron_h"]
QWEN_FAMILIES = [family for family in tiny.FAMILIES if family.startswith(("qwen3_vl", "qwen3_5"))]
RENAMED_OR_FUSED = [*QWEN_FAMILIES, "mistral3", "phi3", "glm4_moe", "minimax_m2", "gemma4_text", "gemma4", "kimi_k25"]
CASES = [(family, "") for family in tiny.FAMILIES] + [(family, "--ep 2") for family in MIXTURES + TRANSFORMED]
CASES += [
    (family, "--tp 2") for family in ("qwen3_moe", "gpt_oss", "qwen3_5", "mistral3", "phi3", "gemma4", *TRANSFORMED)
]


@pytest.mark.parametrize(("family", "ranks"), CASES)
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


@pytest.mark.parametrize("family", RENAMED_OR_FUSED)
@pytest.mark.parametrize("engine", PROGRAMS)
def test_kept_layers_and_mixed_formats_are_found_under_the_engines_names(tmp_path, probe, output, engine, family):
    rules = tmp_path / "rules.toml"
    rules.write_text('scheme = "fp8-channel"\n[[rule]]\nlayers = "0"\nscheme = "fp8-block"\n')
    recipes = [("--scheme", scheme, "--keep", "*.layers.0") for scheme in ("fp8-block", "fp8-channel")]
    recipes += [("--scheme", scheme, "--keep-role", "attention") for scheme in ("fp8-block", "fp8-channel")]
    for recipe in [*recipes, ("--recipe", rules)]:
        verdict = verdict_of(output(family, *recipe)[1], engine)
        assert verdict["status"] in USABLE, (recipe, verdict)
        assert probe(engine).ask("load", command=verdict["command"]) == [], recipe


@pytest.mark.parametrize("family", TRANSFORMED)
@pytest.mark.parametrize("engine", PROGRAMS)
def test_kept_layers_load_or_raise(probe, output, engine, family):
    for scheme in ("fp8-block", "fp8-channel", "mxfp4-fp8"):
        for kept in ("--keep *layers.0", "--keep *layers.1", "--keep-role attention", "--keep-role experts"):
            folder, report = output(family, "--scheme", scheme, *kept.split())
            verdict = verdict_of(report, engine)
            if verdict["status"] in USABLE:
                assert probe(engine).ask("load", command=verdict["command"]) == [], (scheme, kept)
            elif "wo_a" not in str(verdict["reasons"]):  # That one it raises at only with DeepGEMM.
                with pytest.raises(EngineError):
                    probe(engine).ask("load", command=f"{PROGRAMS[engine]} {folder}")


@pytest.mark.parametrize(
    "family", [family for family in tiny.FAMILIES if family.startswith(("qwen3_5", "glm", "deepseek_v4", "nemotron"))]
)
@pytest.mark.parametrize("engine", PROGRAMS)
def test_a_draft_layer_loads_unless_the_verdict_warns_of_it(probe, output, engine, family):
    recipes = [("--scheme", scheme) for scheme in SCHEMES]
    for scheme in ("fp8-block", "fp8-channel"):
        recipes += [
            ("--scheme", scheme, "--keep-role", "mtp"),
            ("--scheme", scheme, "--keep", "layers.0" if family == "deepseek_v4" else "[bm][ao]*layers.0"),
        ]
    wrong = {}
    for recipe in recipes:
        made = output(family, *recipe)
        verdict = made and verdict_of(made[1], engine)
        if not verdict or verdict["status"] not in USABLE:
            continue
        try:
            problems = probe(engine).ask("load_draft", command=verdict["command"])
        except EngineError as error:
            problems = [str(error)]
        if bool(problems) != ("speculative decoding" in str(verdict["reasons"])):
            wrong[recipe] = problems[:2]
    assert not wrong


@pytest.mark.parametrize("family", STACKED_OR_NOT + TRANSFORMED)
@pytest.mark.parametrize("engine", PROGRAMS)
def test_experts_in_either_layout(probe, output, engine, family):
    wrong = {}
    for scheme in ("bf16", "fp8-block", "fp8-channel"):
        for layout in ("stacked", "per-expert"):
            if made := output(family, "--scheme", scheme, "--layout", layout, "--engine", engine):
                wrong[scheme, layout] = probe(engine).ask("load", command=verdict_of(made[1], engine)["command"])
            else:
                is_cut = (engine, family, scheme) == ("sglang", "nemotron_h", "fp8-block")
                assert is_cut or layout == "stacked" and (scheme != "bf16" or family not in QWEN_FAMILIES)
    assert not any(wrong.values()), wrong


@pytest.mark.parametrize("family", [*RENAMED_OR_FUSED, *TRANSFORMED, "mistral", "ministral3", "glm_moe_dsa"])
@pytest.mark.parametrize("engine", PROGRAMS)
def test_scales_of_the_kv_cache_arrive_if_they_are_written(tmp_path, probe, output, engine, family):
    ids = tmp_path / "ids.jsonl"
    ids.write_text("".join(json.dumps({"input_ids": list(range(start, start + 32))}) + "\n" for start in range(4)))
    # SGLang takes no blocks for so few Mamba heads.
    for scheme in ("fp8-block", "fp8-channel")[(engine, family) == ("sglang", "nemotron_h") :]:
        _, report = output(family, "--scheme", scheme, "--engine", engine, "--kv-scales", "--calibration", ids)
        assert probe(engine).ask("load", command=verdict_of(report, engine)["command"]) == [], scheme


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma2"])
@pytest.mark.parametrize("engine", PROGRAMS)
def test_another_head_stays_exact(tmp_path, probe, report_of, engine, family):
    for ending in heads.ENDINGS if family in ("qwen2", "qwen3") else heads.ENDINGS[:3]:
        heads.save(family, ending, tmp_path / ending)
        for scheme in ("fp8-block", "fp8-channel", "mxfp4"):
            out = tmp_path / f"{ending}-{scheme}"
            report = report_of("convert", tmp_path / ending, out, "--scheme", scheme, "--keep", "*.o_proj")
            verdict = verdict_of(report, engine)
            if verdict["status"] == "refused":
                with pytest.raises(EngineError):
                    probe(engine).ask("load", command=f"{PROGRAMS[engine]} {out}")
            elif verdict["status"] != "unverified":
                assert probe(engine).ask("load", command=verdict["command"]) == [], (ending, scheme)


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


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "gpt_oss"])
@pytest.mark.parametrize("engine", PROGRAMS)
def test_a_quantized_head_or_embedding_loads_or_raises(tmp_path, probe, output, engine, family):
    for role, scheme in [("lm-head", "fp8-channel"), ("lm-head", "nvfp4"), ("embedding", "int4")]:
        rules = tmp_path / f"{role}-{scheme}.toml"
        rules.write_text(f'scheme = "int4"\n[[rule]]\nroles = "{role}"\nscheme = "{scheme}"\n')
        made = output(family, "--recipe", rules) or output(family, "--recipe", rules, "--engine", "transformers")
        if made is None:
            continue
        verdict = verdict_of(made[1], engine)
        if verdict["status"] in USABLE:
            assert probe(engine).ask("load", command=verdict["command"]) == [], (role, scheme)
        else:
            with pytest.raises(EngineError):
                probe(engine).ask("load", command=f"{PROGRAMS[engine]} {made[0]}")


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "deepseek_v3", "qwen3_next", "glm4_moe"])
@pytest.mark.parametrize("engine", PROGRAMS)
def test_what_a_search_proposes_loads(tmp_path, probe, report_of, source, output, engine, family):
    ids = tmp_path / "ids.jsonl"
    ids.write_text("".join(json.dumps({"input_ids": list(range(start, start + 32))}) + "\n" for start in range(4)))
    search = ["search", source(family), "--engine", engine, "--calibration", ids]
    curve = report_of(*search, "--size", "1GB", "--out", tmp_path / "largest.toml")["curve"]
    for fifths in (1, 2, 3, 4):
        recipe = tmp_path / f"{fifths}.toml"
        report_of(*search, "--size", curve[len(curve) * fifths // 5]["weight_bytes"], "--out", recipe)
        verdict = verdict_of(output(family, "--recipe", recipe)[1], engine)
        assert probe(engine).ask("load", command=verdict["command"]) == [], recipe.read_text()
