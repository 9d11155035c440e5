"""Choosing between an operation's backends, and making the chosen one prove itself."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jtrain import messages
from jtrain.errors import UserError, first_line
from jtrain.kernels.target import Target
from jtrain.kernels.tuning import Race, find_evidence, on_trial, winner

Kernel = TypeVar("Kernel")

# Largest error as a share of the reference's root mean square, some five times what rounding gives.
_TOLERANCES = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 0.15}


class KernelMismatch(Exception):
    """A kernel ran, and its result is wrong."""


class FailedBefore(Exception):
    """A kernel has already failed its check in this start."""


def matmul_precision(dtype: jnp.dtype) -> contextlib.AbstractContextManager:
    """Left alone, a GPU rounds fp32 matmul inputs to ten bits."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default")


@dataclass(frozen=True)
class Backends(Generic[Kernel]):
    """An operation's backends on a target. Each is checked once at most."""

    operation: str
    target: Target
    names: Sequence[str]
    """The likeliest to be fast first. The last is `xla`, which runs anywhere."""
    load: Callable[[str], Kernel]
    check: Callable[[Kernel], None] | None
    """Raises if a kernel fails on the device. None when there is no device to run on."""
    _passed: dict[str, Kernel] = field(default_factory=dict, init=False)
    _failed: dict[str, str] = field(default_factory=dict, init=False)

    @property
    def candidates(self) -> list[str]:
        """For `auto`."""
        return [name for name in self.names if not obstacle(name, self.target)]

    def choose(self, requested: str, preferred: str | None = None) -> tuple[str, Kernel]:
        """A backend and its name. `auto` takes the first that passes, and falls back aloud; a named one does not."""
        key = f"kernels.{self.operation}"
        if requested == "auto":
            order = sorted(self.candidates, key=lambda name: name != preferred)
            return next(self.passing(order[: order.index("xla")]), None) or self.choose("xla")
        if reason := obstacle(requested, self.target):
            if self.target.is_gpu or requested == "cudnn":
                raise UserError(f"{key}={requested} {reason}. Use {key}=auto.")
            messages.note(f"{key}={requested} runs interpreted without a GPU, which is slow.")
        try:
            return requested, self.verified(requested)
        except Exception as error:
            remedy = "Check the driver and the JAX install." if requested == "xla" else f"Use {key}=auto or {key}=xla."
            raise UserError(f"{self._failure(requested, error)}\n{remedy}") from error

    def passing(self, names: Sequence[str]) -> Iterator[tuple[str, Kernel]]:
        for name in names:
            try:
                yield name, self.verified(name)
            except FailedBefore:
                continue
            except Exception as error:  # a compiler or a driver can raise anything, and a newer JAX may lack a lowering
                messages.warn(f"{self._failure(name, error)}\nUsing another backend instead.")

    def verified(self, name: str) -> Kernel:
        if name in self._failed:
            raise FailedBefore(self._failed[name])
        if name not in self._passed:
            try:
                self._passed[name] = self._checked(name)
            except Exception as error:
                self._failed[name] = first_line(error)
                raise
        return self._passed[name]

    def fastest(self, seconds_of: Callable[[Kernel], float], *work: Any) -> str:
        """Of those that pass their check, on the `work` that `seconds_of` times. XLA's only stands in for them."""
        race, entrants = Race(self.operation, self.target, *work), self.candidates[:-1]
        stored = {name: seconds for name, seconds in race.stored().items() if name in entrants}
        # One that failed its check at the time may pass now, as after a library was installed.
        if stored and not any(self.passing([name for name in entrants if name not in stored])):
            return winner(stored)
        passed, seconds = dict(self.passing(entrants)), {}
        for name, kernel in passed.items():
            try:
                with self.trial(name):
                    seconds[name] = seconds_of(kernel)
            except Exception as error:
                messages.warn(f"The {name} {self.operation} kernel could not be timed: {first_line(error)}")
        is_any_shunned = any(find_evidence(name, self.operation, self.target) for name in entrants)
        if seconds and len(seconds) == len(passed) and not is_any_shunned:
            race.store(seconds)
        return winner(seconds) if seconds else next(iter(passed), "xla")

    def trial(self, name: str) -> contextlib.AbstractContextManager:
        """Around a kernel's first runs, so that the next start avoids it if it hangs or crashes."""
        is_risky = self.target.is_gpu and name != "xla"
        return on_trial(name, self.operation, self.target) if is_risky else contextlib.nullcontext()

    def _checked(self, name: str) -> Kernel:
        kernel = self.load(name)
        if self.check and (self.target.is_gpu or name != "xla"):  # XLA on a CPU is what the test suite runs
            with self.trial(name):
                self.check(kernel)
        return kernel

    def _failure(self, name: str, error: Exception) -> str:
        return f"The {name} {self.operation} kernel failed its check on the {self.target.kind}: {first_line(error)}"


def obstacle(backend: str, target: Target) -> str | None:
    """Why the backend cannot be compiled for the target."""
    if backend == "mosaic":
        return None if target.capability == (9, 0) else f"needs compute capability 9.0, which a {target.kind} lacks"
    return None if backend == "xla" or target.has_bf16 else f"needs compute capability 8.0, which a {target.kind} lacks"


def require_close(results: Mapping[str, tuple[Any, Any]], dtype: Any) -> None:
    """Compares named pairs of a kernel's result and the reference's."""
    tolerance = _TOLERANCES[jnp.dtype(dtype).name]
    for name, pair in results.items():
        actual, expected = (np.asarray(array, np.float32) for array in pair)
        error = np.max(np.abs(actual - expected) / (np.abs(expected) + np.sqrt(np.mean(expected**2))))
        if not error <= tolerance:
            raise KernelMismatch(f"its {name} is off by {error:.2g} relative to the reference (limit {tolerance})")
