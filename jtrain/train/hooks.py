"""What happens between steps: delivering events to trackers and hooks, the built-in hooks, and stop signals."""

import copy
import json
import math
import signal
import threading
import time
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any, Self

import numpy as np

from jtrain.errors import UserError
from jtrain.events import Action, Event, Hook, Tracker, make_event, tell_each
from jtrain.parallel import processes

_NOISE_AVERAGING_RATE, _NOISE_INTERVAL = 0.05, 10


class Listeners:
    """Sends each event to the trackers and hooks, and collects the actions that hooks ask for."""

    def __init__(self, hooks: Sequence[Hook], trackers: Sequence[Tracker]) -> None:
        self._hooks, self._trackers = list(hooks), list(trackers)
        self.requested = Action(0)
        self._held: list[Event] | None = None
        self._stateful: dict[str, Any] = {}
        for hook in (hook for hook in hooks if hasattr(hook, "state")):
            name = vars(type(hook)).get("stored_as", type(hook).__name__)  # a user's hook goes by its class
            while name in self._stateful:
                name += "+"
            self._stateful[name] = hook
        self.hook_states()  # refuses now what could not be saved later
        self._first_states = {name: copy.deepcopy(hook.state) for name, hook in self._stateful.items()}

    def emit(self, kind: str, **fields: Any) -> None:
        self.send(make_event(kind, **fields))

    def send(self, event: Event) -> None:
        self._record(event)
        for hook in self._hooks:
            answer = hook(event)
            if isinstance(answer, Action):
                self.requested |= answer
            elif isinstance(answer, Mapping):
                self._record(dict(answer) if _is_event(answer) else scalars_event(event.get("step", 0), answer))
            elif answer is not None:
                raise UserError(f"A hook returned {answer!r}. Return a jtrain.Action, a dict of numbers, or None.")

    def hold(self) -> None:
        """Until `release`, hooks get events at once, and trackers do not."""
        if self._held is None:
            self._held = []

    def release(self) -> None:
        held, self._held = self._held or [], None
        for event in held:
            self._record(event)

    def _record(self, event: Event) -> None:
        if self._held is None:
            tell_each(self._trackers, lambda tracker: tracker.record(event))
        else:
            self._held.append(event)

    def agree(self, signal: int | None) -> int | None:
        """What any process is asked to do, all do. Returns the signal that any has received."""
        actions, signals = processes.gather_numbers(self.requested.value, signal or 0).T
        self.requested = Action(int(np.bitwise_or.reduce(actions)))
        return int(signals.max()) or None

    def take(self, action: Action) -> bool:
        was_requested = action in self.requested
        self.requested &= ~action
        return was_requested

    def hook_states(self) -> dict[str, str]:
        try:
            return {
                name: json.dumps(hook.state, default=lambda array: array.tolist())
                for name, hook in self._stateful.items()
            }
        except (AttributeError, TypeError, ValueError) as error:
            raise UserError(f"A hook's state must consist of JSON values and arrays: {error}") from None

    def restore(self, states: Mapping[str, str]) -> None:
        for name, hook in self._stateful.items():
            hook.state = json.loads(states[name]) if name in states else copy.deepcopy(self._first_states[name])

    def close(self) -> None:
        self.release()
        tell_each(self._trackers, lambda tracker: tracker.close())


def _is_event(answer: Mapping[str, Any]) -> bool:
    """As opposed to numbers to log, which may have any names."""
    return isinstance(answer.get("type"), str) and {"timestamp", "step"} <= answer.keys()


def scalars_event(step: int, scalars: Mapping[str, Any]) -> Event:
    try:
        return make_event("scalars", step=step, scalars={str(name): float(value) for name, value in scalars.items()})
    except (TypeError, ValueError):
        raise UserError(f"Only single numbers can be logged, not {scalars!r}.") from None


def every(steps: int, action: Action) -> Hook:
    """0 steps means never."""

    def hook(event: Event) -> Action | None:
        return action if steps and event["type"] == "step" and event["step"] % steps == 0 else None

    return hook


def save_after(minutes: float) -> Hook:
    """Saves when the last checkpoint is that old. 0 minutes means never."""
    last = time.monotonic()

    def hook(event: Event) -> Action | None:
        nonlocal last
        is_due = bool(minutes) and event["type"] == "step" and time.monotonic() - last >= 60 * minutes
        if is_due or event["type"] in ("config", "checkpoint"):
            last = time.monotonic()
        return Action.SAVE if is_due else None

    return hook


class NoiseScale:
    """Logs the gradient noise scale: about the number of targets in a step beyond which a larger batch stops helping.

    One step's estimates are too noisy to divide, so both are averaged first.
    """

    stored_as = "NoiseScale"

    def __init__(self) -> None:
        self.state = {"gradient_signal": 0.0, "gradient_variance": 0.0}

    def __call__(self, event: Event) -> Event | None:
        if event["type"] != "step" or not self.state.keys() <= event["scalars"].keys():
            return None
        if not event["skipped"] and all(math.isfinite(event["scalars"][name]) for name in self.state):
            for name, mean in self.state.items():
                self.state[name] = mean + _NOISE_AVERAGING_RATE * (event["scalars"][name] - mean)
        if event["step"] % _NOISE_INTERVAL and event["step"] != event["total_steps"]:
            return None
        signal, variance = self.state["gradient_signal"], self.state["gradient_variance"]
        scale = max(variance, 0) / signal if signal > 0 else None  # None: too large to measure with this batch
        return make_event("noise_scale", step=event["step"], noise_scale=scale, targets=event["targets"])


class StopSignals:
    """Notes the first Ctrl-C or SIGTERM, so that the loop can save and stop. A second one has its usual effect."""

    def __init__(self, is_on: bool = True) -> None:
        self._is_on = is_on
        self.received: int | None = None
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if self._is_on and threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._note:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = number
        self.__exit__()
