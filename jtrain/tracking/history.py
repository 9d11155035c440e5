"""A run as its log tells it."""

import contextlib
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from jtrain.config.keys import flatten
from jtrain.errors import UserError
from jtrain.events import ENDINGS, Event
from jtrain.tracking.log import describe, metrics_of, rewinds_to
from jtrain.tracking.store import true_status


class History:
    def __init__(self, folder: Path) -> None:
        self.folder, self._log, self._read_bytes = folder, folder / "training_log.jsonl", 0
        self.curves: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self.latest: dict[str, Event] = {}
        """The last event of each type."""
        self.notable: list[tuple[Event, str]] = []
        self.samples: dict[tuple[str, int], str] = {}
        self._claimed, self._last_ms, self.step = "running", 0, 0
        self.catch_up()
        if "config" not in self.latest:
            raise UserError(
                f"{folder} has no training_log.jsonl of a run. Give a training.output_dir, once it has begun."
            )

    def catch_up(self) -> None:
        """Reads the lines that have been completed since the last call."""
        with contextlib.suppress(OSError), self._log.open("rb") as file:
            file.seek(self._read_bytes)
            for line in (line for line in file if line.endswith(b"\n")):
                self._read_bytes += len(line)
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    self._add(json.loads(line))

    def _add(self, event: Event) -> None:
        kind = event["type"]
        self.latest[kind], self._last_ms = event, event["timestamp"]
        self.step = event.get("step", self.step)
        if (step := rewinds_to(event)) is not None:
            for name, curve in self.curves.items():
                self.curves[name] = {at: value for at, value in curve.items() if at <= step}
            self.samples = {key: text for key, text in self.samples.items() if key[1] <= step}
        if kind in ("config", "step", *ENDINGS):
            self._claimed = kind if kind in ENDINGS else "running"
        if kind == "sample":
            self.samples[event["prompt"], event["step"]] = event["text"]
        for name, value in metrics_of(event).items():
            self.curves[name][event["step"]] = value
        if words := describe(event):
            self.notable.append((event, words))

    @property
    def status(self) -> str:
        return true_status(self.folder, self._claimed, self._last_ms)

    @property
    def header(self) -> Event:
        return self.latest["config"]

    @property
    def config(self) -> dict[str, Any]:
        return dict(flatten(self.header["config"]))

    def last(self, name: str) -> float | None:
        curve = self.curves[name]
        return curve[max(curve)] if curve else None

    def points(self, name: str, most: int) -> np.ndarray:
        """`[point, 2]` of steps and values; a longer curve is averaged in `most` stretches."""
        points = np.array(sorted(self.curves[name].items()), float).reshape(-1, 2)
        return points if len(points) <= most else np.array([part.mean(0) for part in np.array_split(points, most)])


def differences(configs: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for config in configs for name in config if name != "training.output_dir")
    rows = {name: [config.get(name) for config in configs] for name in names}
    return {name: values for name, values in rows.items() if any(value != values[0] for value in values)}
