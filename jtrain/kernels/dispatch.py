"""Choosing among an operation's backends: the self-check against a reference, autotuning, and the fallback.

Timings, and markers of kernels that have hung or crashed, are kept in the cache folder for later starts.
"""

import contextlib
import faulthandler
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import psutil

import jtrain
from jtrain import messages
from jtrain.errors import UserError, first_line
from jtrain.files import cache_folder, digest, read_cached, write_cached
from jtrain.kernels.gpus import Hardware

Kernel = TypeVar("Kernel")

HUNG_SECONDS = 90
_TIMED_CALLS = 10
_LOST_CONTEXT = re.compile(r"CUDA_ERROR_(ILLEGAL|LAUNCH_FAILED|MISALIGNED)")
# Largest error as a share of the reference's root mean square, some five times what rounding gives.
_TOLERANCES = {"float32": 2e-3, "float16": 2e-2, "bfloat16": 0.15}


class KernelMismatch(Exception):
    """A kernel ran, and its result is wrong."""


class _FailedBefore(Exception):
    """A kernel has already failed its check in this process."""


class _CrashedBefore(Exception):
    """A kernel is not tried, because it hung or crashed in an earlier process."""


@dataclass(frozen=True)
class Backends(Generic[Kernel]):
    """An operation's backends on one kind of hardware. Each is checked once at most."""

    operation: str
    hardware: Hardware
    names: Sequence[str]
    """The likeliest to be fast first. The last is `xla`, which runs anywhere. Any further words name a variant."""
    load: Callable[[str], Kernel]
    check: Callable[[Kernel], None] | None
    """Raises if a kernel fails on the device. None when there is no device to run on."""
    key: str | None = None
    """The config key under `kernels` that chooses among them, if it is not named as the operation."""
    _passed: dict[str, Kernel] = field(default_factory=dict)
    _failed: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        assert self.names[-1] == "xla", "auto would never try a backend that comes after xla"

    @property
    def candidates(self) -> list[str]:
        """The backends that `auto` may take on the hardware."""
        return [name for name in self.names if not obstacle(name, self.hardware)]

    def among(self, names: Sequence[str]) -> "Backends[Kernel]":
        """Only these and `xla`. What either has checked, the other does not check again."""
        return replace(self, names=[name for name in self.names if name in (*names, "xla")])

    def choose(self, requested: str, preferred: str | None = None) -> tuple[str, Kernel]:
        """A name and its kernel. `auto` warns of each that fails its check and takes the next; a named one raises."""
        key = f"kernels.{self.key or self.operation}"
        if requested == "auto":
            order = sorted(self.candidates, key=lambda name: name != preferred)
            return next(self._passing(order[: order.index("xla")]), None) or self.choose("xla")
        reason = obstacle(requested, self.hardware)
        if reason:
            if self.hardware.is_gpu or requested == "cudnn":
                raise UserError(f"{key}={requested} {reason}. Use {key}=auto.")
            messages.note(f"{key}={requested} runs interpreted without a GPU, which is slow.")
        try:
            return requested, self.verified(requested)
        except Exception as error:
            remedy = "Check the driver and the JAX install." if requested == "xla" else f"Use {key}=auto or {key}=xla."
            raise UserError(f"{self._failure(requested, error)}\n{remedy}") from error

    def verified(self, name: str) -> Kernel:
        """The backend's kernel, once it has passed its check."""
        if name in self._failed:
            raise _FailedBefore(self._failed[name])
        if name not in self._passed:
            try:
                self._passed[name] = self._checked(name)
            except Exception as error:
                self._failed[name] = first_line(error)
                raise
        return self._passed[name]

    def fastest(self, seconds_of: Callable[[Kernel], float], *work: Any) -> str:
        """The fastest by `seconds_of` of those that pass their check, or else `xla`. Cached for the same `work`."""
        timings, names = Timings(self.operation, self.hardware, *work), self.candidates[:-1]
        stored = {name: seconds for name, seconds in timings.stored().items() if name in names}
        # One that failed its check at the time may pass now, as after a library was installed.
        if stored and not any(self._passing([name for name in names if name not in stored])):
            return quickest(stored)
        passed, seconds = dict(self._passing(names)), {}
        for name, kernel in passed.items():
            try:
                with self.crash_guard(name):
                    seconds[name] = seconds_of(kernel)
            except Exception as error:
                messages.warn(f"The {name} {self.operation} kernel could not be timed: {first_line(error)}")
        has_any_crashed = any(_crash_marker(name, self.operation, self.hardware) for name in names)
        if seconds and len(seconds) == len(passed) and not has_any_crashed:
            timings.store(seconds)
        return quickest(seconds) if seconds else next(iter(passed), "xla")

    def crash_guard(self, name: str) -> contextlib.AbstractContextManager:
        """Around a kernel's first runs, so that the next start avoids it if it hangs or crashes."""
        is_risky = self.hardware.is_gpu and name != "xla"
        return on_trial(name, self.operation, self.hardware) if is_risky else contextlib.nullcontext()

    def _passing(self, names: Sequence[str]) -> Iterator[tuple[str, Kernel]]:
        for name in names:
            try:
                yield name, self.verified(name)
            except _FailedBefore:
                continue
            except Exception as error:  # a compiler or a driver can raise anything, and a newer JAX may lack a lowering
                messages.warn(f"{self._failure(name, error)}\nUsing another backend instead.")

    def _checked(self, name: str) -> Kernel:
        kernel = self.load(name)
        if self.check and (self.hardware.is_gpu or name != "xla"):  # XLA on a CPU is what the test suite runs
            with self.crash_guard(name):
                self.check(kernel)
        return kernel

    def _failure(self, name: str, error: Exception) -> str:
        return f"The {name} {self.operation} kernel failed its check on the {self.hardware.kind}: {first_line(error)}"


def backend_of(name: str) -> str:
    """Without any variant: as the config and the reports name it."""
    return name.partition(" ")[0]


def obstacle(backend: str, hardware: Hardware) -> str | None:
    """Why the backend cannot be compiled for the hardware; None if it can."""
    if backend_of(backend) == "mosaic":
        return None if hardware.capability == (9, 0) else f"needs compute capability 9.0, which a {hardware.kind} lacks"
    return (
        None
        if backend == "xla" or hardware.has_bf16
        else f"needs compute capability 8.0, which a {hardware.kind} lacks"
    )


def matmul_precision(dtype: jnp.dtype) -> contextlib.AbstractContextManager:
    """The precision that the checks assume. Left alone, a GPU rounds fp32 matmul inputs to ten bits."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default")


def dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """A matmul at that precision inside a Triton kernel, summed in fp32."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else jax.lax.Precision.DEFAULT
    return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


def require_close(results: Mapping[str, tuple[Any, Any]], dtype: Any) -> None:
    """Raises `KernelMismatch` unless each named pair, a kernel's result and the reference's, is close."""
    tolerance = _TOLERANCES[jnp.dtype(dtype).name]
    for name, pair in results.items():
        actual, expected = (np.asarray(array, np.float32) for array in pair)
        error = np.max(np.abs(actual - expected) / (np.abs(expected) + np.sqrt(np.mean(expected**2))))
        if not error <= tolerance:
            raise KernelMismatch(f"its {name} is off by {error:.2g} relative to the reference (limit {tolerance})")


def least_seconds(run: Callable[[], Any]) -> float:
    """The shortest time of several synchronised calls, after one that compiles."""
    jax.block_until_ready(run())
    times = []
    for _ in range(_TIMED_CALLS):
        started = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - started)
    return min(times)


class Timings:
    """The cached seconds that each way of doing one piece of work takes on one kind of GPU."""

    def __init__(self, *key: Any) -> None:
        self._path = _stem("race", *key).with_suffix(".json")

    def stored(self) -> dict[str, float]:
        """Empty if the work has yet to be timed, or the file is damaged."""
        return read_cached(self._path) or {}

    def store(self, seconds: dict[str, float]) -> None:
        """Only for complete timings, with no backend left out by accident."""
        write_cached(self._path, seconds)


def quickest(seconds: dict[str, float]) -> str:
    return min(seconds, key=seconds.__getitem__)


@contextlib.contextmanager
def on_trial(*key: Any) -> Iterator[None]:
    """Runs a kernel that may hang or crash the GPU, and take the process with it. If it has, raises `_CrashedBefore`.

    A marker file is empty while all is well, and gets a traceback on a fatal signal or after `HUNG_SECONDS`. So a
    process that is merely preempted or interrupted leaves no evidence against the kernel.
    """
    earlier = _crash_marker(*key)
    if earlier:
        raise _CrashedBefore(f"an earlier start hung or crashed in it. Delete {earlier} to try it again")
    marker = _stem(socket.gethostname(), *key).with_suffix(f".{os.getpid()}")
    with marker.open("w") as file:
        try:
            with _recording_faults(file):
                yield
            file.truncate(0)  # it may have been slow, but it came back
        except Exception as error:
            file.truncate(0)
            if _LOST_CONTEXT.search(str(error)):
                print(error, file=file, flush=True)
            raise
        finally:
            if not os.fstat(file.fileno()).st_size:
                marker.unlink(missing_ok=True)


def _crash_marker(*key: Any) -> Path | None:
    """The marker that a hang or a crash under `on_trial` has left on this host."""
    stem = _stem(socket.gethostname(), *key)
    for marker in stem.parent.glob(f"{stem.name}.*"):
        owner = int(marker.suffix[1:])
        if owner != os.getpid() and psutil.pid_exists(owner):
            continue
        with contextlib.suppress(FileNotFoundError):  # another process may be clearing up too
            if marker.stat().st_size:
                return marker
            marker.unlink()
    return None


@contextlib.contextmanager
def _recording_faults(file: IO[str]) -> Iterator[None]:
    """`faulthandler` writes from C, so it works while a driver call holds the interpreter."""
    was_enabled = faulthandler.is_enabled()
    faulthandler.enable(file)
    faulthandler.dump_traceback_later(HUNG_SECONDS, file=file)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()
        faulthandler.disable()
        if was_enabled and sys.__stderr__:
            faulthandler.enable(sys.__stderr__)


def _stem(*key: Any) -> Path:
    return cache_folder("kernels") / digest(jtrain.__version__, jax.__version__, *map(str, key))
