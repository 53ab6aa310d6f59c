"""Maps one rank's file of a `grouped` folder, and runs its share of an MoE layer as two grouped GEMMs.

    python grouped_moe.py FOLDER [RANK]

The layer's output is the sum of all ranks' shares. Weights are decoded here, where a real kernel would take the codes.
"""

import json
import sys
from pathlib import Path

import torch
from safetensors import safe_open

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def decoded(file: safe_open, name: str, form: str | None, parts: int) -> torch.Tensor:
    stored = file.get_tensor(name)
    if form == "mxfp4":
        values = E2M1[torch.stack([stored & 15, stored >> 4], -1).flatten(-2).int()]
        return torch.ldexp(values, file.get_tensor(f"{name}_scale").int().repeat_interleave(32, -1) - 127)
    if form == "fp8-block":
        scales = file.get_tensor(f"{name}_scale_inv").repeat_interleave(128, -1)[..., : stored.shape[2]]
        each = [part.repeat_interleave(128, 1)[:, : stored.shape[1] // parts] for part in scales.chunk(parts, 1)]
        return stored.float() * torch.cat(each, 1)
    return stored.float() * (file.get_tensor(f"{name}_scale") if form else 1)


def share(
    folder: Path, rank: int, number: int, x: torch.Tensor, routes: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """`x` is [tokens, hidden]. `routes` and `weights` are [tokens, k], from the router of layer `number`."""
    descriptor = json.loads((folder / "narrowcast-grouped.json").read_text())
    assert descriptor["layout"] == "grouped", "Blackwell's scale layouts are for its own kernels"
    layer = next(layer for layer in descriptor["layers"] if layer["layer"] == number)
    file, module = safe_open(folder / descriptor["ranks"][rank], "pt"), layer["module"]
    w13, w2 = (
        decoded(file, f"{module}.{name}_weight", layer["format"], parts) for name, parts in (("w13", 2), ("w2", 1))
    )

    # Every rank deals an expert's tokens out to its copies in the same way, and keeps those of its own slots.
    everywhere, group = [expert for slots in layer["slots"] for expert in slots], rank // len(layer["slices"])
    copies = [
        [slot for slot, held in enumerate(everywhere) if held == expert] for expert in range(descriptor["experts"])
    ]
    dealt = [
        [copies[expert][token % len(copies[expert])] for expert in row] for token, row in enumerate(routes.tolist())
    ]
    slots = torch.tensor(dealt).flatten() - sum(map(len, layer["slots"][:group]))
    visits = slots.argsort(stable=True)
    visits = visits[(slots[visits] >= 0) & (slots[visits] < len(w13))]
    tokens, slots = visits // routes.shape[1], slots[visits]
    ends = slots.bincount(minlength=len(w13)).cumsum(0).int()

    hidden = torch._grouped_mm(x[tokens], w13.mT, ends)
    if len(layer["matrices"]) == 2:  # gpt-oss: biases, and gate and up on alternate rows.
        hidden += file.get_tensor(f"{module}.w13_bias")[slots]
        gate, up = hidden[:, ::2].clamp(max=7), hidden[:, 1::2].clamp(-7, 7)
        output = torch._grouped_mm(gate * (1.702 * gate).sigmoid() * (up + 1), w2.mT, ends)
        output += file.get_tensor(f"{module}.w2_bias")[slots]
    else:
        gate, up = hidden.chunk(2, -1)
        output = torch._grouped_mm(torch.nn.functional.silu(gate) * up, w2.mT, ends)
    return torch.zeros_like(x).index_add_(0, tokens, output * weights.flatten()[visits, None])


def main() -> None:
    folder, rank = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 0
    descriptor = json.loads((folder / "narrowcast-grouped.json").read_text())
    weights, routes = torch.rand(16, descriptor["experts"]).topk(2)
    output = share(
        folder, rank, descriptor["layers"][0]["layer"], torch.randn(16, descriptor["hidden"]), routes, weights
    )
    print(f"rank {rank} adds to {int(output.any(-1).sum())} of 16 random tokens")


if __name__ == "__main__":
    main()
