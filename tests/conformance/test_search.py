"""`search`'s cheap measure of sensitivity, against a whole pass in PyTorch for each group."""

import json
from pathlib import Path

import oracle
import torch
import transformers
from test_real_models import SMOLLM

TEXT = Path(__file__).parents[2] / "crates/text/builtin/evaluation.jsonl"
SEQUENCES = 4
LENGTH = 192
MODULES = {
    "query": "self_attn.q_proj",
    "key": "self_attn.k_proj",
    "value": "self_attn.v_proj",
    "attention-output": "self_attn.o_proj",
    "mlp-gate": "mlp.gate_proj",
    "mlp-up": "mlp.up_proj",
    "mlp-down": "mlp.down_proj",
}


def unseen_tokens():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    texts = [record["text"] for record in map(json.loads, TEXT.read_text().splitlines()) if "text" in record]
    rows = [ids[:LENGTH] for ids in tokenizer(texts)["input_ids"] if len(ids) >= LENGTH]
    return torch.tensor(rows[:SEQUENCES])


@torch.inference_mode()
def exact_divergences(groups):
    """With each group alone in MXFP4. A pass starts at the group's layer, since nothing before that changes."""
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    layers = model.model.layers
    source = model(unseen_tokens(), output_hidden_states=True, use_cache=False)
    expected = source.logits.log_softmax(-1)
    divergences = []
    for group in groups:
        weights = [layers[group["layer"]].get_submodule(MODULES[role]).weight for role in group["roles"]]
        originals = [weight.clone() for weight in weights]
        for weight in weights:
            weight.copy_(oracle.decode_mxfp4(*oracle.encode_mxfp4(weight.bfloat16())))
        model.model.layers = layers[group["layer"] :]
        found = model(inputs_embeds=source.hidden_states[group["layer"]], use_cache=False).logits.log_softmax(-1)
        divergences.append((expected.exp() * (expected - found)).sum(-1).mean())
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)
    return torch.stack(divergences)


def best_quarter(divergences, sizes):
    """The groups that save the most for their bytes, up to a quarter of all bytes."""
    order = (divergences / sizes).argsort(descending=True)
    return order[sizes[order].cumsum(0) <= sizes.sum() / 4]


def test_the_cheap_measure_chooses_almost_as_well_as_the_exact_one(tmp_path, narrowcast):
    flags = ["--size", "1GB", "--schemes", "mxfp4,bf16", "--out", tmp_path / "recipe.toml"]
    groups = narrowcast("search", SMOLLM, *flags)["groups"]
    cheap, sizes = (torch.tensor([group["schemes"][0][key] for group in groups]) for key in ("kl_alone", "bytes"))
    exact = exact_divergences(groups)
    correlation = torch.corrcoef(torch.stack([cheap, exact]).log())[0, 1]
    saved, most_saved = (exact[best_quarter(measure, sizes)].sum() for measure in (cheap, exact))
    print(f"correlation of logarithms {correlation:.3f}, sums {cheap.sum():.3f} and {exact.sum():.3f}")
    print(f"its best quarter saves {saved / most_saved:.1%} of what the exact measure's does")
    assert correlation > 0.85 and saved > 0.95 * most_saved
