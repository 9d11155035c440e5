"""`training_state.json` and `heartbeat`: what a run is doing now.

Runs in SQLite: every metric in the run's own store, and the latest of each in the user's registry.
"""

import contextlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jtrain.config.keys import flatten
from jtrain.errors import UserError
from jtrain.events import ENDINGS, Event
from jtrain.files import read_text, require_local, write_json, write_text
from jtrain.nvml import find_gpus, read_gpu
from jtrain.tracking.log import is_logged, metrics_of, read_events, rewinds_to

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


SCHEMA_VERSION = 1

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS experiments (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE);
CREATE TABLE IF NOT EXISTS runs (
    id INTEGER PRIMARY KEY, experiment_id INTEGER NOT NULL REFERENCES experiments, path TEXT NOT NULL UNIQUE,
    status TEXT NOT NULL, reason TEXT, step INTEGER NOT NULL, total_steps INTEGER NOT NULL,
    started_ms INTEGER NOT NULL, updated_ms INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS parameters (
    run_id INTEGER NOT NULL REFERENCES runs, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (run_id, name)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS metrics (
    run_id INTEGER NOT NULL REFERENCES runs, name TEXT NOT NULL, step INTEGER NOT NULL, value REAL NOT NULL,
    PRIMARY KEY (run_id, name, step)
) WITHOUT ROWID;
PRAGMA user_version = {SCHEMA_VERSION};
COMMIT;
"""


def registry_path() -> Path:
    home = os.environ.get("JTRAIN_HOME") or "~/.jtrain"
    require_local(home, "JTRAIN_HOME")
    return Path(home).expanduser() / "runs.sqlite"


@contextlib.contextmanager
def opened(path: Path) -> Iterator[sqlite3.Connection]:
    """For one transaction: a mounted drive uploads a file only when it is closed."""
    path.parent.mkdir(exist_ok=True, parents=True)
    with contextlib.closing(sqlite3.connect(path, timeout=10)) as database:
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version > SCHEMA_VERSION:
            raise UserError(f"{path} has schema version {version}, from a newer jtrain. Upgrade jtrain.")
        if version == 0:
            database.executescript(_SCHEMA)
        database.row_factory = sqlite3.Row
        with database:
            yield database


class _Store:
    def __init__(self, file: Path, run_path: str) -> None:
        self._file, self._run_path = file, run_path
        self._pending: list[Event] = []
        self._id = 0

    def record(self, event: Event) -> None:
        self._pending.append(event)

    def flush(self) -> None:
        if not self._pending:
            return
        with opened(self._file) as database:
            for event in self._pending:
                self._write(database, event)
        self._pending = []

    def close(self) -> None:
        """Nothing stays open."""

    def _write(self, database: sqlite3.Connection, event: Event) -> None:
        if event["type"] == "config":
            self._register(database, event)
        if (step := rewinds_to(event)) is not None:
            database.execute("DELETE FROM metrics WHERE run_id = ? AND step > ?", (self._id, step or -1))
        if event["type"] in ("step", *ENDINGS):
            status = "running" if event["type"] == "step" else event["type"]
            database.execute(
                "UPDATE runs SET status = ?, reason = ?, step = ?, updated_ms = ? WHERE id = ?",
                (status, event.get("reason"), event["step"], event["timestamp"], self._id),
            )
        self._write_metrics(database, event)

    def _write_metrics(self, database: sqlite3.Connection, event: Event) -> None:
        rows = [(self._id, name, event["step"], value) for name, value in metrics_of(event).items()]
        database.executemany("INSERT OR REPLACE INTO metrics VALUES (?, ?, ?, ?)", rows)

    def _register(self, database: sqlite3.Connection, event: Event) -> None:
        values = {**event, "name": event["config"]["tracking"]["experiment"], "path": self._run_path}
        database.execute("INSERT OR IGNORE INTO experiments (name) VALUES (:name)", values)
        database.execute(
            """INSERT INTO runs (experiment_id, path, status, step, total_steps, started_ms, updated_ms)
            SELECT id, :path, 'running', :step, :total_steps, :timestamp, :timestamp FROM experiments WHERE name = :name
            ON CONFLICT (path) DO UPDATE SET experiment_id = excluded.experiment_id, status = 'running', reason = NULL,
                step = :step, total_steps = :total_steps, updated_ms = :timestamp,
                started_ms = CASE WHEN :step THEN started_ms ELSE :timestamp END""",
            values,
        )
        self._id = database.execute("SELECT id FROM runs WHERE path = :path", values).fetchone()[0]
        parameters = [(self._id, name, json.dumps(value)) for name, value in flatten(event["config"])]
        database.executemany("INSERT OR REPLACE INTO parameters VALUES (?, ?, ?)", parameters)


class RunStore(_Store):
    def __init__(self, folder: Path, interval: int) -> None:
        super().__init__(folder / "metrics.sqlite", ".")  # the folder may be moved
        self._interval = interval

    def record(self, event: Event) -> None:
        if is_logged(event, self._interval):
            super().record(event)


class Registry(_Store):
    def __init__(self, folder: Path) -> None:
        super().__init__(registry_path(), os.fsencode(folder.resolve()).decode(errors="backslashreplace"))

    def record(self, event: Event) -> None:
        if event["type"] == "step" and self._pending and self._pending[-1]["type"] == "step":
            self._pending.pop()
        super().record(event)

    def _write_metrics(self, database: sqlite3.Connection, event: Event) -> None:
        names = [(self._id, name) for name in metrics_of(event)]
        database.executemany("DELETE FROM metrics WHERE run_id = ? AND name = ?", names)
        super()._write_metrics(database, event)
