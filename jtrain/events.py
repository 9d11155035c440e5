"""A run's events: the hooks and trackers that receive them, what they say, and their log, `training_log.jsonl`.

The types and fields of events are a stored format and part of the public API.
"""

import contextlib
import enum
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from jtrain import messages
from jtrain.errors import first_line
from jtrain.files import to_json
from jtrain.messages import number

Event = dict[str, Any]
"""One line of the log."""

LOG_NAME = "training_log.jsonl"
ENDINGS = ("complete", "interrupted", "failed")
"""The types of the event that ends a run."""
POSITIONS_IN_A_BUCKET = 512
"""How many token positions share one entry of the scalar `loss_by_position`."""

METRIC_PREFIX = "metrics/"
"""Before a scorer's name, in the name of its curve."""

HEADLINES = {
    "reward": "reward",
    "completions/mean_length": "length",
    "rewards/accuracies": "preference accuracy",
    "rewards/margins": "margin",
}
"""The scalars that say more of their objective than its loss does, and their labels."""

_METRIC_FIELDS = {
    "step": ("loss", "lr", "grad_norm", "tok_s", "mfu"),
    "eval": ("val_loss", "val_ppl", "predicted_final_loss"),
    "epoch_end": ("mean_loss",),
    "noise_scale": ("noise_scale",),
}
_RAW_ESTIMATES = ("gradient_signal", "gradient_variance")  # their smoothed ratio is `noise_scale`


class Action(enum.Flag):
    """What a hook may return. Combine several with `|`."""

    EVALUATE = enum.auto()
    SAVE = enum.auto()
    STOP = enum.auto()
    ROLL_BACK = enum.auto()


Hook = Callable[[Event], Action | Mapping[str, Any] | None]
"""Gets each event, and may return an `Action` or numbers to log. Its `state`, if it has one, is checkpointed."""


class Tracker(Protocol):
    """Records events, and has no say in the run."""

    def record(self, event: Event) -> None: ...

    def close(self) -> None: ...


def make_event(kind: str, **fields: Any) -> Event:
    return {"type": kind, "timestamp": int(time.time() * 1000), **fields}


def tell_each(trackers: list[Any], call: Callable[[Any], object]) -> None:
    """Calls `call` on each tracker. One that fails is removed from the list, so that the run goes on."""
    for tracker in list(trackers):
        try:
            call(tracker)
        except Exception as error:
            messages.warn(f"{type(tracker).__name__} failed and is turned off: {first_line(error)}")
            trackers.remove(tracker)


class TrainingLog:
    """The tracker that appends events to the log."""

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


def is_logged(event: Event, interval: int) -> bool:
    """True for every event but the steps between logging intervals."""
    return event["type"] != "step" or event["step"] % interval == 0 or event["step"] == event["total_steps"]


def read_events(path: Path) -> Iterator[Event]:
    """Yields a log's events, skipping a line that is still being written or that a kill has cut short."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        for line in file:
            with contextlib.suppress(ValueError):
                yield json.loads(line)


def metrics_of(event: Event) -> dict[str, float]:
    """Returns the finite numbers in an event that get a curve."""
    values = {name: event.get(name) for name in _METRIC_FIELDS.get(event["type"], ())}
    for name, value in (event.get("scalars") or {}).items():
        if name not in _RAW_ESTIMATES:
            values.setdefault(f"val_{name}" if event["type"] == "eval" else name, value)
    if event["type"] == "eval":
        values |= {METRIC_PREFIX + name: each["mean"] for name, each in event.get("metrics", {}).items()}
    return {name: value for name, value in values.items() if isinstance(value, int | float) and math.isfinite(value)}


def rewinds_to(event: Event) -> int | None:
    """If the event starts or rolls back a run, returns the step after which earlier records no longer count."""
    if event["type"] == "config":
        return event.get("step", 0)
    return event["to_step"] if event["type"] == "rollback" else None


def describe(event: Event) -> str | None:
    """Returns the event in words for the console, the monitor and the report, or None if it is routine."""
    match event["type"]:
        case "skip":
            return f"skipped, because {event['reason']}"
        case "zclip":
            return f"gradient norm clipped from {number(event['grad_norm'])} to {number(event['clipped_to'])}"
        case "outlier":
            scores = f"loss {number(event['loss'])} (z {number(event['loss_z'])}), "
            scores += f"gradient norm {number(event['grad_norm'])} (z {number(event['grad_norm_z'])})"
            if event.get("damped_to") is not None:
                return f"damped as an outlier: {scores}; trained on with a norm of {number(event['damped_to'])}"
            after = ". So many in a row mean new data: the statistics start anew" if event["relearning"] else ""
            return f"skipped as an outlier: {scores}{after}"
        case "rollback":
            first, last = event["leaves_out"]
            return f"loss spike; rolled back to step {event['to_step']}, since steps {first} to {last} are suspect"
        case "lower_rate":
            return f"the weights had diverged; going on at {number(event['factor'])} times the learning rate"
        case "give_way":
            return f"the spike is harder data, from step {event['first']} on; training on all of it"
        case "pass_over":
            return f"left out the data of steps {event['first']} to {event['step']}"
        case "curriculum_transition":
            return f"curriculum stage {event['stage']} begins: {event['data']}"
        case "profile":
            parts = {name.removesuffix("_s"): value for name, value in event.items() if name.endswith("_s")}
            return "time: " + ", ".join(f"{name} {value / sum(parts.values()):.0%}" for name, value in parts.items())
        case "resume":
            return "resumed"
        case "early_stop" | "complete" | "interrupted" | "failed":
            return f"{event['type'].replace('_', ' ')}: {event['reason']}"
    return None


def describe_estimate(estimate: Mapping[str, Any], sign: str = "") -> str:
    """Returns a mean with its 95% interval. `sign` is `+` for a difference."""
    mean, low, high = (estimate[name] for name in ("mean", "low", "high"))
    if mean is None:
        return "no score"
    return f"{mean:{sign}.3f}" + ("" if low is None else f" ({low:{sign}.3f} to {high:{sign}.3f})")


def describe_difference(difference: Mapping[str, Any]) -> str:
    """Returns a paired difference, and what may be concluded from it."""
    if difference["low"] is None:
        return f"{describe_estimate(difference, '+')}, on too few records to tell from noise"
    verdict = "within the noise"
    if difference["low"] > 0 or difference["high"] < 0:
        verdict = "better" if difference["low"] > 0 else "worse"
    return f"{describe_estimate(difference, '+')}, {verdict}"


def describe_guards(totals: Mapping[str, float]) -> str | None:
    """Returns what the guards did in a whole run, or None if they did nothing."""
    labels = {
        "clipped": "steps clipped by ZClip",
        "damped": "steps damped as outliers",
        "skipped": "steps skipped",
        "left_out": "steps left out",
        "rollbacks": "rollbacks",
        "gave_way": "rollbacks that gave way to harder data",
    }
    parts = [f"{label}: {totals[name]:,}" for name, label in labels.items() if totals[name]]
    if totals["rate_factor"] != 1:
        parts.append(f"learning rate lowered to {number(totals['rate_factor'])} times its setting")
    if not parts:
        return None
    remedy = " If the data that was left out is sound, shuffle it or set guards.spike_factor=0."
    return f"Guards: {'; '.join(parts)}.{remedy if totals['left_out'] else ''}"
