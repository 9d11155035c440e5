"""Runs in the terminal: the live view of `jtrain monitor`, and the tables of `jtrain runs`.

Every cell is a `Text`, so that nothing from a run is read as Rich's markup.
"""

import datetime
import json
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

from jtrain.config.keys import KEYS, differences
from jtrain.events import HEADLINES, METRIC_PREFIX
from jtrain.messages import clock, gib, number, printable
from jtrain.tracking.status import History, heartbeat_age
from jtrain.tracking.store import Run

_STATUS_STYLES = {"running": "cyan", "complete": "green", "interrupted": "yellow", "failed": "red", "dead": "bold red"}
_CURVES = {"reward": "blue", "completions/mean_length": "red", "rewards/accuracies": "blue"}
_CURVES |= {"loss": "cyan", "val_loss": "magenta", "grad_norm": "yellow", "lr": "green"}
_CURVES_SHOWN, _COMPLETIONS_SHOWN = 4, 3
_FIGURES = {"loss": "loss", "val_loss": "validation", "predicted_final_loss": "heading for", "tok_s": "tok/s"}
_EVENTS_SHOWN = 4
_BRAILLE_BITS = np.array([[1, 8], [2, 16], [4, 32], [64, 128]])
_LABEL_WIDTH = 9


def show(*renderables: RenderableType) -> None:
    console = Console()
    console.width = console.width if console.is_terminal else 1000  # a pipe wants whole lines
    for renderable in renderables:
        console.print(renderable)


def plain(value: Any, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    return Text(printable("-" if value is None else str(value)), style)


def table(header: Sequence[str] | None, rows: Iterable[Sequence[Any]]) -> Table:
    result = Table(box=None, show_header=bool(header), pad_edge=False)
    rows = list(rows)
    for name in header or [""] * max(map(len, rows), default=0):
        result.add_column(plain(name), overflow="fold")
    for row in rows:
        result.add_row(*map(plain, row))
    return result


def watch(history: History, once: bool) -> None:
    """Redraws the view of a run every second, until the run is over."""
    console = Console()
    if once or not console.is_interactive:
        console.print(_frame(history, console.width, 40))
        return
    with Live(_frame(history, *console.size), console=console, auto_refresh=False) as live:
        while history.status == "running":
            time.sleep(1)
            history.catch_up()
            live.update(_frame(history, *console.size), refresh=True)


def _frame(history: History, width: int, height: int) -> RenderableType:
    header, status = history.header, history.status
    title = plain(f"{history.folder.resolve().name}  ", "bold") + plain(status, _STATUS_STYLES[status])
    age = heartbeat_age(history.folder) if status == "dead" else None
    if age:
        title += plain(f" (no heartbeat for {clock(age)}; run the same command to resume)", "red")
    # ZClip trims a few steps in a hundred, and would push out what matters.
    events = [(f"step {event['step']}", words) for event, words in history.notable if event["type"] != "zclip"]
    events = events[-_EVENTS_SHOWN:]
    gpus = [_gpu_cells(gpu) for gpu in history.gpu_readings()] if status == "running" else []

    completions = [_completion_cells(each, width) for each in history.latest_completions()[:_COMPLETIONS_SHOWN]]
    names = [name for name in _CURVES if history.curves[name]][:_CURVES_SHOWN]
    lines = min(max((height - 8 - len(events) - len(gpus) - len(completions)) // 2 - 2, 2), 8)
    plots = [_plot(name, history.points(name, width), width // 2 - 1, lines, _CURVES[name]) for name in names]
    grid = Table.grid(padding=(0, 1))
    for first in range(0, len(plots), 2):
        grid.add_row(*plots[first : first + 2])
    return Group(
        title,
        plain(f"{header['model_name']} on {len(header['devices'])} x {header['devices'][0]}", "dim"),
        Padding(ProgressBar(header["total_steps"], history.step), 0),  # alone, it would not end its line
        plain("  ".join(_figures(history, status)) + "\n"),
        grid,
        *(table(None, rows) for rows in (completions, gpus, events) if rows),
    )


def _figures(history: History, status: str) -> list[str]:
    figures = [f"step {history.step:,}/{history.header['total_steps']:,}"]
    figures += [f"{label} {number(history.last(name))}" for name, label in _FIGURES.items() if history.last(name)]
    figures += [f"{label} {number(history.last(name))}" for name, label in HEADLINES.items() if history.curves[name]]
    for name in (name for name in history.curves if name.startswith(METRIC_PREFIX) and history.curves[name]):
        figures.append(f"{name.removeprefix(METRIC_PREFIX)} {number(history.last(name))}")
    if history.last("mfu"):
        figures.append(f"MFU {history.last('mfu'):.0%}")
    step = history.latest.get("step")
    if status == "running" and step:
        figures.append(f"{clock(step['elapsed_s'] / step['step'] * (step['total_steps'] - step['step']))} left")
    return figures


def _completion_cells(completion: dict[str, Any], width: int) -> list[str]:
    """On one line."""
    rewards = " ".join(map(number, completion["rewards"].values()))
    prompt, text = (" ".join(completion[name].split()) for name in ("prompt", "completion"))
    return [prompt[-(width // 3) :], text[: width // 2], rewards]


def _gpu_cells(gpu: dict[str, Any]) -> list[str]:
    busy, memory = f"{number(gpu['utilization_percent'])}%", gib(gpu["memory_used_bytes"] or 0)
    return [gpu["name"], busy, memory, f"{number(gpu['temperature_c'])} °C", f"{number(gpu['power_w'])} W"]


def _plot(title: str, points: np.ndarray, width: int, height: int, style: str) -> Text:
    """Draws a curve in Braille characters, which have two by four dots each."""
    columns, (steps, values) = max(width - _LABEL_WIDTH - 1, 4), points.T
    low, high = values.min(), values.max()
    dense = np.interp(np.linspace(steps[0], steps[-1], 2 * columns), steps, values)
    rows = np.rint((high - dense) / (high - low or 1) * (4 * height - 1)).astype(int)
    previous, dots = np.concatenate([rows[:1], rows[:-1]]), np.arange(4 * height)[:, None]
    is_set = (np.minimum(rows, previous) <= dots) & (dots <= np.maximum(rows, previous))
    cells = np.einsum("hycx,yx->hc", is_set.reshape(height, 4, columns, 2), _BRAILLE_BITS)
    text = Text(f"{'':{_LABEL_WIDTH}} ", no_wrap=True).append(f"{title}\n", "bold")
    labels = {height - 1: number(low), 0: number(high)}
    for index, line in enumerate(cells):
        text.append(f"{labels.get(index, ''):>{_LABEL_WIDTH}}│", "dim")
        text.append("".join(chr(0x2800 + cell) for cell in line) + "\n", style)
    first = f"step {steps[0]:.0f}"
    return text.append(f"{'':{_LABEL_WIDTH}} {first}{steps[-1]:>{max(columns - len(first), 1)}.0f}", "dim")


def listing(runs: list[Run]) -> RenderableType:
    if not runs:
        return plain("No runs yet.")
    rows = (
        [
            *(run["id"], run["experiment"], _status(run), f"{run['step']}/{run['total_steps']}"),
            *(number(run["metrics"].get(name)) for name in ("loss", "val_loss")),
            *(_started(run), _directory(run)),
        ]
        for run in runs
    )
    return table(["run", "experiment", "status", "step", "loss", "val", "started", "directory"], rows)


def comparison(runs: list[Run]) -> RenderableType:
    """Shows runs side by side, with the keys that differ. A single run is compared with the defaults."""
    configs = [run["parameters"] for run in runs]
    if len(runs) == 1:
        defaults = json.loads(json.dumps({name: key.default for name, key in KEYS.items()}))
        keys = {name: values[:1] for name, values in differences([*configs, defaults]).items() if name in configs[0]}
    else:
        keys = differences(configs)
    metrics = sorted({name for run in runs for name in run["metrics"]})
    rows: list[list[Any]] = [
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
    return table(["", *map(_directory, runs)], rows)


def _status(run: Run) -> Text:
    return plain(run["status"], _STATUS_STYLES[run["status"]])


def _started(run: Run) -> str:
    return f"{datetime.datetime.fromtimestamp(run['started_ms'] / 1000):%Y-%m-%d %H:%M}"


def _directory(run: Run) -> str:
    path = Path(run["path"])
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return str(path) if run["exists"] else f"{path} (gone)"
