"""Sums the kernels of a JAX profiler trace by name."""

import collections
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpu_parts.part import Results, require

_CONTROL_FLOW = re.compile(r"(while|cond|conditional|call|closed_call)(\.\d+|\.clone)*")
_ROWS, _NAME_CHARACTERS = 20, 100


class Launch(NamedTuple):
    kernel: str
    start_ns: float
    duration_ns: float


def read_launches(trace: Any, on_gpu: bool) -> list[Launch]:
    """From a `jax.profiler.ProfileData`. Copies and fills count as kernels."""
    if on_gpu:  # CUPTI's events: a plane for each GPU, a line for each stream, and one for its own overhead
        planes = [plane for plane in trace.planes if plane.name.startswith("/device:GPU:")]
        lines = [line for plane in planes for line in plane.lines if line.name.startswith("Stream #")]
        events = [event for line in lines for event in line.events]
    else:  # among the host's threads, where a loop's event spans those of its body
        events = [event for plane in trace.planes for line in plane.lines for event in line.events]
        events = [e for e in events if "hlo_op" in dict(e.stats) and not _CONTROL_FLOW.fullmatch(e.name)]
    require(bool(events), "The trace holds no kernel. On a GPU, see whether the log says that CUPTI did not start.")
    return [Launch(event.name, event.start_ns, event.duration_ns) for event in events]


def summarise(launches: Sequence[Launch]) -> Results:
    began = min(launch.start_ns for launch in launches)
    busy, reached = 0.0, began
    for launch in sorted(launches, key=lambda launch: launch.start_ns):  # streams overlap
        end = launch.start_ns + launch.duration_ns
        busy += max(end - max(launch.start_ns, reached), 0)
        reached = max(reached, end)
    yield "launches", len(launches)
    yield "kernels' sum, ms", sum(launch.duration_ns for launch in launches) / 1e6
    yield "first kernel to last, ms", (reached - began) / 1e6
    yield "of which idle, ms", (reached - began - busy) / 1e6
    yield "slowest kernels", _shortened(by_name(launches))
    # An unrolled step has the same fusion under another number in each layer.
    yield "the same without XLA's numbers", _shortened(by_name(launches, lambda name: re.sub(r"([._]\d+)+$", "", name)))


def by_name(launches: Sequence[Launch], rename: Callable[[str], str] = str) -> list[dict[str, Any]]:
    """The slowest first."""
    durations = collections.defaultdict(list)
    for launch in launches:
        durations[rename(launch.kernel)].append(launch.duration_ns)
    total = sum(launch.duration_ns for launch in launches)
    rows = [
        {"kernel": name, "launches": len(each), "ms": sum(each) / 1e6, "%": 100 * sum(each) / total}
        for name, each in durations.items()
    ]
    return sorted(rows, key=lambda row: -row["ms"])


def _shortened(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    shown, rest = [row | {"kernel": row["kernel"][:_NAME_CHARACTERS]} for row in rows[:_ROWS]], rows[_ROWS:]
    if rest:
        sums = {column: sum(row[column] for row in rest) for column in ("launches", "ms", "%")}
        shown.append({"kernel": f"{len(rest)} others"} | sums)
    return shown
