"""Runs in SQLite: every metric in the run's own `metrics.sqlite`, and the latest of each in the user's registry.

The schema is a stored format. Parameters are stored under their config keys, and metrics under their names in events.
"""

import contextlib
import json
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jtrain.config.keys import flatten
from jtrain.errors import UserError
from jtrain.events import ENDINGS, Event, is_logged, metrics_of, rewinds_to
from jtrain.files import require_local
from jtrain.tracking.status import true_status

Run = dict[str, Any]
"""A run as `jtrain runs --json` prints it."""

_RUN_STORE_NAME = "metrics.sqlite"
_SCHEMA_VERSION = 1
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
PRAGMA user_version = {_SCHEMA_VERSION};
COMMIT;
"""
_SELECT_RUNS = """
SELECT runs.*, name AS experiment FROM runs JOIN experiments ON experiment_id = experiments.id ORDER BY runs.id
"""


class _Store:
    """A tracker that collects events, and writes them in one transaction at each `flush`."""

    def __init__(self, file: Path, run_path: str) -> None:
        self._file, self._run_path = file, run_path
        self._pending: list[Event] = []
        self._id = 0

    def record(self, event: Event) -> None:
        self._pending.append(event)

    def flush(self) -> None:
        if not self._pending:
            return
        with _transaction(self._file) as database:
            for event in self._pending:
                self._write(database, event)
        self._pending = []

    def close(self) -> None:
        """Nothing stays open."""

    def _write(self, database: sqlite3.Connection, event: Event) -> None:
        if event["type"] == "config":
            self._register(database, event)
        step = rewinds_to(event)
        if step is not None:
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
    """The run's own store, with the metrics of every logged step."""

    def __init__(self, folder: Path, interval: int) -> None:
        super().__init__(folder / _RUN_STORE_NAME, ".")  # the folder may be moved
        self._interval = interval

    def record(self, event: Event) -> None:
        if is_logged(event, self._interval):
            super().record(event)


class Registry(_Store):
    """The store of all the user's runs, with the latest value of each metric."""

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


def registry_path() -> Path:
    home = os.environ.get("JTRAIN_HOME") or "~/.jtrain"
    require_local(home, "JTRAIN_HOME")
    return Path(home).expanduser() / "runs.sqlite"


def read_runs(store: Path) -> list[Run]:
    """Returns a store's runs, each with its parameters and the latest value of each metric."""
    if not store.is_file():
        return []
    try:
        with _transaction(store) as database:
            runs = [dict(row) for row in database.execute(_SELECT_RUNS)]
            for run in runs:
                parameters = database.execute("SELECT name, value FROM parameters WHERE run_id = :id", run)
                run["parameters"] = {name: json.loads(value) for name, value in parameters}
                latest = "SELECT name, value, max(step) FROM metrics WHERE run_id = :id GROUP BY name"
                run["metrics"] = {name: value for name, value, _ in database.execute(latest, run)}
                run["path"] = str((store.parent / run["path"]).resolve())
                run["status"] = true_status(Path(run["path"]), run["status"], run["updated_ms"])
                run["exists"] = Path(run["path"]).is_dir()
    except sqlite3.Error as error:
        raise UserError(f"Cannot read {store}: {error}. Move it away; the runs themselves are not affected.") from None
    return runs


def find_run(name: str) -> Run:
    """Finds a run by its directory, which need not be registered, or by its number in the registry."""
    own = read_runs(Path(name).expanduser() / _RUN_STORE_NAME)
    if own:
        return own[0] | {"id": None}
    for run in read_runs(registry_path()):
        if name == str(run["id"]) or Path(name).expanduser().resolve() == Path(run["path"]):
            return run
    raise UserError(f"There is no run {name}. Give a run directory, or a number from `jtrain runs`.")


@contextlib.contextmanager
def _transaction(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens the store for one transaction only, because a mounted drive uploads a file when it is closed."""
    path.parent.mkdir(exist_ok=True, parents=True)
    with contextlib.closing(sqlite3.connect(path, timeout=10)) as database:
        version = database.execute("PRAGMA user_version").fetchone()[0]
        if version > _SCHEMA_VERSION:
            raise UserError(f"{path} has schema version {version}, from a newer jtrain. Upgrade jtrain.")
        if version == 0:
            database.executescript(_SCHEMA)
        database.row_factory = sqlite3.Row
        with database:
            yield database
