"""Adapters of every kind that is merged, as PEFT saves and merges them."""

import oracle
import pytest
import tiny
import torch
from peft import LoraConfig, PeftModel, get_peft_model

ATTENTION = ["q_proj", "v_proj"]
STACKS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
PATTERNS = {
    "rank_pattern": {"layers.1.self_attn.q_proj": 8, "down_proj": 2},
    "alpha_pattern": {r"layers\.0\..*_proj": 3, "^model.layers.1.mlp.up_proj": 40},
}
KINDS = {
    "plain": ("llama", {"target_modules": "all-linear"}),
    "patterns": ("llama", {"target_modules": "all-linear"} | PATTERNS),
    "rslora": ("llama", {"target_modules": "all-linear", "use_rslora": True} | PATTERNS),
    "dora": ("llama", {"target_modules": "all-linear", "use_dora": True}),
    "embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
    "dora on embeddings": ("llama", {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "modules to save": ("llama", {"target_modules": ATTENTION, "modules_to_save": ["lm_head", "norm", "o_proj"]}),
    "a copy of a tied head": ("qwen3", {"target_modules": ATTENTION, "modules_to_save": ["lm_head"]}),
    "a copy of a tied embedding": ("qwen3", {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"]}),
    "copies that stay tied": (
        "qwen3",
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "tokens": ("llama", {"target_modules": ATTENTION, "trainable_token_indices": [3, 127, 5]}),
    "tied tokens": ("qwen3", {"target_modules": ATTENTION, "trainable_token_indices": [3, 127, 5]}),
    "biases": ("qwen2", {"target_modules": ATTENTION, "bias": "all", "lora_bias": True}),
    "latent attention": ("deepseek_v3", {"target_modules": "all-linear"}),
    "delta net": ("qwen3_next", {"target_modules": "all-linear"}),
    "a vision tower": ("gemma3", {"target_modules": ATTENTION}),
    "separate delta projections": ("qwen3_5", {"target_modules": "all-linear"}),
    "fused projections": ("phi3", {"target_modules": "all-linear"}),
    "a wrapped text model": ("mistral3", {"target_modules": ATTENTION}),
    "experts that are published transposed": ("qwen3_vl_moe", STACKS),
    "mixtral's experts and router": ("mixtral", {"target_modules": "all-linear"}),
    "qwen's experts": ("qwen3_moe", STACKS | {"rank_pattern": {"experts.down_proj": 3}}),
    "granite's experts": ("granitemoe", STACKS),
    "gpt-oss's experts": ("gpt_oss", STACKS),
    "a copy of gpt-oss's experts": ("gpt_oss", {"target_modules": ATTENTION, "modules_to_save": ["experts"]}),
}


def tuned(model, settings, seed=1):
    """The model with an adapter whose every parameter has been moved."""
    torch.manual_seed(seed)
    adapted = get_peft_model(model.float(), LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    return adapted


def assert_is_one_rounding_from(folder, expected):
    found = type(expected).from_pretrained(folder, dtype=torch.float32).state_dict()
    for name, values in expected.state_dict().items():
        torch.testing.assert_close(found[name], values, rtol=2**-8, atol=1e-7, msg=lambda text, at=name: at + text)


@pytest.mark.parametrize("kind", KINDS)
def test_a_merge_is_pefts(kind, tmp_path, convert, narrowcast):
    family, settings = KINDS[kind]
    base = tiny.save(family, tmp_path / "base", published_names=True)
    adapted = tuned(tiny.build(family, {}), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    out, _ = convert(base, "--adapter", tmp_path / "adapter", "--scheme", "bf16")
    assert_is_one_rounding_from(out, adapted.merge_and_unload())

    (tmp_path / "ids.jsonl").write_text(f'{{"input_ids": {list(range(3, 120))}}}')
    quantized, _ = convert(base, "--adapter", tmp_path / "adapter", "--scheme", "mxfp4")
    report = narrowcast("verify", base, quantized, "--adapter", tmp_path / "adapter", "--text", tmp_path / "ids.jsonl")
    assert report["base"]["weights_kept"] > 0.9


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize("way", [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [130]}])
def test_added_tokens_resize_the_model(family, way, tmp_path, convert):
    base = tiny.save(family, tmp_path / "base", published_names=True)
    model = tiny.build(family, {})
    model.resize_token_embeddings(131)
    adapted = tuned(model, {"target_modules": ATTENTION} | way)
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    out, _ = convert(base, "--adapter", tmp_path / "adapter", "--scheme", "bf16")
    assert_is_one_rounding_from(out, adapted.merge_and_unload())


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["embed_tokens"]},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    ],
)
def test_factors_on_a_tied_weight_give_the_model_that_was_trained(settings, tmp_path, convert):
    """PEFT's own merge adds them to both uses of the weight, and so gives another model."""
    base = tiny.save("qwen3", tmp_path / "base", published_names=True)
    adapted = tuned(tiny.build("qwen3", {}), settings)
    adapted.save_pretrained(tmp_path / "adapter")
    out, _ = convert(base, "--adapter", tmp_path / "adapter", "--scheme", "bf16")
    ids = torch.arange(3, 60)[None]
    trained = adapted(ids).logits
    ours = type(adapted.get_base_model()).from_pretrained(out, dtype=torch.float32)(ids).logits
    pefts = adapted.merge_and_unload()(ids).logits
    assert (ours - trained).norm() < 0.02 * trained.norm() < (pefts - trained).norm()


@pytest.mark.parametrize(("family", "scheme"), [("llama", "fp8-block"), ("llama", "mxfp4"), ("qwen3_moe", "mxfp4")])
def test_a_quantized_base_is_decoded_first(family, scheme, tmp_path, convert):
    base, _ = convert(tiny.save(family, tmp_path / "source", published_names=True), "--scheme", scheme)
    decoded, _ = convert(base, "--scheme", "bf16")
    # Scales that are powers of two leave values that BF16 holds exactly.
    assert all(
        torch.equal(oracle.load(decoded)[name].float(), values.float())
        for name, values in oracle.decode(oracle.load(base)).items()
    )
    model = type(tiny.build(family, {})).from_pretrained(decoded)
    adapted = tuned(model, {"target_modules": "all-linear"})
    adapted.save_pretrained(tmp_path / "adapter")
    out, _ = convert(base, "--adapter", tmp_path / "adapter", "--scheme", "bf16")
    assert_is_one_rounding_from(out, adapted.merge_and_unload())


def test_adapters_merge_in_order(tmp_path, convert):
    base = tiny.save("llama", tmp_path / "base", published_names=True)
    for seed, name in enumerate(["first", "second"]):
        tuned(tiny.build("llama", {}), {"target_modules": ATTENTION, "use_dora": True}, seed).save_pretrained(
            tmp_path / name
        )
    expected = tiny.build("llama", {}).float()
    for name in ["first", "second"]:
        expected = PeftModel.from_pretrained(expected, tmp_path / name).merge_and_unload()
    out, _ = convert(base, "--adapter", tmp_path / "first", "--adapter", tmp_path / "second", "--scheme", "bf16")
    assert_is_one_rounding_from(out, expected)
