"""What is known of GPUs: their data sheets, the one being compiled for, and how fast our kernels can run on them."""

import importlib.util
from dataclasses import dataclass
from typing import Any, NamedTuple


class Gpu(NamedTuple):
    """A data sheet."""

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


GPUS = {
    "t4": Gpu("Tesla T4", (7, 5), 40, 14.5, 320, 65536, 8.1, 65),
    "a100": Gpu("NVIDIA A100-SXM4-40GB", (8, 0), 108, 39.4, 1555, 166912, 19.5, 312),
    "a100-80gb": Gpu("NVIDIA A100-SXM4-80GB", (8, 0), 108, 79.1, 2039, 166912, 19.5, 312),
    "a40": Gpu("NVIDIA A40", (8, 6), 84, 44.4, 696, 101376, 37.4, 149.7),
    "a10g": Gpu("NVIDIA A10G", (8, 6), 80, 22.0, 600, 101376, 31.5, 70),
    "rtx3090": Gpu("NVIDIA GeForce RTX 3090", (8, 6), 82, 23.5, 936, 101376, 35.6, 71),
    "l4": Gpu("NVIDIA L4", (8, 9), 58, 22.0, 300, 101376, 30.3, 121),
    "l40s": Gpu("NVIDIA L40S", (8, 9), 142, 44.4, 864, 101376, 91.6, 362),
    "rtx4090": Gpu("NVIDIA GeForce RTX 4090", (8, 9), 128, 23.5, 1008, 101376, 82.6, 165.2),
    "h100": Gpu("NVIDIA H100 80GB HBM3", (9, 0), 132, 79.1, 3352, 232448, 67, 989.4),
    "h100-pcie": Gpu("NVIDIA H100 PCIe", (9, 0), 114, 79.1, 2000, 232448, 51, 756),
    "h100-nvl": Gpu("NVIDIA H100 NVL", (9, 0), 132, 93.0, 3938, 232448, 60, 835),
    "h200": Gpu("NVIDIA H200", (9, 0), 132, 139.7, 4800, 232448, 67, 989.4),
    "h200-nvl": Gpu("NVIDIA H200 NVL", (9, 0), 132, 139.7, 4800, 232448, 60, 835),
    "b200": Gpu("NVIDIA B200", (10, 0), 148, 178.3, 8000, 232448, 75, 2250),
    "rtx5090": Gpu("NVIDIA GeForce RTX 5090", (12, 0), 170, 31.3, 1792, 101376, 104.8, 209.5),
}


_ARCHITECTURES = (8, 0), (8, 9), (9, 0)
# The share of the matrix peak that a kernel's main loop can reach in 16 bits, given its other instructions: by kernel
# and head size, for an A100, an L4 and an H100. Compiled, not measured: `scripts/machine_code.py` prints them.
_SHARES: dict[tuple[str, int | None], tuple[float | None, ...]] = {
    ("pallas attention_forward", 64): (1.0, 1.0, 0.60),
    ("pallas attention_dq", 64): (1.0, 1.0, 0.79),
    ("pallas attention_dkv", 64): (1.0, 1.0, 0.89),
    ("pallas attention_forward", 128): (1.0, 1.0, 1.0),
    ("pallas attention_dq", 128): (1.0, 1.0, 1.0),
    ("pallas attention_dkv", 128): (1.0, 1.0, 1.0),
    ("mosaic attention_forward", 64): (None, None, 1.0),
    ("mosaic attention_dq", 64): (None, None, 1.0),
    ("mosaic attention_dkv", 64): (None, None, 1.0),
    ("mosaic attention_backward", 64): (None, None, 1.0),
    ("mosaic attention_forward", 128): (None, None, 1.0),
    ("mosaic attention_dq", 128): (None, None, 1.0),
    ("mosaic attention_dkv", 128): (None, None, 1.0),
    ("mosaic attention_backward", 128): (None, None, 1.0),
    ("mosaic swiglu_forward", None): (None, None, 1.0),
    ("mosaic swiglu_backward", None): (None, None, 1.0),
    ("pallas nf4_forward", None): (1.0, 1.0, 1.0),
    ("pallas nf4_backward", None): (1.0, 1.0, 1.0),
}

# These have an L4's matrix instruction, and take at least as many cycles for it.
_LIKE_AN_L4 = (8, 6), (12, 0)

_TRITON_TABLES = ("jax._src.gpu_info", "jax._src.pallas.triton.gpu_info")  # in JAX 0.12 and 0.11; 0.10 asks the device
_ABSENT = "absent "
"""May come before the kind of a device that is only compiled for."""


@dataclass(frozen=True)
class Hardware:
    """The device that code is compiled for. It need not be present."""

    kind: str
    capability: tuple[int, int] | None
    """CUDA compute capability; None for anything but an NVIDIA GPU."""
    multiprocessors: int | None = None

    @classmethod
    def of(cls, device: Any) -> "Hardware":
        major, dot, minor = str(getattr(device, "compute_capability", "")).partition(".")
        if not dot:
            return cls(device.device_kind, None)
        return cls(device.device_kind.removeprefix(_ABSENT), (int(major), int(minor.rstrip("af"))), device.core_count)

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    @property
    def has_bf16(self) -> bool:
        return self.capability is not None and self.capability >= (8, 0)

    @property
    def has_fp8(self) -> bool:
        return self.capability is not None and self.capability >= (8, 9)

    @property
    def peak_flops(self) -> float | None:
        """The denominator of MFU; None without tensor cores. It is an estimate unless the GPU `is_listed`."""
        if self.capability is None or self.capability < (7, 0):
            return None
        return 1e12 * _matrix_teraflops(self.kind, self.capability, self.multiprocessors)

    @property
    def is_listed(self) -> bool:
        return any(gpu.kind == self.kind for gpu in GPUS.values())


def ceiling(kernel: str, capability: tuple[int, int], head_dim: int | None) -> float:
    """The largest share of the matrix peak that a kernel can reach; 1.0 for a kernel or a GPU without figures.

    `kernel` is the backend and the call's name, such as "mosaic attention_forward". Only attention uses `head_dim`.
    """
    architecture = (8, 9) if capability in _LIKE_AN_L4 else capability
    shares = _SHARES.get((kernel, None))
    if shares is None and head_dim is not None and head_dim <= 128:  # larger heads take tilings that have no figures
        shares = _SHARES.get((kernel, 64 if head_dim <= 64 else 128))
    if shares is None or architecture not in _ARCHITECTURES:
        return 1.0
    return shares[_ARCHITECTURES.index(architecture)] or 1.0


def register_with_triton(hardware: Hardware) -> None:
    """Pallas' Triton lowering knows GPUs by name, and refuses many that it can compile for, such as the RTX 3090."""
    table = _triton_table()
    if hardware.capability and table:
        major, minor = hardware.capability
        info = table.GpuInfo(gpu_version=None, arch_name=f"{major}.{minor}", compute_capability=10 * major + minor)
        table.registry[hardware.kind] = table.registry[_ABSENT + hardware.kind] = lambda: info


def name_when_absent(kind: str) -> str:
    """The name to compile under. JAX 0.12 looks for an unknown NVIDIA name only among the GPUs that are present."""
    table = _triton_table()
    return kind if table is None or table.gpu_version_from_device_kind(kind) else _ABSENT + kind


def _triton_table() -> Any:
    return next((importlib.import_module(name) for name in _TRITON_TABLES if importlib.util.find_spec(name)), None)


def _matrix_teraflops(kind: str, capability: tuple[int, int], multiprocessors: int | None) -> float:
    """For a GPU that is not in the table, or a part of one, it is estimated from the most similar that is."""

    def distance(gpu: Gpu) -> tuple[bool, int, bool]:
        major, minor = (theirs - ours for theirs, ours in zip(gpu.capability, capability, strict=True))
        return gpu.kind != kind, abs(10 * major + minor), _accumulation_rate(gpu.kind) != _accumulation_rate(kind)

    alike = min(GPUS.values(), key=distance)
    size = multiprocessors / alike.multiprocessors if multiprocessors else 1
    return alike.matrix_teraflops * size * _accumulation_rate(kind) / _accumulation_rate(alike.kind)


def _accumulation_rate(kind: str) -> float:
    """A GeForce sums in fp32 at half the rate of the same chip in a server."""
    return 0.5 if "GeForce" in kind else 1
