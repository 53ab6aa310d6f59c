"""Where the verdict says that transformers loads an output, it computes with the values that we meant."""

import json
import shutil

import heads
import oracle
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENS = torch.arange(3, 51)[None]
CASES = {
    "fp8-block": ["--scheme", "fp8-block"],
    # With powers of two, every decoded value is a BF16, so the logits can be required to be equal.
    "fp8-channel": ["--scheme", "fp8-channel", "--scales", "pow2"],
    "mxfp4": ["--scheme", "mxfp4"],
    "mxfp4-fp8": ["--scheme", "mxfp4-fp8"],
    "bf16": ["--scheme", "bf16"],
    "fp8-block, a layer kept": ["--scheme", "fp8-block", "--keep", "*model.layers.1"],
    "mxfp4, attention's output kept": ["--scheme", "mxfp4", "--keep-role", "attention-output"],
    "nvfp4": ["--scheme", "nvfp4"],
    "int4": ["--scheme", "int4"],
}


def is_refused(family, case):
    """What docs/engines.md says that transformers cannot read on a CPU."""
    has_experts = any(word in family for word in ("moe", "next", "mixtral", "deepseek", "kimi", "minimax", "nemotron"))
    if case == "nvfp4" and has_experts:
        return True
    if family in ("granitemoe", "qwen3_vl_moe"):
        return case != "bf16"
    if family in ("gemma4", "llama4", "llama4_text"):
        # Their tiny models' only experts are in the layer that is kept, or in both.
        return case != "bf16" and not (family.startswith("llama4") and case == "fp8-block, a layer kept")
    if family == "deepseek_v4":
        return not case.startswith(("fp8-block", "mxfp4-fp8", "bf16"))
    if family == "gpt_oss":
        return case.startswith(("fp8", "nvfp4", "int4"))
    return family.startswith(("deepseek", "glm_moe_dsa", "kimi")) and case == "fp8-block"


def logits(family, folder):
    model_class = getattr(transformers, tiny.FAMILIES[family][0])
    model, report = model_class.from_pretrained(folder, dtype=torch.bfloat16, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"] and not report["mismatched_keys"]
    with torch.no_grad():
        return model(input_ids=TOKENS, use_cache=False).logits.float()


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def weights_only(config):
    for group in config.get("quantization_config", {}).get("config_groups", {}).values():
        group["input_activations"] = None


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_transformers_reads_what_we_wrote(tmp_path, convert, family, case):
    source = tiny.save(family, tmp_path / "source", published_names=family == "kimi_k25")
    out, report = convert(source, "--engine", "transformers", *CASES[case], may_refuse=is_refused(family, case))
    if is_refused(family, case):
        assert out is None
        return
    if family == "nemotron_h" and "partial blocks" in str(report["engines"][2]["reasons"]):
        with pytest.raises(RuntimeError, match="automatic conversion"):
            logits(family, out)
        return
    assert report["engines"][2]["status"] == "loads"

    plain = tmp_path / "plain"
    plain.mkdir()
    shutil.copy(out / "config.json", plain)
    edit_config(plain, lambda config: config.pop("quantization_config", None))
    save_file(oracle.decode(oracle.load(out)), plain / "model.safetensors", {"format": "pt"})
    edit_config(out, weights_only)

    meant, found, original = (logits(family, folder) for folder in (plain, out, source))
    assert torch.equal(found, meant)
    # Unrelated logits would be 1.4 norms apart.
    assert (meant - original).norm() <= (0 if case == "bf16" else 0.8) * original.norm()


@pytest.mark.parametrize("scheme", ["fp8-channel", "nvfp4", "int4", "mxfp4"])
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
def test_transformers_reads_a_quantized_head(tmp_path, convert, family, scheme):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f'scheme = "int4"\nscales = "pow2"\n[[rule]]\nroles = "lm-head"\nscheme = "{scheme}"\n')
    out, _ = convert(
        tiny.save(family, tmp_path / "source", published_names=False), "--engine", "transformers", "--recipe", recipe
    )
    plain, _ = convert(out, "--engine", "transformers", "--scheme", "bf16")
    edit_config(out, weights_only)
    assert torch.equal(logits(family, out), logits(family, plain))


@pytest.mark.parametrize("ending", heads.ENDINGS)
def test_other_heads_give_transformers_outputs(tmp_path, narrowcast, ending):
    head = heads.save("qwen2", ending, tmp_path / "model")
    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": TOKENS[0].tolist()}))
    narrowcast("logits", tmp_path / "model", "--text", tmp_path / "ids.jsonl", "--out", tmp_path / "found.safetensors")
    body = transformers.Qwen2Model.from_pretrained(tmp_path / "model", dtype=torch.float32)
    with torch.no_grad():
        expected = head(body(input_ids=TOKENS).last_hidden_state[0])
    assert (load_file(tmp_path / "found.safetensors")["logits.0"] - expected).abs().max() < 1e-4


def test_scales_that_odd_matrices_leave_unaligned_are_read_right(tmp_path, convert):
    source = tiny.build(
        "llama", {"hidden_size": 21, "intermediate_size": 35, "num_attention_heads": 3, "num_key_value_heads": 1}
    )
    source.save_pretrained(tmp_path / "source")
    out, _ = convert(tmp_path / "source", "--engine", "transformers", "--scheme", "fp8-channel")
    edit_config(out, weights_only)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(out).state_dict()
    stored = oracle.load(out)
    names = [name for name in stored if name.endswith("_proj.weight")]
    assert any(stored[name].numel() % 2 for name in names)
    for name in names:
        codes, scales = oracle.encode_fp8(source.state_dict()[name], (1, stored[name].shape[1]), pow2=False)
        assert torch.equal(stored[name].float(), codes.float()) and torch.equal(stored[f"{name}_scale"], scales)
        assert torch.equal(loaded[f"{name}_scale"].bfloat16(), scales.bfloat16())
