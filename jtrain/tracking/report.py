"""Runs as one HTML page that needs nothing else: no script, font or network."""

import itertools
import math
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np

from jtrain.config.keys import differences
from jtrain.errors import UserError
from jtrain.events import METRIC_PREFIX, POSITIONS_IN_A_BUCKET, describe_difference, describe_estimate
from jtrain.files import write_text
from jtrain.messages import clock, number, printable
from jtrain.tracking.status import History

_MARK = '<meta name="generator" content="jtrain">'
_TITLES = {
    "reward": "Reward",
    "val_reward": "Validation reward",
    "completions/mean_length": "Mean length of a completion",
    "rewards/accuracies": "Preference accuracy",
    "val_rewards/accuracies": "Validation preference accuracy",
    "loss": "Training loss",
    "val_loss": "Validation loss",
    "val_token_accuracy": "Validation token accuracy",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
    "tok_s": "Tokens a second",
    "mfu": "MFU",
    "noise_scale": "Gradient noise scale, in targets",
    "lse_mean": "Mean log-sum-exp",
    "lse_max": "Largest log-sum-exp",
}
_NOT_DRAWN = ("val_ppl", "predicted_final_loss", "mean_loss", "val_lse_mean", "val_lse_max")
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777")  # Okabe and Ito's
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 448, 10, 200
_MAX_POINTS = 400
_MAX_EVENTS = 200


class _Chart(NamedTuple):
    title: str
    x_label: str
    lines: list[tuple[str, list[tuple[float, float]]]]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def write_report(histories: list[History], output: Path) -> None:
    """Writes the page, overwriting no file but an earlier report."""
    page = _render(histories)
    try:
        if output.is_file() and output.stat().st_size and _MARK.encode() not in output.read_bytes():
            raise UserError(f"{output} exists, and is not an earlier report. Choose another --output.")
        if output.exists() and not output.is_file():  # such as /dev/stdout
            output.write_text(page, encoding="utf-8", errors="backslashreplace")
        else:
            write_text(output.resolve(), page)
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None


def _render(histories: list[History]) -> str:
    names = [history.folder.resolve().name for history in histories]
    if len(set(names)) < len(names):
        names = [str(history.folder) for history in histories]
    runs = list(map(_summary, histories, names, itertools.cycle(_COLOURS)))
    recorded = [name for history in histories for name in history.curves if name not in _NOT_DRAWN]
    drawn = dict.fromkeys([*(name for name in recorded if name.startswith(METRIC_PREFIX)), *_TITLES, *recorded])
    curves = {_TITLES.get(name, name): [history.points(name, _MAX_POINTS) for history in histories] for name in drawn}
    charts = [_chart(title, "step", points) for title, points in curves.items() if any(map(len, points))]
    by_position = [_loss_by_position(history) for history in histories]
    if max(map(len, by_position)) > 1:
        charts.append(_chart("Validation loss by position", "position", by_position))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string(Path(__file__).with_name("report.html").read_text(encoding="utf-8"))
    box = {"left": _LEFT, "right": _RIGHT, "top": _TOP, "bottom": _BOTTOM}
    differing = differences([history.config for history in histories])
    return printable(template.render(runs=runs, charts=charts, differences=differing, **box))


def _summary(history: History, name: str, colour: str) -> dict[str, Any]:
    header, step = history.header, history.latest.get("step", {})
    validated = history.curves["val_loss"]
    best = min(validated, key=validated.__getitem__, default=None)
    facts = {
        "Status": history.status,
        "Model": header["model_name"],
        "Devices": f"{len(header['devices'])} x {header['devices'][0]}",
        "Steps": f"{history.step:,} of {header['total_steps']:,}",
        "Time": clock(step.get("elapsed_s", 0)),
        "Loss": number(history.last("loss")),
        "Validation loss": number(history.last("val_loss")),
        "Lowest": "-" if best is None else f"{number(validated[best])} at {best}",
    }
    counts = Counter(event["type"] for event, _ in history.notable)
    events = [(event["step"], event["type"], words) for event, words in history.notable]
    if len(events) > _MAX_EVENTS:
        events = [event for event in events if event[1] not in ("zclip", "profile")][-_MAX_EVENTS:]
    prompts: dict[str, list[tuple[int, str]]] = {}
    for (prompt, at), text in history.samples.items():
        prompts.setdefault(prompt, []).append((at, text.strip() or repr(text)))
    return {
        "name": name,
        "colour": colour,
        "facts": facts,
        "counts": counts,
        "events": events,
        "prompts": prompts,
        "completions": {at: history.completions[at] for at in _first_and_last(history.completions)},
        "metrics": _metric_rows(history),
        "scored": history.scored[max(history.scored)] if history.scored else None,
        "config": history.config,
    }


def _first_and_last(steps: Collection[int]) -> list[int]:
    return [min(steps), max(steps)] if steps else []


def _metric_rows(history: History) -> list[tuple[str, str, str, str, str]]:
    """Each metric's name, its records, its value before training and at the last validation, and the difference."""
    if not history.scored:
        return []
    first, last, rows = history.scored.get(0, {}).get("metrics", {}), history.scored[max(history.scored)], []
    for name, estimate in last["metrics"].items():
        difference = last["difference"].get(name)
        before = describe_estimate(first[name]) if difference else "-"
        change = describe_difference(difference) if difference else "-"
        rows.append((name, f"{estimate['count']:,}", before, describe_estimate(estimate), change))
    return rows


def _loss_by_position(history: History) -> np.ndarray:
    losses = history.latest.get("eval", {}).get("scalars", {}).get("loss_by_position", [])
    points = [(POSITIONS_IN_A_BUCKET * bucket, loss) for bucket, loss in enumerate(losses) if loss is not None]
    return np.array(points).reshape(-1, 2)


def _chart(title: str, x_label: str, series: list[np.ndarray]) -> _Chart:
    everything = np.concatenate(series)
    x_ticks, y_ticks = _ticks(everything[:, 0], smallest_gap=1), _ticks(everything[:, 1])

    def x(values: np.ndarray) -> list[float]:
        return np.interp(values, x_ticks[[0, -1]], (_LEFT, _RIGHT)).round(1).tolist()

    def y(values: np.ndarray) -> list[float]:
        return np.interp(values, y_ticks[[0, -1]], (_BOTTOM, _TOP)).round(1).tolist()

    paths = [list(zip(x(points[:, 0]), y(points[:, 1]), strict=True)) for points in series]
    x_labels = list(zip(x(x_ticks), map(number, x_ticks), strict=True))
    y_labels = list(zip(y(y_ticks), map(number, y_ticks), strict=True))
    return _Chart(title, x_label, list(zip(itertools.cycle(_COLOURS), paths)), x_labels, y_labels)


def _ticks(values: np.ndarray, smallest_gap: float = 0) -> np.ndarray:
    """Returns evenly spaced round numbers that enclose `values`."""
    low, high = values.min(), values.max()
    least = max((high - low) / 6, 1e-3 * abs(high), smallest_gap) or 1
    magnitude = 10.0 ** math.floor(math.log10(least))
    gap = next(times * magnitude for times in (1, 2, 5, 10) if times * magnitude >= least)
    first = math.floor(low / gap)
    return gap * np.arange(first, max(math.ceil(high / gap), first + 1) + 1)
