"""What a checkpoint holds besides arrays.

Which differences between two resolved configs would give another model.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from jtrain.config.keys import KEYS, flatten
from jtrain.files import input_digest


@dataclass
class Progress:
    step: int = 0
    cursor: int = 0
    tokens: int = 0
    elapsed_s: float = 0.0
    loss: float | None = None
    val_data: str | None = None
    """The fingerprint of what `validations` were measured on."""
    validations: list[list] = field(default_factory=list)
    """Step, tokens and loss of each."""
    epoch: dict[str, Any] | None = None
    """The sums of the epoch that is under way."""
    passed_over: list[list[int]] = field(default_factory=list)
    """The first and last step of each stretch that a rollback has left out."""
    hooks: dict[str, str] = field(default_factory=dict)
    """Each one's state as JSON text, which unlike the manifest may hold an infinity."""
    changed_at: list[int] | None = None
    """The step and cursor from which the run went on with other inputs. No rollback goes behind it."""
    spike: dict[str, Any] | None = None
    """The fields of the `Spike` that the run has gone back from, until its cause is known."""
    gave_way: list[int] = field(default_factory=list)
    """The first step of each spike that was harder data, and is trained on."""
    slowdowns: list[dict[str, float]] = field(default_factory=list)
    """After which `step` the rate is multiplied by which `factor`, and the `lr` that was too high."""
    guarded_steps: dict[str, int] = field(default_factory=dict)
    """How many were `skipped`, `damped` and `clipped`."""

    def is_just_changed(self) -> bool:
        return self.changed_at is not None and self.changed_at[0] == self.step

    def val_loss_at(self, step: int) -> float | None:
        return next((loss for at, _, loss in self.validations if at == step), None)

    def facts(self) -> dict[str, Any]:
        """What an exported model says about itself."""
        losses = {"initial_val_loss": self.val_loss_at(0), "val_loss": self.val_loss_at(self.step)}
        return {"step": self.step, "tokens": self.tokens, **losses}

    def validations_since_best(self) -> int:
        losses = [math.inf if loss is None else loss for step, _, loss in self.validations if step]
        return len(losses) - 1 - int(np.argmin(losses)) if losses else 0

    def why_over(self, total_steps: int, patience: int) -> str | None:
        """None while the run has steps left."""
        if self.step >= total_steps:
            return "the last step is done"
        if patience and self.validations_since_best() >= patience:
            return f"the validation loss has not improved in {patience} validations"
        return None

    def predicted_final_loss(self, total_steps: int) -> float | None:
        """From the third validation: `floor + a * tokens**-exponent`, fitted and followed to the last step."""
        points = [(tokens, loss) for _, tokens, loss in self.validations if tokens and loss is not None and loss > 0]
        if len(self.validations) < 3 or len({tokens for tokens, _ in points}) < 2:
            return None
        tokens, losses = np.array(points).T
        x = np.log(tokens / (self.tokens / self.step * total_steps))  # 0 at the last step
        fits = []
        # Given the floor, the rest is a straight line in logarithms. Two points cannot tell a floor.
        for floor in losses.min() * (1 - np.geomspace(1, 1e-3, 100 if len(points) > 2 else 1)):
            line = np.polynomial.polynomial.polyfit(x, np.log(losses - floor), 1, w=losses - floor)
            fits.append((np.square(floor + np.exp(line[0] + line[1] * x) - losses).sum(), floor + np.exp(line[0])))
        return float(min(fits)[1])


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


LENGTH_KEYS = ("training.epochs", "training.max_steps")

_HOW_IT_RUNS = (
    *("tracking.", "sharding.", "kernels.", "memory.remat", "memory.offload", "training.deterministic"),
    *("training.distributed.", "training.output_dir", "training.allow_changed_inputs", "training.patience"),
    *("training.log_interval", "training.eval_interval", "training.profile_interval", "training.keep_interval"),
    *("training.save_interval", "training.save_minutes", "training.max_checkpoints"),
)
_IN_THE_IDENTITY = (
    *("model.path", "model.revision", "model.config", "model.architecture.", "training.curriculum"),
    *("data.train", "data.mixture", "data.input_column", "data.output_column", "data.encoding", "data.max_records"),
    *("data.skip_bad_records", "data.train_on", "data.overlong"),
    *("lora.rank", "lora.alpha", "lora.use_rslora", "lora.target_modules", "lora.double_quantize"),
)
"""A checkpoint's identity has what these lead to, and that decides."""
_STEP_KEYS = ("data.batch_size", "training.gradient_accumulation")


def changed_training(
    before: Mapping[str, Any], after: Mapping[str, Any], *, same_identity: bool
) -> dict[str, tuple[Any, Any]]:
    """The keys that bear on the weights, each with both values. One that `before` lacks is newer than it."""
    old, new = dict(flatten(before)), dict(flatten(after))
    has_same_step = len({values[_STEP_KEYS[0]] * values[_STEP_KEYS[1]] for values in (old, new)}) == 1

    def is_harmless(name: str) -> bool:
        if name.startswith(_HOW_IT_RUNS) or name == "data.val" or (name in _STEP_KEYS and has_same_step):
            return True
        has_moved = KEYS[name].rules.is_path and all(str(values[name]).startswith("/") for values in (old, new))
        if has_moved and name == "lora.adapter" and (first := _adapter_digests(old[name])):
            has_moved = first == _adapter_digests(new[name])  # the identity does not have it
        return same_identity and (has_moved or name.startswith(_IN_THE_IDENTITY))

    differing = (name for name in new if name in old and old[name] != new[name])
    return {name: (old[name], new[name]) for name in differing if not is_harmless(name)}


def _adapter_digests(folder: str) -> list[str]:
    return [input_digest(path) for path in sorted(Path(folder).glob("adapter_model*.safetensors"))]
