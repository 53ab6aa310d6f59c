"""With default flags, transformers reads an output whole or raises, and we read a tied head as it does."""

import json

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENS = torch.arange(3, 51)[None]
SCHEMES = ["fp8-block", "fp8-channel", "mxfp4", "mxfp4-fp8", "bf16"]


def load(family, folder, dtype=torch.bfloat16):
    model_class = getattr(transformers, tiny.FAMILIES[family][0])
    model, report = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"] and not report["mismatched_keys"]
    return model


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_transformers_loads_an_output_whole_or_quotes_why_not(tmp_path, convert, family, scheme):
    source = tiny.save(family, tmp_path / "source", published_names=True)
    # Both expectations are from the table in docs/engines.md.
    is_refused = family == "gpt_oss" and scheme.startswith("fp8")
    is_stopped = (family in ("granitemoe", "qwen3_vl_moe") and scheme != "bf16") or (
        family.startswith(("deepseek", "glm_moe_dsa")) and scheme == "fp8-block"
    )
    out, report = convert(source, "--scheme", scheme, may_refuse=is_refused)
    if is_refused:
        assert out is None
        return
    assert report["engines"][2]["status"] == ("refused" if is_stopped else "loads")
    if not is_stopped:
        load(family, out)
    else:
        with pytest.raises(ValueError, match="narrowcast stops this load"):
            load(family, out)


def test_a_trained_head_under_a_tied_config_is_the_one_that_counts(tmp_path, convert, narrowcast):
    source = tmp_path / "source"
    tiny.build("qwen3", {}).save_pretrained(source)
    weights = load_file(source / "model.safetensors")
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].flip(0)
    save_file(weights, source / "model.safetensors", {"format": "pt"})
    with torch.no_grad():
        expected = load("qwen3", source, torch.float32)(input_ids=TOKENS).logits[0]
        converted = load("qwen3", convert(source, "--scheme", "bf16")[0], torch.float32)
        assert not converted.config.tie_word_embeddings
        assert torch.equal(converted(input_ids=TOKENS).logits[0], expected)

    (tmp_path / "ids.jsonl").write_text(json.dumps({"input_ids": TOKENS[0].tolist()}))
    narrowcast("logits", source, "--text", tmp_path / "ids.jsonl", "--out", tmp_path / "logits.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "logits.safetensors")["logits.0"], expected, atol=1e-4, rtol=0)


def test_transformers_stops_at_experts_that_are_quantized_in_some_layers_only(tmp_path, convert):
    source = tiny.save("mixtral", tmp_path / "source", published_names=True)
    out = convert(source, "--scheme", "mxfp4", "--keep", "*.layers.0.*")[0]
    with pytest.raises(ValueError, match="narrowcast stops this load"):
        load("mixtral", out)
