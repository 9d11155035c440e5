"""Guards that act between steps. Their `state` is saved with each checkpoint."""

import math
from typing import Any

from jtrain.errors import TrainingError
from jtrain.events import Action, Event
from jtrain.optim.guards import LEAST_LOSS_RISE, WATCH_STEPS

SPIKE_STEPS = 10
"""In a row, for a spike to count as sustained."""

_RATE = 0.05
_OVERFLOWED = 1e38  # unlike infinity, a checkpoint's manifest can hold it
_LEAST_RISE = 0.2  # of the run's first losses: near zero, a loss triples all the time
_NOISE_RISE = 3  # small batches are often either all known or not


class EndWhenNotFinite:
    def __init__(self, most: int) -> None:
        self._most, self.state = most, {"in_a_row": 0}

    def __call__(self, event: Event) -> None:
        if event["type"] != "step":
            return
        is_finite = math.isfinite(event["loss"]) and math.isfinite(event["grad_norm"])
        count = self.state["in_a_row"] = 0 if is_finite else self.state["in_a_row"] + 1
        if count >= min(self._most, event["total_steps"]):
            raise TrainingError(
                f"The loss or the gradient was not finite in the {count} steps up to step {event['step']}. "
                "Lower optimizer.lr, and check the model's weights."
            )


class SpikeGuard:
    """Notices a loss that stays high. `Rollbacks` finds the cause."""

    def __init__(self, factor: float) -> None:
        """A `factor` of 0 turns it off."""
        self._factor = factor
        self.forget()

    def forget(self) -> None:
        self.state = {}

    @property
    def state(self) -> dict[str, Any]:
        """`noise` is the mean change from step to step. `high` has the step and loss of each high one in a row."""
        return self._state

    @state.setter
    def state(self, saved: dict[str, Any]) -> None:
        first: dict[str, Any] = {
            "seen": 0,
            "mean": 0.0,
            "first_mean": 0.0,
            "lowest": 0.0,
            "last": None,
            "noise": 0.0,
            "high": [],
        }
        self._state = {name: saved.get(name, value) for name, value in first.items()}

    @property
    def has_spiked(self) -> bool:
        return len(self.state["high"]) >= SPIKE_STEPS

    @property
    def limit(self) -> float:
        # A multiple of the mean says nothing about a loss that can be negative, so its reach below 0 counts too.
        size = max(self.state["mean"], -self.state["lowest"])
        least = max(_LEAST_RISE * abs(self.state["first_mean"]), _NOISE_RISE * self.state["noise"], LEAST_LOSS_RISE)
        return self.state["mean"] + max((self._factor - 1) * size, least)

    def __call__(self, event: Event) -> Action | None:
        if event["type"] != "step" or not self._factor:
            return None
        state, loss = self.state, event["loss"]
        if not math.isfinite(loss):
            if not state["high"]:
                return None
            loss = _OVERFLOWED  # the spike goes on
        if state["seen"] >= WATCH_STEPS and loss > self.limit:
            state["high"].append([event["step"], loss])
            return Action.ROLL_BACK if self.has_spiked else None
        # High losses that came to nothing are part of the data. Without them, the mean would sink to the easy records'.
        for _, high in state["high"]:
            self._record(min(high, self.limit))
        state["high"] = []
        if not event["skipped"]:
            self._record(loss)
        return None

    def _record(self, loss: float) -> None:
        state = self.state
        state["seen"] += 1
        if state["last"] is not None:
            state["noise"] += _RATE * (abs(loss - state["last"]) - state["noise"])
        state["last"], state["lowest"] = loss, min(state["lowest"], loss)
        if state["seen"] <= WATCH_STEPS:
            state["mean"] = state["first_mean"] = state["mean"] + (loss - state["mean"]) / state["seen"]
        else:
            state["mean"] += _RATE * (loss - state["mean"])
