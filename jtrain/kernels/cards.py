"""The GPUs whose data sheets are known."""

from typing import NamedTuple


class Card(NamedTuple):
    kind: str
    capability: tuple[int, int]
    multiprocessors: int
    memory_gib: float
    """What CUDA can allocate, which is less than the label says."""
    gigabytes_per_second: int
    shared_bytes_per_block: int
    fp32_teraflops: float
    matrix_teraflops: float
    """Dense, in 16 bits, summed in fp32."""

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gib * 2**30)


CARDS = {
    "t4": Card("Tesla T4", (7, 5), 40, 14.5, 320, 65536, 8.1, 65),
    "a100": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 39.4, 1555, 166912, 19.5, 312),
    "a100-80gb": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 79.1, 2039, 166912, 19.5, 312),
    "a40": Card("NVIDIA A40", (8, 6), 84, 44.4, 696, 101376, 37.4, 149.7),
    "a10g": Card("NVIDIA A10G", (8, 6), 80, 22.0, 600, 101376, 31.5, 70),
    "rtx3090": Card("NVIDIA GeForce RTX 3090", (8, 6), 82, 23.5, 936, 101376, 35.6, 71),
    "l4": Card("NVIDIA L4", (8, 9), 58, 22.0, 300, 101376, 30.3, 121),
    "l40s": Card("NVIDIA L40S", (8, 9), 142, 44.4, 864, 101376, 91.6, 362),
    "rtx4090": Card("NVIDIA GeForce RTX 4090", (8, 9), 128, 23.5, 1008, 101376, 82.6, 165.2),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 79.1, 3352, 232448, 67, 989.4),
    "h100-pcie": Card("NVIDIA H100 PCIe", (9, 0), 114, 79.1, 2000, 232448, 51, 756),
    "h100-nvl": Card("NVIDIA H100 NVL", (9, 0), 132, 93.0, 3938, 232448, 60, 835),
    "h200": Card("NVIDIA H200", (9, 0), 132, 139.7, 4800, 232448, 67, 989.4),
    "h200-nvl": Card("NVIDIA H200 NVL", (9, 0), 132, 139.7, 4800, 232448, 60, 835),
    "b200": Card("NVIDIA B200", (10, 0), 148, 178.3, 8000, 232448, 75, 2250),
    "rtx5090": Card("NVIDIA GeForce RTX 5090", (12, 0), 170, 31.3, 1792, 101376, 104.8, 209.5),
}


def matrix_teraflops(kind: str, capability: tuple[int, int], multiprocessors: int | None) -> float:
    """For a GPU that is not in the table, or a part of one, it is estimated from the most similar that is."""

    def distance(card: Card) -> tuple[bool, int, bool]:
        major, minor = (theirs - ours for theirs, ours in zip(card.capability, capability, strict=True))
        return card.kind != kind, abs(10 * major + minor), _rate(card.kind) != _rate(kind)

    alike = min(CARDS.values(), key=distance)
    size = multiprocessors / alike.multiprocessors if multiprocessors else 1
    return alike.matrix_teraflops * size * _rate(kind) / _rate(alike.kind)


def _rate(kind: str) -> float:
    """A GeForce sums in fp32 at half the rate of the same chip in a server."""
    return 0.5 if "GeForce" in kind else 1
