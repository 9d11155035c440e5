"""Guards that act between steps. Their `state` is saved with each checkpoint."""

import math
from typing import Any

from jtrain.errors import TrainingError
from jtrain.events import Action, Event
from jtrain.optim.guards import WATCH_STEPS

SPIKE_STEPS = 10
"""In a row, for a spike to count as sustained."""

_RATE = 0.05
_LEAST_RISE = 0.2  # of the run's first losses: near zero, a loss triples all the time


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
    def __init__(self, factor: float) -> None:
        """A `factor` of 0 turns it off."""
        self._factor = factor
        self.forget()

    def forget(self) -> None:
        self.state: dict[str, Any] = {
            "seen": 0,
            "mean": 0.0,
            "first_mean": 0.0,
            "high_steps": 0,
            "just_restored": False,
        }

    @property
    def limit(self) -> float:
        mean, first_mean = self.state["mean"], self.state["first_mean"]
        return max(self._factor * mean, mean + _LEAST_RISE * abs(first_mean)) if self.state["seen"] else math.inf

    def __call__(self, event: Event) -> Action | None:
        state = self.state
        if event["type"] == "pass_over":
            state.update(high_steps=0, just_restored=True)
        if event["type"] != "step" or not self._factor or not math.isfinite(loss := event["loss"]):
            return None
        # While every step since a rollback is skipped, the weights are the good ones, and only the data can be bad.
        state["just_restored"] &= event["skipped"]
        if (state["seen"] >= WATCH_STEPS or state["just_restored"]) and loss > self.limit:
            state["high_steps"] += not state["just_restored"]
            return Action.ROLL_BACK if state["high_steps"] >= SPIKE_STEPS else None
        state["high_steps"] = 0
        if not event["skipped"]:
            state["seen"] += 1
            state["mean"] += (1 / state["seen"] if state["seen"] <= WATCH_STEPS else _RATE) * (loss - state["mean"])
            state["first_mean"] = state["mean"] if state["seen"] <= WATCH_STEPS else state["first_mean"]
        return None
