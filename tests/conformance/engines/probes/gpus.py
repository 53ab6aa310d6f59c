"""The GPUs that an engine is told it has. There is one of each generation that narrowcast tells apart."""

from dataclasses import dataclass

GIB = 1 << 30


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    memory: int
    multiprocessors: int
    amd_architecture: str | None = None


GPUS = {
    "a100": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 80 * GIB, 108),
    "l40s": Gpu("NVIDIA L40S", (8, 9), 45 * GIB, 142),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 80 * GIB, 132),
    "b200": Gpu("NVIDIA B200", (10, 0), 179 * GIB, 148),
    "rtx5090": Gpu("NVIDIA GeForce RTX 5090", (12, 0), 32 * GIB, 170),
    "mi300x": Gpu("AMD Instinct MI300X", (9, 4), 192 * GIB, 304, "gfx942"),
    "mi355x": Gpu("AMD Instinct MI355X", (9, 5), 288 * GIB, 256, "gfx950"),
}
