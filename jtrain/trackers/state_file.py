"""`training_state.json` and `heartbeat`: what a run is doing now."""

import time
from pathlib import Path
from typing import Any

from jtrain.errors import UserError
from jtrain.events import ENDINGS, Event
from jtrain.files import read_text, write_json, write_text
from jtrain.trackers.gpus import find_gpus, read_gpu
from jtrain.trackers.log import read_events

FORMAT_VERSION = 1
DEAD_AFTER_SECONDS = 60

_HISTORY = 100
_FROM_STEP = {
    "epoch": "epoch",
    "loss": "loss",
    "learning_rate": "lr",
    "gradient_norm": "grad_norm",
    "tokens_per_second": "tok_s",
}


class StateFile:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._state: dict[str, Any] = {}
        self._gpus: list[Any] = []

    def record(self, event: Event) -> None:
        state = self._state
        if event["type"] == "config":
            config, self._gpus = event["config"], find_gpus()
            state.update(dict.fromkeys(_FROM_STEP), format_version=FORMAT_VERSION, status="running")
            state["loss_history"] = self._earlier_losses(event["step"])
            state.update(step=event["step"], total_steps=event["total_steps"], start_timestamp_ms=event["timestamp"])
            state.update(steps_per_epoch=event["steps_per_epoch"], model_name=event["model_name"])
            state.update(total_epochs=-(-event["total_steps"] // event["steps_per_epoch"]))
            state.update(optimizer_name=event["optimizer_name"], batch_size=config["data"]["batch_size"])
        elif event["type"] == "step":
            state.update(
                {ours: event[theirs] for ours, theirs in _FROM_STEP.items()}, step=event["step"], status="running"
            )
            state["loss_history"] = [*state["loss_history"], event["loss"]][-_HISTORY:]
        elif event["type"] in ENDINGS:
            state.update(status=event["type"], step=event["step"])

    def _earlier_losses(self, step: int) -> list[float | None]:
        events = read_events(self._folder / "training_log.jsonl") if step else ()
        losses = {event["step"]: event["loss"] for event in events if event["type"] == "step" and event["step"] <= step}
        return [losses[at] for at in sorted(losses)[-_HISTORY:]]

    def flush(self) -> None:
        now = int(time.time() * 1000)
        write_json(
            self._folder / "training_state.json",
            self._state | {"timestamp_ms": now, "gpus": [*map(read_gpu, self._gpus)]},
        )
        write_text(self._folder / "heartbeat", f"{now}\t{self._state['step']}\n")

    def close(self) -> None:
        """Nothing stays open."""


def heartbeat_age(folder: Path) -> float | None:
    """In seconds."""
    try:
        return time.time() - int(read_text(folder / "heartbeat").partition("\t")[0]) / 1000
    except (UserError, ValueError):
        return None


def true_status(folder: Path, last_known: str, last_event_ms: int) -> str:
    """A killed run cannot say so: it is the one that claims to be running and shows no sign of life."""
    age = min(filter(None, [heartbeat_age(folder), time.time() - last_event_ms / 1000]), default=0)
    return "dead" if last_known == "running" and age > DEAD_AFTER_SECONDS else last_known
