"""Data from memory gives what a file of the same data gives."""

import datetime
import itertools
import json
import tempfile
from pathlib import Path

import numpy as np
import pytest

import narrowcast


def write_lines(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))
    return name


def tokens_of(source, **data):
    """Tells one calibration's tokens from another's."""
    return narrowcast.convert(source, "out", scheme="mxfp4", dry_run=True, **data).calibration.fingerprint


def chats_of(texts):
    return [[{"role": "user", "content": text[:20]}, {"role": "assistant", "content": text}] for text in texts]


def test_a_calibration_on_chats_has_the_commands_bytes(source, texts, command, files_of):
    write_lines("chats.jsonl", [{"messages": chat} for chat in chats_of(texts)])
    assert command("convert", source, "theirs", "--scheme=mxfp4", "--calibration=chats.jsonl").returncode == 0
    narrowcast.convert(source, "named", scheme="mxfp4", calibration=narrowcast.Records(chats_of(texts), "chats"))
    assert files_of("named") == files_of("theirs")
    report = narrowcast.convert(source, "ours", scheme="mxfp4", calibration=chats_of(texts))
    assert files_of("ours", "*.safetensors") == files_of("theirs", "*.safetensors") != {}
    assert report.calibration.data == "in-memory.jsonl"


def test_each_form_gives_the_same_tokens(source, texts):
    expected = tokens_of(source, calibration=write_lines("texts.jsonl", [{"text": text} for text in texts]))
    ids = [[int(word[1:]) + 3 for word in text.split()] for text in texts]
    rows = [{"day": datetime.date.max, "image": b"", "score": float("nan"), "text": text} for text in texts]
    forms = [
        texts,
        iter(texts),
        np.array(texts),
        ids,
        np.array(ids),
        [{"input_ids": np.array(row)} for row in ids],
        rows,
    ]
    assert [tokens_of(source, calibration=form) for form in forms] == [expected] * len(forms)
    assert tokens_of(source, calibration=[{"body": text, "id": "a"} for text in texts], column="body") == expected
    assert tokens_of(source, calibration=texts[1:]) != expected


def test_names_and_records_mix_by_weight(source, texts):
    names = [write_lines(f"{start}.jsonl", [{"text": text} for text in texts[start::2]]) for start in (0, 1)]
    settings = {"weights": [3, 1], "sequences": 4}
    expected = tokens_of(source, calibration=names, **settings)
    assert tokens_of(source, calibration=map(Path, names), **settings) == expected
    assert tokens_of(source, calibration=[narrowcast.Records(texts[::2]), names[1]], **settings) == expected
    assert tokens_of(source, calibration=names, sequences=4) != expected


def test_an_endless_stream_is_read_only_so_far_and_a_seed_draws_from_all(source, texts):
    assert tokens_of(source, calibration=itertools.cycle(texts), sequences=4) == tokens_of(
        source, calibration=texts, sequences=4
    )
    many = [[number % 64, number // 64 % 64, number // 4096] for number in range(20_000)]
    expected = tokens_of(source, calibration=write_lines("many.jsonl", [{"input_ids": ids} for ids in many]), seed=1)
    assert tokens_of(source, calibration=many, seed=1) == expected
    assert tokens_of(source, calibration=many, recipe={"seed": 1}) == expected


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ([], "in-memory.jsonl"),
        (["a.jsonl", "b.jsonl"], "cannot read a.jsonl"),
        ({"train": ["w1 w2"]}, "one split"),
        ([5, 6, 7], "record 1 of in-memory is of type int"),
        (chats_of(["w1 w2"])[0], "one message"),
        ([{"text": b"w1 w2"}], "^in-memory.jsonl: record 1"),
        ([[1, 2, 9999]], "9999"),
        (narrowcast.Records(["w1 w2"], "../outside"), "without a slash"),
    ],
)
def test_what_would_be_misread_is_refused_and_leaves_no_file(source, tmp_path, monkeypatch, data, words):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    with pytest.raises(narrowcast.Error, match=words):
        tokens_of(source, calibration=data)
    assert not any((tmp_path / "temporary").iterdir())
