"""The decoder and the tokenizers against transformers."""

import json

import forward
import oracle
import pytest
import torch
import transformers
from safetensors.torch import load_file
from test_real_models import GRANITE, SMOLLM

TEXTS = [
    "It was 1984, or 12345.678 days later — wasn't it?\n\n\tdef f(x):  return x**2  # ²\r\n",
    "東京は晴れ。Привет, мир! مرحبا 👩‍👩‍👧 é   trailing   ",
    "<|im_start|>user<|end_of_text|> 3 + 41=  44",
]
TOOL = {"type": "function", "function": {"name": "add", "description": "<é> & ü", "parameters": {"type": "object"}}}
TURNS = [{"role": "user", "content": "What is 2 + 2?"}, {"role": "assistant", "content": " Four. "}]
CHATS = [
    {"messages": TURNS},
    {"messages": [{"role": "system", "content": "Be brief."}, *TURNS]},
    {"messages": [*TURNS, {"role": "tool", "content": "4"}], "tools": [TOOL]},
]


@pytest.fixture
def logits(tmp_path, narrowcast):
    def run(model, records, *flags):
        (tmp_path / "data.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        out = tmp_path / "logits.safetensors"
        narrowcast("logits", model, "--text", tmp_path / "data.jsonl", "--out", out, *flags)
        return load_file(out)

    return run


@pytest.mark.parametrize("case", forward.CASES)
def test_sequences_of_several_tiles_under_in_memory_names(tmp_path, logits, case):
    forward.save(case, tmp_path / "model", published_names=False)
    expected = forward.logits(case, tmp_path / "model", (700, 1, 130))
    found = logits(tmp_path / "model", [{"input_ids": expected[f"input_ids.{n}"].tolist()} for n in range(3)])
    differences = torch.cat([(found[f"logits.{n}"] - expected[f"logits.{n}"]).abs().amax(-1) for n in range(3)])
    assert differences.shape == (700 + 1 + 130,) and differences.isfinite().all()
    off = differences > 1e-3
    # Among so many keys, the indexer meets near ties, which the order of a sum decides.
    assert off.sum() <= (8 if case.startswith(("deepseek_v32", "glm_moe_dsa")) else 0)


@pytest.mark.parametrize("name", [SMOLLM, GRANITE])
def test_real_models_give_the_same_ids_and_logits(logits, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = [tokenizer(text, add_special_tokens=False).input_ids for text in TEXTS]
    expected += [tokenizer.apply_chat_template(chat["messages"], tools=chat.get("tools")).input_ids for chat in CHATS]
    found = logits(name, [{"text": text} for text in TEXTS] + CHATS)
    for number, ids in enumerate(expected):
        assert found[f"input_ids.{number}"].tolist() == ids
        with torch.no_grad():
            assert (found[f"logits.{number}"] - model(torch.tensor([ids])).logits[0]).abs().max() < 2e-3


def test_activations_are_rounded_as_compressed_tensors_rounds_them(tmp_path, convert, logits):
    forward.save("llama31", tmp_path / "model")
    out = convert(tmp_path / "model", "--scheme", "fp8-channel")[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype=torch.float32)
    model.load_state_dict(oracle.decode(oracle.load(out)))
    ids = torch.arange(3, 43)
    with torch.no_grad():
        unrounded = model(ids[None]).logits[0]
        for name, module in model.named_modules():
            if name.endswith("_proj"):
                module.register_forward_pre_hook(lambda _, inputs: oracle.round_each_token(inputs[0]))
        expected = model(ids[None]).logits[0]
    found = logits(out, [{"input_ids": ids.tolist()}], "--activations")["logits.0"]
    # A value on a rounding boundary may fall either way, and then changes the tokens after it.
    assert (found - expected)[:3].abs().max() < 1e-3 < 0.01 < (unrounded - expected)[:3].abs().max()
    assert (found - expected).norm() < 0.5 * (unrounded - expected).norm()
