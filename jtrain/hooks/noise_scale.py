"""The gradient noise scale: about the number of targets in a step beyond which a larger batch stops helping."""

import math

from jtrain.events import Event, make_event

_RATE = 0.05
_INTERVAL = 10


class NoiseScale:
    """One step's estimates are too noisy to divide, so both are averaged first."""

    def __init__(self) -> None:
        self.state = {"gradient_signal": 0.0, "gradient_variance": 0.0}

    def __call__(self, event: Event) -> Event | None:
        if event["type"] != "step" or not self.state.keys() <= event["scalars"].keys():
            return None
        if not event["skipped"] and all(math.isfinite(event["scalars"][name]) for name in self.state):
            self.state = {name: mean + _RATE * (event["scalars"][name] - mean) for name, mean in self.state.items()}
        if event["step"] % _INTERVAL and event["step"] != event["total_steps"]:
            return None
        signal, variance = self.state["gradient_signal"], self.state["gradient_variance"]
        scale = max(variance, 0) / signal if signal > 0 else None  # None: too large to measure with this batch
        return make_event("noise_scale", step=event["step"], noise_scale=scale, targets=event["targets"])
