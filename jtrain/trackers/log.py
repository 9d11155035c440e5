"""`training_log.jsonl`."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from jtrain.events import Event
from jtrain.files import to_json


def is_logged(event: Event, interval: int) -> bool:
    """Everything but the steps between intervals."""
    return event["type"] != "step" or event["step"] % interval == 0 or event["step"] == event["total_steps"]


def read_events(path: Path) -> Iterator[Event]:
    """Leaves out a line that is still being written, or that a kill has torn."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield json.loads(line)


class TrainingLog:
    def __init__(self, path: Path, interval: int) -> None:
        self._path, self._interval = path, interval

    def record(self, event: Event) -> None:
        if event["type"] == "config":
            self._drop_torn_line()
        if is_logged(event, self._interval):
            # Closed each time, because a mounted drive uploads a file only then.
            with self._path.open("a", encoding="utf-8") as file:
                file.write(to_json(event) + "\n")

    def close(self) -> None:
        """Nothing stays open."""

    def _drop_torn_line(self) -> None:
        """A killed run may have left half an event."""
        if self._path.exists():
            with self._path.open("r+b") as file:
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
