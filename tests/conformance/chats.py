"""Chats that reach the usual branches of templates, and the forms in which pandas and `datasets` save them."""

import json
from pathlib import Path
from typing import Any

import datasets
import pandas
import tiny
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Record = dict[str, Any]


def say(role: str, content: object, **more: object) -> Record:
    return {"role": role, "content": content, **more}


def tool(name: str, **properties: Record) -> Record:
    parameters = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    return {
        "type": "function",
        "function": {"name": name, "description": f"The {name} <now>.", "parameters": parameters},
    }


def call(name: str, **arguments: object) -> Record:
    return {"id": f"{name}0001", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


TOOLS = [
    tool("clock", city={"type": "string", "description": "A city."}),
    tool(
        "rains", days={"type": "integer", "description": "How many."}, metric={"type": "boolean", "description": "SI."}
    ),
]
QUESTION = say("user", ' What\'s the "time" in Bogot\u00e1;\nand, \\ why? ')
ANSWER = say("assistant", "It is noon.")
CLOCK = [
    say("assistant", None, tool_calls=[call("clock", city="Bogot\u00e1")]),
    say("tool", "12:00", tool_call_id="clock0001"),
]
RAINS = [
    say("assistant", "I will look.", tool_calls=[call("rains", days=3, metric=True)], reasoning_content="Ask."),
    say("tool", '{"mm": 1.5}', tool_call_id="rains0001", name="rains"),
]
#: These fit into one table.
TABLE: list[Record] = [
    {"messages": [QUESTION, ANSWER]},
    {"messages": [say("system", "Be brief."), QUESTION, ANSWER, say("user", "\u56db?"), say("assistant", "4")]},
    {"messages": [QUESTION, ANSWER | {"reasoning_content": "Look up."}]},
    {"messages": [QUESTION, ANSWER], "tools": TOOLS[:1]},
    {"messages": [QUESTION, *CLOCK, ANSWER], "tools": TOOLS[:1]},
    {"messages": [say("system", "Be brief."), QUESTION, *RAINS, ANSWER], "tools": TOOLS},
]
CHATS: list[Record] = [
    *TABLE,
    {"messages": [say("user", [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]), ANSWER]},
    {"messages": [say("developer", "Be brief."), QUESTION, ANSWER | {"tool_calls": []}]},
    {"messages": [say("system", "Be kind."), say("developer", "Be brief."), QUESTION, ANSWER]},
    {
        "messages": [QUESTION, ANSWER],
        "tools": [{"function": {"parameters": {"type": "object", "properties": {}}, "name": "nop"}}],
    },
]


def save_forms(records: list[Record], folder: Path) -> list[Path]:
    """Writes a table in each way in which people save one."""
    frame = pandas.DataFrame(records)
    frame["score"] = float("nan")
    table = datasets.Dataset.from_pandas(frame)
    frame.to_json(folder / "pandas.jsonl.gz", orient="records", lines=True)
    frame.to_json(folder / "pandas.json", orient="records", indent=1)
    frame.to_csv(folder / "pandas.csv")
    frame.to_csv(folder / "spreadsheet.csv", sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    frame.to_csv(folder / "spreadsheet.tsv", sep="\t", index=False, encoding="utf-16")
    for compression in ["snappy", "zstd", "gzip", "lz4"]:
        frame.to_parquet(folder / f"pandas-{compression}.parquet", compression=compression, row_group_size=4)
    table.to_json(folder / "datasets.jsonl")
    table.to_csv(folder / "datasets.csv")
    table.to_parquet(folder / "datasets.parquet")
    (folder / "python.jsonl").write_text("".join(json.dumps(row) + "\n" for row in frame.to_dict("records")))
    return sorted(folder.iterdir())


def save_byte_model(folder: Path) -> Tokenizer:
    """A small model whose tokens are bytes, so that its ids spell what a template rendered."""
    tiny.build("llama", {"vocab_size": 260, "num_hidden_layers": 1}).save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: number for number, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "TokenizersBackend", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return tokenizer


def ids_in(logits_file: Path) -> list[list[int]]:
    tensors = load_file(logits_file)
    return [tensors[f"input_ids.{number}"].tolist() for number in range(len(tensors) // 2)]
