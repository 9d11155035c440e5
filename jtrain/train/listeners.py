"""Delivering events to trackers and hooks, and collecting what hooks ask for."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jtrain.errors import UserError
from jtrain.events import Action, Event, Hook, Tracker, make_event, tell_each
from jtrain.parallel import processes


class Listeners:
    def __init__(self, hooks: Sequence[Hook], trackers: Sequence[Tracker]) -> None:
        self._hooks, self._trackers = list(hooks), list(trackers)
        self.requested = Action(0)
        self._held: list[Event] | None = None
        self._stateful: dict[str, Any] = {}
        for hook in (hook for hook in hooks if hasattr(hook, "state")):
            name = type(hook).__name__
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
