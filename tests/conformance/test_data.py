"""Data as pandas and `datasets` save it, and tokens as `AutoTokenizer` gives them."""

import datetime
import importlib.metadata
import json
import pydoc_data.topics
import shutil

import chats
import pyarrow.parquet
import pytest
import tiny
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer

PROSE = "\n".join(pydoc_data.topics.topics.values())
TEXTS = [
    "<s>It is  12345 e\u0301 \u56db.</s> it's<s> a<new>b <new> c<old> <extra>\n\n x",
    " lead <mask> <tag>y",
    "plain",
]
VOCABULARY = 600
CLASSES = [None, "PreTrainedTokenizerFast", "LlamaTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer", "GemmaTokenizer"]
CLASSES += ["Qwen3_5Tokenizer"]
SPECIALS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<unk>", "mask_token": "<mask>"}


@pytest.fixture
def tokens(narrowcast, tmp_path):
    def read(model, data, *flags):
        narrowcast("logits", model, "--text", data, "--out", tmp_path / "logits", *flags)
        return chats.ids_in(tmp_path / "logits")

    return read


@pytest.mark.parametrize("flags", [(), ("--seed", "7", "--sequences", "4")])
def test_every_form_of_a_table_gives_the_same_tokens(flags, tokens, tmp_path):
    model = tmp_path / "model"
    chats.save_byte_model(model)
    template = importlib.metadata.distribution("trl").locate_file("trl/chat_templates/qwen3.jinja")
    shutil.copy(template, model / "chat_template.jinja")
    (tmp_path / "clean.json").write_text(json.dumps(chats.TABLE))
    expected = tokens(model, tmp_path / "clean.json", *flags)
    (tmp_path / "forms").mkdir()
    forms = chats.save_forms(chats.TABLE, tmp_path / "forms")
    assert [form.name for form in forms if tokens(model, form, *flags) != expected] == []


@pytest.mark.parametrize("flags", [("--sequences", "40"), ("--seed", "1", "--sequences", "12")])
@pytest.mark.parametrize(
    "options",
    [{}, {"data_page_version": "2.0"}, {"write_page_index": True}, {"use_compliant_nested_type": False}],
    ids=str,
)
def test_parquet_with_gaps_and_odd_columns_reads_as_json_does(options, flags, tokens, tmp_path):
    model = tmp_path / "model"
    chats.save_byte_model(model)
    (model / "chat_template.jinja").write_text("{{ messages | tojson }}{{ tools | tojson }}")
    rows = []
    for row in range(5000):
        turns = [
            chats.say("user", str(row), name=None),
            chats.say("assistant", None if row % 7 else "a", tool_calls=[]),
        ]
        rows.append(
            {"messages": [None, [], turns, turns, turns][row % 5], "tools": [[], None, chats.TOOLS[:1]][row % 3]}
        )
    (tmp_path / "clean.json").write_text(json.dumps(rows))
    odd = {"documents": [], "system": None, "image": {"bytes": b"\xff"}, "at": datetime.datetime(2026, 1, 1)}
    table = pyarrow.Table.from_pylist([row | odd for row in rows])
    sizes = {"row_group_size": 3000, "data_page_size": 512, "write_batch_size": 50}
    pyarrow.parquet.write_table(table, tmp_path / "odd.parquet", **sizes, **options)
    assert tokens(model, tmp_path / "odd.parquet", *flags) == tokens(model, tmp_path / "clean.json", *flags)


def trained(is_sentencepiece):
    """A tokenizer whose file splits text otherwise than any class does."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=is_sentencepiece))
    specials = ["<unk>", "<s>", "</s>"]
    if is_sentencepiece:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        specials += [f"<0x{byte:02X}>" for byte in range(256)]
    else:
        steps = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    alphabet = [] if is_sentencepiece else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=specials, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([PROSE[:100_000]], trainer)
    if is_sentencepiece:
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")])
    document = json.loads(tokenizer.to_str())
    return json.dumps(document | {"added_tokens": document["added_tokens"][:3]})


@pytest.fixture(scope="module")
def files():
    return {is_sentencepiece: trained(is_sentencepiece) for is_sentencepiece in (False, True)}


@pytest.fixture
def agrees(tokens, files, tmp_path):
    def check(family, settings, side_files=(), text=None):
        model = tmp_path / "model"
        if not model.exists():
            tiny.build(family, {"vocab_size": VOCABULARY + 20}).save_pretrained(model)
        is_sentencepiece = str(settings.get("tokenizer_class") or family).lower().startswith(("llama", "gemma"))
        (model / "tokenizer.json").write_text(files[is_sentencepiece])
        for name, content in {"tokenizer_config.json": SPECIALS | settings, **dict(side_files)}.items():
            (model / name).write_text(json.dumps(content))
        peer = AutoTokenizer.from_pretrained(model)
        if text:
            (tmp_path / "text.txt").write_text(text)
            found = [token for ids in tokens(model, tmp_path / "text.txt", "--length", "64") for token in ids]
            assert found == peer.encode(text, add_special_tokens=False)
        else:
            (tmp_path / "texts.json").write_text(json.dumps(TEXTS))
            assert tokens(model, tmp_path / "texts.json") == peer(TEXTS, add_special_tokens=False).input_ids, settings

    return check


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_follows_the_class_that_transformers_chooses(family, agrees):
    for name in CLASSES:
        agrees(family, {"tokenizer_class": name} if name else {})


NEW = {"content": "<new>", "lstrip": True, "rstrip": True, "normalized": False, "special": True}
STRIPPING_END = {"content": "</s>", "rstrip": True, "normalized": False, "special": True}
SIDE_FILES = {
    "legacy": ({"legacy": True}, {}),
    "not legacy": ({"legacy": False}, {}),
    "no prefix": ({"add_prefix_space": False}, {}),
    "prefix": ({"add_prefix_space": True}, {}),
    "split": ({"split_special_tokens": True}, {}),
    "listed": ({"added_tokens_decoder": {"2": STRIPPING_END, str(VOCABULARY): NEW}}, {}),
    "additional": ({"additional_special_tokens": ["<extra>", "<new>"]}, {}),
    "named": ({"extra_special_tokens": {"image_token": "<tag>"}}, {}),
    "old": ({}, {"added_tokens.json": {"<old>": VOCABULARY}, "special_tokens_map.json": {"sep_token": "<tag>"}}),
    "old, but listed": (
        {"added_tokens_decoder": {str(VOCABULARY): NEW}},
        {"added_tokens.json": {"<old>": VOCABULARY + 1}},
    ),
}


@pytest.mark.parametrize("name", CLASSES[1:])
@pytest.mark.parametrize("case", SIDE_FILES)
def test_side_files_change_the_tokens_as_in_transformers(case, name, agrees):
    settings, side_files = SIDE_FILES[case]
    agrees("llama", {"tokenizer_class": name} | settings, side_files)


@pytest.mark.parametrize("name", ["LlamaTokenizer", "Qwen2Tokenizer"])
def test_a_long_text_has_the_tokens_of_the_whole(name, agrees):
    agrees("llama", {"tokenizer_class": name}, text=PROSE[:250_000] + "7" * 20_001 + " " * 9_000 + PROSE[:20_000])
