"""Tables and curves for a terminal. Cells are `Text`, so that nothing from a run is read as markup."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from jtrain.messages import printable
from jtrain.trackers.wording import number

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
