"""Kernels that save passes over memory by doing in one what XLA does in several, and which of them a step uses."""

from dataclasses import dataclass
from typing import Any

QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
"""Projections that share their input."""


@dataclass(frozen=True)
class Fusions:
    """A kernel that is None is left to XLA."""

    joined: tuple[tuple[str, ...], ...] = ()
    """The groups of projections that are one matmul each."""
    fp32_gradients: bool = False
    """A weight's gradient leaves its matmul in fp32, so that the matmul can add it to the step's sum."""
    swiglu: Any = None
    norm: Any = None
    cross_entropy: Any = None


UNFUSED = Fusions()
