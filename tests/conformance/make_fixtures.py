"""Rewrites the fixtures that the default test suite takes from PyTorch, compressed-tensors and transformers.

Run it as: scripts/with-peers tests/conformance/make_fixtures.py
"""

import json
import tempfile
from pathlib import Path

import chats
import forward
import layout_vectors
import oracle
import pandas
import tiny
import torch
from safetensors.torch import save_file

ROOT = Path(__file__).parents[2]


def family_fixture(family: str) -> str:
    """The config, and the tensors' shapes under both sets of names."""
    lines = []
    for key, published_names in (("published", True), ("in_memory", False)):
        with tempfile.TemporaryDirectory() as temporary:
            folder = tiny.save(family, Path(temporary), published_names=published_names)
            shapes = {name: list(tensor.shape) for name, tensor in sorted(oracle.load(folder).items())}
            config = json.loads((folder / "config.json").read_text())
        lines.append(f'"{key}": {json.dumps(shapes)}')
    return "{\n" + ",\n".join([f'"config": {json.dumps(config)}', *lines]) + "\n}\n"


def vectors() -> oracle.Tensors:
    torch.manual_seed(0)
    # Heavy tails and a partial block on each side.
    matrix = (torch.randn(130, 160) ** 3 * 0.02).bfloat16()
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 0, 1e-3, 0.26, 0.74, 4.9, 5.1, 2.4, 3.6])
    groups = [torch.cat([ties, -ties]) * scale for scale in (1, 2**-20, 7 / 6, 6.96 / 6, 2.0**100, 2**-130, 0)]
    edges = torch.stack(groups).bfloat16()

    divisor = (448 / (matrix.float().abs().max() / 4)).log2().floor().exp2()

    found = {
        "bf16_to_e4m3": oracle.every_bf16().to(torch.float8_e4m3fn),
        "e4m3_values": torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float(),
        "matrix": matrix,
        "edges": edges,
    }
    encoded = {
        "matrix.fp8-block.pow2": oracle.encode_fp8(matrix, (128, 128), pow2=True),
        "matrix.fp8-block.float": oracle.encode_fp8(matrix, (128, 128), pow2=False),
        "matrix.fp8-channel.float": oracle.encode_fp8(matrix, (1, 160), pow2=False),
        "matrix.mxfp4": oracle.encode_mxfp4(matrix),
        "edges.mxfp4": oracle.encode_mxfp4(edges),
        "matrix.nvfp4": oracle.encode_nvfp4(matrix, divisor),
        "matrix.int4-g32": oracle.encode_int4(matrix),
    }
    for name, (codes, scales) in encoded.items():
        found |= {f"{name}.codes": codes, f"{name}.scales": scales}
    found["edges.mxfp4.values"] = oracle.decode_mxfp4(*encoded["edges.mxfp4"])
    found["matrix.nvfp4.divisor"] = divisor.reshape(1)
    found["matrix.nvfp4.values"] = oracle.decode_nvfp4(*encoded["matrix.nvfp4"], found["matrix.nvfp4.divisor"])
    found["matrix.int4-g32.values"] = oracle.decode_int4(*encoded["matrix.int4-g32"], torch.tensor(matrix.shape))
    return found


def save_data_fixtures(folder: Path) -> None:
    """Chats in the forms that Rust's tests cannot write, and rows that each hold their own number."""
    folder.mkdir(exist_ok=True)
    (folder / "chats.json").write_text(json.dumps(chats.TABLE))
    with tempfile.TemporaryDirectory() as temporary:
        for form in chats.save_forms(chats.TABLE, Path(temporary)):
            if form.name in ("datasets.parquet", "datasets.csv", "pandas-zstd.parquet", "spreadsheet.csv"):
                (folder / form.name).write_bytes(form.read_bytes())
    numbers = pandas.DataFrame({"input_ids": [[row // 100, row % 100] for row in range(3000)]})
    numbers.to_parquet(folder / "numbers.parquet", row_group_size=2000, data_page_size=256, write_batch_size=100)


def main() -> None:
    for family in tiny.FAMILIES:
        (ROOT / "tests/fixtures/families" / f"{family}.json").write_text(family_fixture(family))
    for case in forward.CASES:
        with tempfile.TemporaryDirectory() as temporary:
            model = json.dumps(forward.save(case, Path(temporary)), separators=(",", ":"))
            file = ROOT / "tests/fixtures/forward" / f"{case}.safetensors"
            save_file(forward.logits(case, Path(temporary)), file, {"model": model})
    save_file(vectors(), ROOT / "formats/vectors/codecs.safetensors")
    save_data_fixtures(ROOT / "tests/fixtures/data")
    layout_vectors.main()


if __name__ == "__main__":
    main()
