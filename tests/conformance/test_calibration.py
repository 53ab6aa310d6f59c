"""Calibrated checkpoints, decoded by the oracle and run by transformers."""

import json

import forward
import oracle
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from test_real_models import SMOLLM


def run(source, ids, out=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    if out:
        decoded = {name: t for name, t in oracle.decode(oracle.load(out)).items() if not name.endswith("_scale")}
        assert not model.load_state_dict(decoded, strict=False).unexpected_keys
    with torch.no_grad():
        # The default cache would forget what has left a sliding window.
        return model(ids, past_key_values=transformers.DynamicCache())


def divergence(source, candidate):
    p, q = source.logits.log_softmax(-1), candidate.logits.log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1).mean()


def test_a_little_of_the_built_in_text_helps_a_trained_model(narrowcast, convert):
    source = snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])
    text = transformers.AutoTokenizer.from_pretrained(source)(transformers.GenerationMixin.generate.__doc__)
    ids = torch.tensor([text.input_ids[:512]])
    plain = convert(source, "--scheme", "mxfp4")[0]
    calibrated = convert(source, "--scheme", "mxfp4", "--method", "gptq", "--sequences", "12")[0]
    assert narrowcast("verify", source, calibrated, "--sequences", "2")["passed"]
    expected = run(source, ids)
    assert divergence(expected, run(source, ids, calibrated)) < 0.6 * divergence(expected, run(source, ids, plain))


@pytest.mark.parametrize("case", ["llama31", "qwen2", "qwen3"])
# By default the operands may be BF16, as an engine's are, and one step of that is 1 in 256.
@pytest.mark.parametrize(("precision", "tolerance"), [(["--full-precision"], 1e-4), ([], 2**-8)])
def test_kv_scales_are_the_peaks_of_transformers_cache(tmp_path, convert, case, precision, tolerance):
    forward.save(case, tmp_path / "model")
    ids = torch.randint(128, (6, 50), generator=torch.Generator().manual_seed(0))
    # With a start token, calibration runs no sequences but these.
    ids[:, 0] = 1
    (tmp_path / "data.jsonl").write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in ids.tolist()))
    flags = ["--scheme", "mxfp4", "--calibration", tmp_path / "data.jsonl", "--sequences", "4", "--kv-scales"]
    out = convert(tmp_path / "model", *flags, *precision)[0]
    stored = oracle.load(out)
    layers = run(tmp_path / "model", ids[:4], out).past_key_values.layers
    assert len(layers) == 2
    for number, layer in enumerate(layers):
        for name, cached in (("k", layer.keys), ("v", layer.values)):
            # SGLang reads Qwen2's scales only under the attention kernel's name.
            module = "self_attn.attn" if case == "qwen2" else "self_attn"
            scale = stored[f"model.layers.{number}.{module}.{name}_scale"]
            assert scale.item() == pytest.approx(cached.abs().max().item() / 448, rel=tolerance)
