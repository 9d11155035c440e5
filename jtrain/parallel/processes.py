"""Agreement between the processes of a run. Every process must make the same calls in the same order."""

import contextvars
import itertools
import json
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import numpy as np
from jax._src import distributed
from jax.experimental import multihost_utils

from jtrain.errors import TrainingError, UserError

Value = TypeVar("Value")

_MAIL_MILLISECONDS = 3_600_000  # a process that has died is noticed sooner, by its heartbeat
_exchanges = itertools.count()
_is_alone = contextvars.ContextVar("is_alone", default=False)


def is_primary() -> bool:
    """Whether this is the process that writes."""
    return jax.process_index() == 0


def gather_numbers(*numbers: int) -> np.ndarray:
    """An all-gather of integers, as `[process, number]`. It returns only once all processes have called it."""
    own = np.array(numbers, np.int32)
    return own[None] if jax.process_count() == 1 else multihost_utils.process_allgather(own)


def barrier() -> None:
    gather_numbers(0)


def gather(value: Any) -> list[Any]:
    """Each process's JSON value."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    size = 1 << int(gather_numbers(len(text)).max()).bit_length()  # few sizes, so few compiles
    padded = np.frombuffer(text.ljust(size), "u1")
    return [json.loads(each.tobytes()) for each in multihost_utils.process_allgather(padded)]


def gather_by_coordinator(value: Any) -> list[Any]:
    """`gather` without the devices, and so before they are known to work together."""
    name = f"jtrain/gather{next(_exchanges)}"
    _post(name, value)
    return _collect(name, first_rank=0)


def on_primary(function: Callable[[], Value]) -> Value:
    """Runs `function` in one process, and gives all of them its JSON result or its error."""
    if jax.process_count() == 1 or _is_alone.get():
        return function()
    errors = {kind.__name__: kind for kind in (UserError, TrainingError)}
    try:
        outcome: Any = (None, function() if is_primary() else None)
    except (UserError, TrainingError) as error:
        outcome = (type(error).__name__, str(error))
    kind, result = gather(outcome)[0]
    if kind:
        raise errors[kind](result)
    return result


def failing_together(function: Callable[[], None]) -> None:
    """Runs `function` everywhere. If it raises a `TrainingError` in any process, all raise it."""
    try:
        function()
    except TrainingError as error:
        gather(str(error))
        raise
    failures = [failure for failure in gather(None) if failure]
    if failures:
        raise TrainingError(failures[0])


def primary_first(function: Callable[[], Value]) -> Value:
    """Runs `function` everywhere, but lets one process fill the caches before the others start.

    They do not run it at the same time, so within it each runs for itself what is `on_primary`.
    """

    def run_alone() -> Value:
        context = contextvars.copy_context()
        context.run(_is_alone.set, True)
        return context.run(function)

    results: list[Value] = []
    on_primary(lambda: results.append(run_alone()))
    return results[0] if results else run_alone()


def require_same(facts: dict[str, Any], remedy: str) -> None:
    """Raises a `UserError` in all processes unless all have the same facts."""
    first, *others = gather(facts)
    for rank, other in enumerate(others, 1):
        differing = [name for name in first if other.get(name) != first[name]]
        if differing:
            raise UserError(f"Process {rank} differs from process 0 in {', '.join(differing)}. {remedy}")


class Mailbox:
    """Takes a JSON value from each of the other processes to the primary one.

    It goes through the coordinator, so any thread may use it. Collectives from two threads would deadlock the devices.
    """

    def __init__(self) -> None:
        self._name = f"jtrain/mailbox{next(_exchanges)}"

    def send(self, value: Any) -> None:
        if not is_primary():
            _post(self._name, value)

    def receive(self) -> list[Any]:
        return _collect(self._name, first_rank=1)


def _post(name: str, value: Any) -> None:
    client: Any = distributed.global_state.client
    client.key_value_set(f"{name}/{jax.process_index()}", json.dumps(value))


def _collect(name: str, first_rank: int) -> list[Any]:
    client: Any = distributed.global_state.client
    keys = (f"{name}/{rank}" for rank in range(first_rank, jax.process_count()))
    return [json.loads(client.blocking_key_value_get(key, _MAIL_MILLISECONDS)) for key in keys]
