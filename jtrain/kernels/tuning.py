"""What trying backends on a GPU has shown, remembered on disk."""

import contextlib
import faulthandler
import os
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import jax
import psutil

import jtrain
from jtrain.files import cache_folder, digest, read_cached, write_cached

HUNG_SECONDS = 90

_REPEATS = 10
_LOST_CONTEXT = re.compile(r"CUDA_ERROR_(ILLEGAL|LAUNCH_FAILED|MISALIGNED)")


class Shunned(Exception):
    """A kernel is not tried, because it has hung or crashed before."""


def least_seconds(run: Callable[[], Any]) -> float:
    """Of several synchronised calls, after one that compiles."""
    jax.block_until_ready(run())
    times = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - started)
    return min(times)


class Race:
    """The seconds that each way of doing one piece of work takes on one kind of GPU."""

    def __init__(self, *circumstances: Any) -> None:
        self._path = _stem("race", *circumstances).with_suffix(".json")

    def stored(self) -> dict[str, float]:
        """Empty if the race has yet to be run, or its file is damaged."""
        return read_cached(self._path) or {}

    def store(self, seconds: dict[str, float]) -> None:
        """Only for a race that ran to its end, with nobody left out by accident."""
        write_cached(self._path, seconds)


def winner(seconds: dict[str, float]) -> str:
    return min(seconds, key=seconds.__getitem__)


@contextlib.contextmanager
def on_trial(*circumstances: Any) -> Iterator[None]:
    """Runs a kernel that may hang or crash the GPU, and take the process with it. If it has, raises `Shunned`.

    A marker file is empty while all is well, and gets a traceback on a fatal signal or after `HUNG_SECONDS`. So a
    process that is merely preempted or interrupted leaves no evidence against the kernel.
    """
    if evidence := find_evidence(*circumstances):
        raise Shunned(f"an earlier start hung or crashed in it. Delete {evidence} to try it again")
    marker = _stem(socket.gethostname(), *circumstances).with_suffix(f".{os.getpid()}")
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


def find_evidence(*circumstances: Any) -> Path | None:
    """The marker of a trial on this host that ended in a hang or a crash."""
    stem = _stem(socket.gethostname(), *circumstances)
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


def _stem(*circumstances: Any) -> Path:
    return cache_folder("kernels") / digest(jtrain.__version__, jax.__version__, *map(str, circumstances))
