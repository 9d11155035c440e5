"""What a run and its GPUs are doing, for other processes to see.

The run writes `training_state.json` and `heartbeat`, which are stored formats. `History` follows a run from outside.
"""

import contextlib
import json
import math
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pynvml

from jtrain.config.keys import flatten
from jtrain.errors import UserError
from jtrain.events import ENDINGS, LOG_NAME, Event, describe, metrics_of, read_events, rewinds_to
from jtrain.files import read_json_object, read_text, write_json, write_text

_STATE_NAME = "training_state.json"
_HEARTBEAT_NAME = "heartbeat"
_FORMAT_VERSION = 1
_DEAD_AFTER_SECONDS = 60
_LOSSES_KEPT = 100
# Fields of the state file, and the fields of a step event that they copy.
_FROM_STEP = {
    "epoch": "epoch",
    "loss": "loss",
    "learning_rate": "lr",
    "gradient_norm": "grad_norm",
    "tokens_per_second": "tok_s",
}
# Fields of each entry of the state file's `gpus`.
_GPU_READINGS: dict[str, Callable[[Any], Any]] = {
    "name": lambda gpu: pynvml.nvmlDeviceGetName(gpu),
    "utilization_percent": lambda gpu: pynvml.nvmlDeviceGetUtilizationRates(gpu).gpu,
    "memory_used_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).used,
    "memory_total_bytes": lambda gpu: pynvml.nvmlDeviceGetMemoryInfo(gpu).total,
    "temperature_c": lambda gpu: pynvml.nvmlDeviceGetTemperature(gpu, pynvml.NVML_TEMPERATURE_GPU),
    "power_w": lambda gpu: pynvml.nvmlDeviceGetPowerUsage(gpu) / 1000,
}


class StateFile:
    """The tracker that writes the state file and the heartbeat."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._state: dict[str, Any] = {}
        self._gpus: list[Any] = []

    def record(self, event: Event) -> None:
        if event["type"] == "config":
            self._gpus = find_gpus()
            self._state = {
                **dict.fromkeys(_FROM_STEP),
                "format_version": _FORMAT_VERSION,
                "status": "running",
                "loss_history": self._earlier_losses(event["step"]),
                "step": event["step"],
                "total_steps": event["total_steps"],
                "start_timestamp_ms": event["timestamp"],
                "steps_per_epoch": event["steps_per_epoch"],
                "model_name": event["model_name"],
                "total_epochs": math.ceil(event["total_steps"] / event["steps_per_epoch"]),
                "optimizer_name": event["optimizer_name"],
                "batch_size": event["config"]["data"]["batch_size"],
            }
        elif event["type"] == "step":
            losses = [*self._state["loss_history"], event["loss"]][-_LOSSES_KEPT:]
            self._state |= {stored: event[field] for stored, field in _FROM_STEP.items()}
            self._state |= {"status": "running", "step": event["step"], "loss_history": losses}
        elif event["type"] in ENDINGS:
            self._state |= {"status": event["type"], "step": event["step"]}

    def _earlier_losses(self, step: int) -> list[float | None]:
        events = read_events(self._folder / LOG_NAME) if step else ()
        losses = {event["step"]: event["loss"] for event in events if event["type"] == "step" and event["step"] <= step}
        return [losses[at] for at in sorted(losses)[-_LOSSES_KEPT:]]

    def flush(self) -> None:
        now = int(time.time() * 1000)
        gpus = [read_gpu(gpu) for gpu in self._gpus]
        write_json(self._folder / _STATE_NAME, self._state | {"timestamp_ms": now, "gpus": gpus})
        write_text(self._folder / _HEARTBEAT_NAME, f"{now}\t{self._state['step']}\n")

    def close(self) -> None:
        """Nothing stays open."""


def find_gpus() -> list[Any]:
    """Returns the NVML handles of this host's GPUs, or none without a driver."""
    try:
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


def read_gpu(gpu: Any) -> dict[str, Any]:
    """Returns the GPU's NVML readings, with None for each that it does not offer."""
    readings = dict.fromkeys(_GPU_READINGS)
    for name, read in _GPU_READINGS.items():
        with contextlib.suppress(pynvml.NVMLError):
            readings[name] = read(gpu)
    return readings


def heartbeat_age(folder: Path) -> float | None:
    """Returns the seconds since the run's last heartbeat, or None if it has none."""
    try:
        return time.time() - int(read_text(folder / _HEARTBEAT_NAME).partition("\t")[0]) / 1000
    except (UserError, ValueError):
        return None


def true_status(folder: Path, last_known: str, last_event_ms: int) -> str:
    """Returns `last_known`, or `dead` for a run that was killed: it claims to be running and shows no sign of life."""
    age = min(filter(None, [heartbeat_age(folder), time.time() - last_event_ms / 1000]), default=0)
    return "dead" if last_known == "running" and age > _DEAD_AFTER_SECONDS else last_known


class History:
    """A run's curves, samples and notable events, read from its log as that grows."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.step = folder, 0
        self.curves: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self.latest: dict[str, Event] = {}
        """The last event of each type."""
        self.notable: list[tuple[Event, str]] = []
        self.samples: dict[tuple[str, int], str] = {}
        self.scored: dict[int, Event] = {}
        """By step, the `eval` events that have metrics, each with the `answers` that were wrong."""
        self.completions: dict[int, list[dict[str, Any]]] = {}
        """By step, some of a rollout's."""
        self._last_known, self._last_ms, self._read_bytes = "running", 0, 0
        self.catch_up()
        if "config" not in self.latest:
            raise UserError(f"{folder} has no {LOG_NAME} of a run. Give a training.output_dir, once it has begun.")

    def catch_up(self) -> None:
        """Reads the lines that have been completed since the last call."""
        with contextlib.suppress(OSError), (self.folder / LOG_NAME).open("rb") as file:
            file.seek(self._read_bytes)
            for line in (line for line in file if line.endswith(b"\n")):
                self._read_bytes += len(line)
                with contextlib.suppress(ValueError, KeyError, TypeError):
                    self._add(json.loads(line))

    def _add(self, event: Event) -> None:
        kind = event["type"]
        self.latest[kind], self._last_ms = event, event["timestamp"]
        self.step = event.get("step", self.step)
        step = rewinds_to(event)
        if step is not None:
            for name, curve in self.curves.items():
                self.curves[name] = {at: value for at, value in curve.items() if at <= step}
            self.samples = {key: text for key, text in self.samples.items() if key[1] <= step}
            self.scored = {at: scored for at, scored in self.scored.items() if at <= step}
            self.completions = {at: shown for at, shown in self.completions.items() if at <= step}
        if kind == "completions":
            self.completions[event["step"]] = event["completions"]
        if kind in ("config", "step", *ENDINGS):
            self._last_known = kind if kind in ENDINGS else "running"
        if kind == "eval" and event.get("metrics"):
            self.scored[event["step"]] = event | {"answers": []}
        if kind == "wrong_answers":
            self.scored[event["step"]]["answers"] = event["answers"]
        if kind == "sample":
            self.samples[event["prompt"], event["step"]] = event["text"]
        for name, value in metrics_of(event).items():
            self.curves[name][event["step"]] = value
        words = describe(event)
        if words:
            self.notable.append((event, words))

    @property
    def status(self) -> str:
        return true_status(self.folder, self._last_known, self._last_ms)

    @property
    def header(self) -> Event:
        return self.latest["config"]

    @property
    def config(self) -> dict[str, Any]:
        return dict(flatten(self.header["config"]))

    def gpu_readings(self) -> list[dict[str, Any]]:
        try:
            return read_json_object(self.folder / _STATE_NAME)["gpus"]
        except UserError:
            return []

    def latest_completions(self) -> list[dict[str, Any]]:
        return self.completions[max(self.completions)] if self.completions else []

    def last(self, name: str) -> float | None:
        curve = self.curves[name]
        return curve[max(curve)] if curve else None

    def points(self, name: str, most: int) -> np.ndarray:
        """Returns a curve as `[point, 2]` of steps and values, averaged down to at most `most` points."""
        points = np.array(sorted(self.curves[name].items()), float).reshape(-1, 2)
        return points if len(points) <= most else np.array([part.mean(0) for part in np.array_split(points, most)])
