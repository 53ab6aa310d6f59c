"""Ways to damage a converted checkpoint. Each is done in place, and can be undone."""

import json
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

DTYPES = {"BF16": torch.bfloat16, "F32": torch.float32, "F8_E4M3": torch.uint8, "U8": torch.uint8}
DTYPES["I32"] = torch.int32
# Both real models have this layer, and the last of the shallower one.
MIDDLE = r"layers\.11\."
SCALES = r"weight_scale(_inv)?$"
CODES = r"weight(_packed)?$"
MXFP4_GROUP_BYTES = 16


class Candidate:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.undo: list[Callable[[], object]] = []
        self.tensors: dict[str, tuple[Path, int, dict[str, Any]]] = {}
        for file in folder.glob("*.safetensors"):
            with file.open("rb") as shard:
                (length,) = struct.unpack("<Q", shard.read(8))
                header = json.loads(shard.read(length))
            header.pop("__metadata__", None)
            self.tensors |= {name: (file, 8 + length, entry) for name, entry in header.items()}
        depth = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
        self.last = rf"layers\.{depth - 1}\."

    def restore(self) -> None:
        while self.undo:
            self.undo.pop()()

    def names(self, pattern: str) -> list[str]:
        found = sorted(name for name in self.tensors if re.search(pattern, name))
        assert found, pattern
        return found

    def read(self, name: str) -> torch.Tensor:
        file, start, entry = self.tensors[name]
        begin, end = entry["data_offsets"]
        with file.open("rb") as shard:
            shard.seek(start + begin)
            data = bytearray(shard.read(end - begin))
        return torch.frombuffer(data, dtype=DTYPES[entry["dtype"]]).reshape(entry["shape"])

    def write(self, name: str, values: torch.Tensor) -> None:
        file, start, entry = self.tensors[name]
        with file.open("r+b") as shard:
            shard.seek(start + entry["data_offsets"][0])
            shard.write(values.reshape(-1).view(torch.uint8).numpy().tobytes())

    def change(self, pattern: str, edit: Callable[[torch.Tensor], object], count: int | None = None) -> None:
        """Has `edit` change the first `count` tensors that match, or all of them."""
        for name in self.names(pattern)[:count]:
            original = self.read(name)
            self.undo.append(lambda name=name, original=original: self.write(name, original))  # type: ignore[misc]
            changed = original.clone()
            edit(changed)
            self.write(name, changed)

    def exchange(self, first: str, second: str) -> None:
        """Exchanges two modules' tensors, codes and scales alike."""
        for name in self.names(re.escape(first) + r"\."):
            other = name.replace(first, second)
            for target, values in [(name, self.read(other)), (other, self.read(name))]:
                self.change(f"^{re.escape(target)}$", lambda tensor, values=values: tensor.copy_(values))  # type: ignore[misc]

    def put(self, file: str, content: str | None) -> None:
        path = self.folder / file
        original = path.read_bytes() if path.exists() else None
        self.undo.append(lambda: path.unlink() if original is None else path.write_bytes(original))
        if content is None:
            path.unlink()
        else:
            path.write_text(content)

    def edit_json(self, file: str, edit: Callable[[Any], object]) -> None:
        document = json.loads((self.folder / file).read_text())
        edit(document)
        self.put(file, json.dumps(document))

    def set(self, file: str, **settings: object) -> None:
        self.edit_json(file, lambda document: document.update(settings))

    def edit_template(self, edit: Callable[[str], str]) -> None:
        self.edit_json("tokenizer_config.json", lambda it: it.update(chat_template=edit(it["chat_template"])))


def zero_groups(codes: torch.Tensor, share: float) -> None:
    groups = codes.view(-1, MXFP4_GROUP_BYTES)
    groups[torch.rand(len(groups), generator=torch.Generator().manual_seed(0)) < share] = 0


def swap_ids(tokenizer: dict[str, Any]) -> None:
    """Two rare tokens, which no trial text has."""
    vocab = tokenizer["model"]["vocab"]
    first, second = sorted(vocab, key=vocab.get)[-9:-7]
    vocab[first], vocab[second] = vocab[second], vocab[first]


def open_the_wrong_role(template: str) -> str:
    before, mark, prompt = template.rpartition("add_generation_prompt")
    return before + mark + prompt.replace("assistant", "user", 1)


def ignore_quantized_layers(config: dict[str, Any]) -> None:
    section = config["quantization_config"]
    for key in {"ignore", "ignored_layers", "modules_to_not_convert"} & set(section):
        section[key].append("model.layers.11.self_attn.o_proj")


def remove_tokenizer(candidate: Candidate) -> None:
    for file in ("tokenizer.json", "vocab.json", "merges.txt"):
        candidate.put(file, None)


def unmark_special_tokens(tokenizer: dict[str, Any]) -> None:
    for token in tokenizer["added_tokens"]:
        token["special"] = False


@dataclass
class Damage:
    # `fp8`, which has KV-cache scales, `mxfp4`, `nvfp4`, `int4`, or `calibrated`, which is in MXFP4.
    conversion: str
    apply: Callable[[Candidate], object]
    # What some failure's message must match.
    cause: str


DOWN = MIDDLE + r".*down_proj\."
OUTPUT = MIDDLE + r"self_attn.o_proj\."
DAMAGES = {
    "every scale 6% too high": Damage("fp8", lambda it: it.change(SCALES, lambda t: t.mul_(1.06)), "1.0[56].* times"),
    "3% of the last layer's groups zeroed": Damage(
        "mxfp4", lambda it: it.change(it.last + ".*_packed", lambda t: zero_groups(t, 0.03)), "values of row"
    ),
    "the same in a calibration": Damage(
        "calibrated", lambda it: it.change(it.last + ".*_packed", lambda t: zero_groups(t, 0.03)), "values of row"
    ),
    "a KV scale of NaN": Damage("fp8", lambda it: it.change(MIDDLE + ".*k_scale", lambda t: t.fill_(torch.nan)), "NaN"),
    "a KV scale of zero": Damage("fp8", lambda it: it.change(MIDDLE + ".*v_scale", torch.zero_), "v_scale is 0"),
    "another end token": Damage("fp8", lambda it: it.set("generation_config.json", eos_token_id=7), "end token"),
    "two tokens' ids swapped": Damage("fp8", lambda it: it.edit_json("tokenizer.json", swap_ids), "gives the id"),
    "a prompt for the wrong role": Damage("fp8", lambda it: it.edit_template(open_the_wrong_role), "generation prompt"),
    "no tokenizer": Damage("fp8", remove_tokenizer, "no tokenizer"),
    "a shortened context": Damage("fp8", lambda it: it.set("config.json", max_position_embeddings=4096), "context"),
    "quantized layers in the ignore list": Damage(
        "fp8", lambda it: it.edit_json("config.json", ignore_quantized_layers), "layers.11.self_attn.o_proj"
    ),
    "one tensor's scales 2% too low": Damage(
        "fp8", lambda it: it.change(DOWN + SCALES, lambda t: t.mul_(0.98), 1), "down_proj.* is 0.9[78]"
    ),
    "one scale doubled": Damage(
        "fp8", lambda it: it.change(OUTPUT + SCALES, lambda t: t.view(-1)[5].mul_(2)), "o_proj.*(row|block)"
    ),
    "one exponent of one group raised": Damage(
        "mxfp4", lambda it: it.change(DOWN + SCALES, lambda t: t[40, 3].add_(1), 1), "row 40 from column 96"
    ),
    "one column zeroed": Damage("fp8", lambda it: it.change(DOWN + CODES, lambda t: t[:, 77].zero_(), 1), "down_proj"),
    "one row's signs flipped": Damage(
        "calibrated", lambda it: it.change(OUTPUT + CODES, lambda t: t[9].bitwise_xor_(0x88)), "o_proj.*row 9"
    ),
    "the codes' last bit lost": Damage(
        "fp8", lambda it: it.change(OUTPUT + CODES, lambda t: t.bitwise_and_(0xFE)), "o_proj"
    ),
    "nibbles in the other order": Damage(
        "mxfp4", lambda it: it.change(DOWN + CODES, lambda t: t.copy_(t << 4 | t >> 4), 1), "down_proj"
    ),
    "a tensor's end zeroed": Damage(
        "calibrated", lambda it: it.change(DOWN + CODES, lambda t: t.view(-1)[-4096:].zero_(), 1), "down_proj"
    ),
    "a calibration's exponents one too high": Damage(
        "calibrated", lambda it: it.change(MIDDLE + ".*up_proj." + SCALES, lambda t: t.add_(1), 1), "up_proj"
    ),
    "a global scale 5% too high": Damage(
        "nvfp4", lambda it: it.change(DOWN + "weight_global_scale", lambda t: t.mul_(1.05), 1), "down_proj"
    ),
    "the scales of two NVFP4 groups halved": Damage(
        "nvfp4", lambda it: it.change(DOWN + SCALES, lambda t: t[40, 6:8].sub_(8), 1), "row 40 from column 96"
    ),
    "INT4 scales 5% too high": Damage(
        "int4", lambda it: it.change(DOWN + SCALES, lambda t: t.mul_(1.05), 1), "down_proj"
    ),
    "INT4 codes without their offset": Damage(
        "int4", lambda it: it.change(DOWN + CODES, lambda t: t[9].bitwise_xor_(0x08888888), 1), "down_proj.*row 9"
    ),
    "keys and values exchanged": Damage(
        "mxfp4", lambda it: it.exchange("layers.11.self_attn.k_proj", "layers.11.self_attn.v_proj"), "[kv]_proj"
    ),
    "two layers' projections exchanged": Damage(
        "fp8", lambda it: it.exchange("layers.11.self_attn.o_proj", "layers.12.self_attn.o_proj"), "o_proj"
    ),
    "a norm 3% too high": Damage("mxfp4", lambda it: it.change(r"^model\.norm", lambda t: t.mul_(1.03)), "model.norm"),
    "one token's embedding lost": Damage(
        "mxfp4", lambda it: it.change("embed_tokens", lambda t: t[48_000].zero_()), "row 48000"
    ),
    "KV scales that clip": Damage("fp8", lambda it: it.change("k_scale", lambda t: t.div_(16)), "clips"),
    "KV scales inverted": Damage("fp8", lambda it: it.change("v_scale", torch.Tensor.reciprocal_), "caches none over"),
    "another end token in the config": Damage("fp8", lambda it: it.set("config.json", eos_token_id=7), "end token"),
    "another end token in the tokenizer": Damage(
        "fp8", lambda it: it.set("tokenizer_config.json", eos_token="<reponame>"), "eos_token"
    ),
    "another temperature": Damage("fp8", lambda it: it.set("generation_config.json", temperature=1.7), "temperature"),
    "no chat template": Damage(
        "fp8", lambda it: it.set("tokenizer_config.json", chat_template=None), "no chat template"
    ),
    "a second template that wins": Damage("fp8", lambda it: it.put("chat_template.jinja", "{{ 1 }}"), "renders a chat"),
    "a rare merge lost": Damage(
        "fp8", lambda it: it.edit_json("tokenizer.json", lambda t: t["model"]["merges"].pop()), "merges"
    ),
    "a normalizer added": Damage("fp8", lambda it: it.set("tokenizer.json", normalizer={"type": "NFKC"}), "normalizes"),
    "special tokens that are shown": Damage(
        "fp8", lambda it: it.edit_json("tokenizer.json", unmark_special_tokens), "special tokens"
    ),
    "the tokenizer's context shortened": Damage(
        "fp8", lambda it: it.set("tokenizer_config.json", model_max_length=512), "context"
    ),
    "another rotary base": Damage("fp8", lambda it: it.set("config.json", rope_theta=10_000), "rotary"),
    "activations in float16": Damage(
        "mxfp4", lambda it: it.set("config.json", torch_dtype="float16", dtype="float16"), "float16"
    ),
    "no quantization_config": Damage(
        "mxfp4", lambda it: it.edit_json("config.json", lambda c: c.pop("quantization_config")), "quantization_config"
    ),
}
