"""The progress bar, in a terminal or a notebook; plain lines anywhere else."""

import html
import math
import statistics
import sys
import time
from collections import deque

import rich.console
import rich.progress
import rich.table

from jtrain.events import Event
from jtrain.messages import printable
from jtrain.trackers.log import is_logged
from jtrain.trackers.wording import clock, describe, describe_guards

_REDRAW_SECONDS = 0.5
_DESCRIBED = (
    *("skip", "outlier", "rollback", "pass_over", "lower_rate", "give_way"),
    *("early_stop", "profile", "curriculum_transition"),
)


class _Console(rich.console.Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends the `tee` that reads us, and Rich would then exit before the checkpoint is saved."""
        self.quiet = True


class _TerminalBar:
    def __init__(self, console: rich.console.Console) -> None:
        text = rich.progress.TextColumn("{task.description}", table_column=rich.table.Column(no_wrap=True))
        self._progress = rich.progress.Progress(rich.progress.BarColumn(), text, console=console)
        self._task = self._progress.add_task("")
        self._progress.start()

    def show(self, step: int, total: int, text: str) -> None:
        self._progress.update(self._task, completed=step, total=total, description=text)

    def stop(self) -> None:
        self._progress.stop()


class _NotebookBar:
    """One output that is redrawn. It needs no widgets."""

    def __init__(self) -> None:
        from IPython.display import display

        self._latest: dict[str, str] = {"text/plain": ""}
        self._output, self._drawn_at = display(self._latest, raw=True, display_id=True), -math.inf

    def show(self, step: int, total: int, text: str) -> None:
        bar = f'<progress value="{step}" max="{total}"></progress> <code>{html.escape(text)}</code>'
        self._latest = {"text/plain": text, "text/html": bar}
        if time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._output.update(self._latest, raw=True)
            self._drawn_at = time.monotonic()

    def stop(self) -> None:
        self._output.update(self._latest, raw=True)


def _in_notebook() -> bool:
    return "IPython" in sys.modules and hasattr(sys.modules["IPython"].get_ipython(), "kernel")


class ConsoleProgress:
    def __init__(self, interval: int) -> None:
        self._interval = interval
        self._console = _Console(force_jupyter=False)  # there, Rich would make an HTML output of each line
        self._bar: _TerminalBar | _NotebookBar | None = None
        self._recent_seconds: deque[float] = deque(maxlen=25)

    def record(self, event: Event) -> None:
        match event["type"]:
            case "step":
                self._show_step(event)
            case "eval":
                heading = (
                    f", heading for {event['predicted_final_loss']:.4f}" if "predicted_final_loss" in event else ""
                )
                self._print(f"step {event['step']}: validation loss {event['val_loss']:.4f}{heading}")
            case "sample":
                self._print(printable(f"step {event['step']}: {event['prompt']!r} -> {event['text']!r}"))
            case "resume":
                self._print(f"Resumed from step {event['step']}.")
            case kind if kind in _DESCRIBED:
                self._print(printable(f"step {event['step']}: {describe(event)}"))
            case "checkpoint":
                self._print(f"step {event['step']}: checkpoint saved")
            case "complete" | "interrupted" | "failed":
                self.close()
                self._print(f"Run {event['type']} at step {event['step']}, after {clock(event['total_time_s'])}.")
                if guards := describe_guards(event["guards"]):
                    self._print(guards)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

    def _print(self, text: str) -> None:
        self._console.print(text, markup=False, highlight=False, soft_wrap=True)

    def _show_step(self, event: Event) -> None:
        step, total = event["step"], event["total_steps"]
        self._recent_seconds.append(event["tokens"] / event["tok_s"])
        parts = [f"step {step}/{total}", f"loss {event['loss']:.4f}", f"{event['tok_s']:,.0f} tok/s"]
        if event["mfu"] is not None:
            parts.append(f"MFU {event['mfu']:.0%}")
        parts.append(f"{clock((total - step) * statistics.median(self._recent_seconds))} left")
        if self._bar is None and (_in_notebook() or self._console.is_interactive):
            self._bar = _NotebookBar() if _in_notebook() else _TerminalBar(self._console)
        if self._bar:
            self._bar.show(step, total, "  ".join(parts))
        elif is_logged(event, self._interval):
            rate = [] if event["lr"] is None else [f"lr {event['lr']:.2e}"]
            self._print("  ".join([*parts, *rate, f"grad norm {event['grad_norm']:.3g}"]))
