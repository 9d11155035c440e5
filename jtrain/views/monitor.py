"""The live view of a run."""

import contextlib
import time

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.padding import Padding
from rich.progress_bar import ProgressBar
from rich.table import Table

from jtrain.errors import UserError
from jtrain.files import read_json_object
from jtrain.messages import gib
from jtrain.trackers.state_file import heartbeat_age
from jtrain.trackers.wording import clock, number
from jtrain.views.history import History
from jtrain.views.terminal import STATUS_STYLES, curve, plain, table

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
