"""Keeping slow disks and services off the training loop."""

import queue
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from jtrain import messages
from jtrain.errors import first_line
from jtrain.events import Event, Tracker, tell_each

_FLUSH_SECONDS = 2.0
_MOST_FAILURES = 150
_CLOSE_SECONDS = 120.0


class SlowTracker(Tracker, Protocol):
    def flush(self) -> None:
        """Called every few seconds from the first event on, whether or not anything has happened."""
        ...


class Background:
    """Runs trackers in a thread. One that keeps failing is turned off, and the others go on."""

    def __init__(self, trackers: Sequence[SlowTracker]) -> None:
        self._trackers = list(trackers)
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._failures: Counter[SlowTracker] = Counter()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trackers", daemon=True)

    def record(self, event: Event) -> None:
        self._events.put(event)
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.ident is not None:
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.is_set()
            events = [self._events.get() for _ in range(self._events.qsize())]
            tell_each(self._trackers, lambda tracker, events=events: [*map(tracker.record, events)])  # type: ignore[misc]
            tell_each(self._trackers, self._flush)
            self._closing.wait(_FLUSH_SECONDS)
        tell_each(self._trackers, lambda tracker: tracker.close())

    def _flush(self, tracker: SlowTracker) -> None:
        """A disk or a lock is often back a moment later."""
        try:
            tracker.flush()
            self._failures[tracker] = 0
        except Exception as error:
            self._failures[tracker] += 1
            if self._failures[tracker] == 1:
                messages.warn(f"{type(tracker).__name__} failed, and will be tried again: {first_line(error)}")
            elif self._failures[tracker] > _MOST_FAILURES:
                raise
