"""What a trainer hands back to its caller."""

import math
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class StepReport:
    step: int
    total_steps: int
    epoch: int
    loss: float
    lr: float
    grad_norm: float
    tokens: int
    targets: int
    tok_s: float
    mfu: float | None
    elapsed_s: float
    skipped: bool
    """The loss or the gradient was not finite, so nothing was updated."""


@dataclass(frozen=True)
class Evaluation:
    loss: float
    targets: int

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)


@dataclass(frozen=True)
class Result:
    status: str
    """`complete` or `interrupted`."""
    step: int
    final_loss: float | None
    initial_val_loss: float | None
    val_loss: float | None
    output_dir: Path
    signal: int | None = None
    """The one that interrupted the run."""
