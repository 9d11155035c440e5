"""The registry of runs."""

import datetime
import json
import sqlite3
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from jtrain.config.keys import KEYS
from jtrain.errors import UserError
from jtrain.trackers.state_file import true_status
from jtrain.trackers.store import opened, registry_path
from jtrain.trackers.wording import number
from jtrain.views.history import differences
from jtrain.views.terminal import STATUS_STYLES, plain, table

Run = dict[str, Any]

_QUERY = (
    "SELECT runs.*, name AS experiment FROM runs JOIN experiments ON experiment_id = experiments.id ORDER BY runs.id"
)


def read_runs(store: Path) -> list[Run]:
    """Each with its parameters, and the latest value of each metric."""
    if not store.is_file():
        return []
    try:
        with opened(store) as database:
            runs = [dict(row) for row in database.execute(_QUERY)]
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
    """By its directory, which need not be registered, or by its number."""
    if own := read_runs(Path(name).expanduser() / "metrics.sqlite"):
        return own[0] | {"id": None}
    for run in read_runs(registry_path()):
        if name == str(run["id"]) or Path(name).expanduser().resolve() == Path(run["path"]):
            return run
    raise UserError(f"There is no run {name}. Give a run directory, or a number from `jtrain runs`.")


def _status(run: Run) -> Any:
    return plain(run["status"], STATUS_STYLES[run["status"]])


def _started(run: Run) -> str:
    return f"{datetime.datetime.fromtimestamp(run['started_ms'] / 1000):%Y-%m-%d %H:%M}"


def _place(run: Run) -> str:
    path = Path(run["path"])
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path) + " (gone)" * (
        not run["exists"]
    )


def listing(runs: list[Run]) -> RenderableType:
    if not runs:
        return plain("No runs yet.")
    rows = (
        [
            *(run["id"], run["experiment"], _status(run), f"{run['step']}/{run['total_steps']}"),
            *(number(run["metrics"].get(name)) for name in ("loss", "val_loss")),
            *(_started(run), _place(run)),
        ]
        for run in runs
    )
    return table(["run", "experiment", "status", "step", "loss", "val", "started", "directory"], rows)


def comparison(runs: list[Run]) -> RenderableType:
    """Side by side, with the keys that differ. A single run is compared with the defaults."""
    configs = [run["parameters"] for run in runs]
    if len(runs) == 1:
        defaults = json.loads(json.dumps({name: key.default for name, key in KEYS.items()}))
        keys = {name: values[:1] for name, values in differences([*configs, defaults]).items() if name in configs[0]}
    else:
        keys = differences(configs)
    metrics = sorted({name for run in runs for name in run["metrics"]})
    rows = [
        ["experiment", *(run["experiment"] for run in runs)],
        ["status", *map(_status, runs)],
        ["reason", *(run["reason"] for run in runs)],
        ["step", *(f"{run['step']}/{run['total_steps']}" for run in runs)],
        ["started", *map(_started, runs)],
        [],
        *([name, *(number(run["metrics"].get(name)) for run in runs)] for name in metrics),
        [],
        *([name, *values] for name, values in keys.items()),
    ]
    return table(["", *map(_place, runs)], rows)
