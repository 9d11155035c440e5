"""Tables and curves for a terminal. Cells are `Text`, so that nothing from a run is read as markup.

The live view of a run.

The registry of runs.
"""

import contextlib
import datetime
import json
import sqlite3
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from jtrain.config.keys import KEYS
from jtrain.errors import UserError
from jtrain.files import read_json_object
from jtrain.messages import gib, printable
from jtrain.tracking.history import History, differences
from jtrain.tracking.log import clock, number
from jtrain.tracking.store import heartbeat_age, opened, registry_path, true_status

STATUS_STYLES = {"running": "cyan", "complete": "green", "interrupted": "yellow", "failed": "red", "dead": "bold red"}

_BRAILLE_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
_LABEL_WIDTH = 9


def show(*renderables: RenderableType) -> None:
    console = Console()
    console.width = console.width if console.is_terminal else 1000  # a pipe wants whole lines
    for renderable in renderables:
        console.print(renderable)


def plain(value: Any, style: str = "") -> Text:
    return value if isinstance(value, Text) else Text(printable("-" if value is None else str(value)), style)


def table(header: Sequence[str] | None, rows: Iterable[Sequence[Any]]) -> Table:
    result = Table(box=None, show_header=bool(header), pad_edge=False)
    rows = list(rows)
    for name in header or [""] * max(map(len, rows), default=0):
        result.add_column(plain(name), overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def curve(title: str, points: np.ndarray, width: int, height: int, style: str) -> Text:
    """In Braille characters, which have two by four dots each."""
    columns, (steps, values) = max(width - _LABEL_WIDTH - 1, 4), points.T
    low, high = values.min(), values.max()
    dense = np.interp(np.linspace(steps[0], steps[-1], 2 * columns), steps, values)
    rows = np.rint((high - dense) / (high - low or 1) * (4 * height - 1)).astype(int)
    previous, dots = np.concatenate([rows[:1], rows[:-1]]), np.arange(4 * height)[:, None]
    is_set = (np.minimum(rows, previous) <= dots) & (dots <= np.maximum(rows, previous))
    cells = np.einsum("hycx,yx->hc", is_set.reshape(height, 4, columns, 2), _BRAILLE_BITS)
    text = Text(f"{'':{_LABEL_WIDTH}} ", no_wrap=True).append(f"{title}\n", "bold")
    for index, line in enumerate(cells):
        label = number(high) if index == 0 else number(low) if index == height - 1 else ""
        text.append(f"{label:>{_LABEL_WIDTH}}│", "dim").append(
            "".join(chr(0x2800 + cell) for cell in line) + "\n", style
        )
    first = f"step {steps[0]:.0f}"
    return text.append(f"{'':{_LABEL_WIDTH}} {first}{steps[-1]:>{max(columns - len(first), 1)}.0f}", "dim")


_CURVES = {"loss": "cyan", "val_loss": "magenta", "grad_norm": "yellow", "lr": "green"}
_FIGURES = {"loss": "loss", "val_loss": "validation", "predicted_final_loss": "heading for", "tok_s": "tok/s"}
_EVENTS_SHOWN = 4


def watch(history: History, once: bool) -> None:
    """Until the run is over."""
    console = Console()
    if once or not console.is_interactive:
        console.print(frame(history, console.width, 40))
        return
    with Live(frame(history, *console.size), console=console, auto_refresh=False) as live:
        while history.status == "running":
            time.sleep(1)
            history.catch_up()
            live.update(frame(history, *console.size), refresh=True)


def frame(history: History, width: int, height: int) -> RenderableType:
    header, status = history.header, history.status
    title = plain(f"{history.folder.resolve().name}  ", "bold") + plain(status, STATUS_STYLES[status])
    if status == "dead" and (age := heartbeat_age(history.folder)):
        title += plain(f" (no heartbeat for {clock(age)}; run the same command to resume)", "red")
    figures = [f"step {history.step:,}/{header['total_steps']:,}"]
    figures += [f"{label} {number(value)}" for name, label in _FIGURES.items() if (value := history.last(name))]
    if mfu := history.last("mfu"):
        figures.append(f"MFU {mfu:.0%}")
    if status == "running" and (step := history.latest.get("step")):
        figures.append(f"{clock(step['elapsed_s'] / step['step'] * (step['total_steps'] - step['step']))} left")
    # ZClip trims a few steps in a hundred, and would push out what matters.
    events = [(f"step {event['step']}", words) for event, words in history.notable if event["type"] != "zclip"]
    gpus, events = _gpus(history) if status == "running" else [], events[-_EVENTS_SHOWN:]

    names = [name for name in _CURVES if history.curves[name]]
    rows = min(max((height - 8 - len(events) - len(gpus)) // 2 - 2, 2), 8)
    plots = [curve(name, history.points(name, width), width // 2 - 1, rows, _CURVES[name]) for name in names]
    grid = Table.grid(padding=(0, 1))
    for first in range(0, len(plots), 2):
        grid.add_row(*plots[first : first + 2])
    return Group(
        title,
        plain(f"{header['model_name']} on {len(header['devices'])} x {header['devices'][0]}", "dim"),
        Padding(ProgressBar(header["total_steps"], history.step), 0),  # alone, it would not end its line
        plain("  ".join(figures) + "\n"),
        grid,
        *(table(None, rows) for rows in (gpus, events) if rows),
    )


def _gpus(history: History) -> list[list[str]]:
    with contextlib.suppress(UserError):
        return [
            [
                gpu["name"],
                f"{number(gpu['utilization_percent'])}%",
                gib(gpu["memory_used_bytes"] or 0),
                f"{number(gpu['temperature_c'])} °C",
                f"{number(gpu['power_w'])} W",
            ]
            for gpu in read_json_object(history.folder / "training_state.json")["gpus"]
        ]
    return []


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
