"""The device that code is compiled for. It need not be present."""

from dataclasses import dataclass
from typing import Any

from jtrain.kernels.cards import CARDS, matrix_teraflops

ABSENT = "absent "
"""May come before the kind of a device that is only compiled for."""


@dataclass(frozen=True)
class Target:
    kind: str
    capability: tuple[int, int] | None
    """CUDA compute capability; None for anything but an NVIDIA GPU."""
    multiprocessors: int | None = None

    @classmethod
    def of(cls, device: Any) -> "Target":
        major, dot, minor = str(getattr(device, "compute_capability", "")).partition(".")
        if not dot:
            return cls(device.device_kind, None)
        return cls(device.device_kind.removeprefix(ABSENT), (int(major), int(minor.rstrip("af"))), device.core_count)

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
        return 1e12 * matrix_teraflops(self.kind, self.capability, self.multiprocessors)

    @property
    def is_listed(self) -> bool:
        return any(card.kind == self.kind for card in CARDS.values())
