"""What a trainer hands back to its caller."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np


@dataclass(frozen=True)
class StepReport:
    step: int
    total_steps: int
    epoch: int
    loss: float
    lr: float | None
    grad_norm: float
    tokens: int
    targets: int
    tok_s: float
    mfu: float | None
    elapsed_s: float
    skipped: bool
    """A guard rejected the step, so nothing was updated."""
    scalars: dict[str, Any]


@dataclass(frozen=True)
class Evaluation:
    loss: float
    targets: int
    perplexity: float | None
    """None unless the loss is a language model's."""
    scalars: dict[str, Any]


@dataclass(frozen=True)
class Result:
    status: str
    """`complete` or `interrupted`."""
    step: int
    final_loss: float | None
    initial_val_loss: float | None
    val_loss: float | None
    output_dir: Path
    tokens: int
    elapsed_s: float
    facts: dict[str, Any]
    """The fields of the `config` event."""
    signal: int | None
    """The one that interrupted the run."""
    _read_weights: Callable[[], dict[str, np.ndarray]] = field(repr=False, compare=False)

    @functools.cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """What trained, in fp32. It is read from the last checkpoint, so that a result holds no device memory."""
        return self._read_weights()


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)
