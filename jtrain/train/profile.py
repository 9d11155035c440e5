"""Where the time goes."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from jtrain import messages
from jtrain.errors import first_line

_PARTS = ("data", "step", "validation", "saving")


class Profile:
    def __init__(self, interval: int, folder: Path) -> None:
        """An `interval` of 0 means never."""
        self._interval, self._folder, self._has_traced = interval, folder, False
        self.restart()

    def restart(self) -> None:
        self._seconds, self._since = dict.fromkeys(_PARTS, 0.0), time.perf_counter()

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[part] += time.perf_counter() - started

    def is_due(self, step: int) -> bool:
        return bool(self._interval) and step % self._interval == 0

    def take_split(self) -> dict[str, float]:
        """Seconds since the last call."""
        split = self._seconds | {"other": time.perf_counter() - self._since - sum(self._seconds.values())}
        self.restart()
        return {f"{part}_s": seconds for part, seconds in split.items()}

    @contextlib.contextmanager
    def tracing(self, step: int) -> Iterator[None]:
        """Traces the first step that is due, and no other: traces are large, and take seconds to write."""
        if self._has_traced or not self.is_due(step):
            yield
            return
        self._has_traced = True
        with _or_warn():
            jax.profiler.start_trace(self._folder)
        try:
            yield
        finally:
            with _or_warn():
                jax.profiler.stop_trace()


@contextlib.contextmanager
def _or_warn() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        messages.warn(f"The profiler failed: {first_line(error)}")
