"""The trackers that show a run as it trains: the console, TensorBoard and Weights & Biases.

`Background` keeps slow disks and services off the training loop. Slow libraries are imported at the first event.
"""

import html
import math
import os
import queue
import statistics
import sys
import threading
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

import rich.console
import rich.progress
import rich.table

from jtrain import messages
from jtrain.errors import first_line
from jtrain.events import (
    ENDINGS,
    HEADLINES,
    Event,
    Tracker,
    describe,
    describe_difference,
    describe_estimate,
    describe_guards,
    is_logged,
    metrics_of,
    rewinds_to,
    tell_each,
)
from jtrain.files import write_text
from jtrain.messages import clock, number, printable

_FLUSH_SECONDS = 2.0
_MAX_FAILURES = 150
_CLOSE_SECONDS = 120.0
_REDRAW_SECONDS = 0.5
_DESCRIBED = (
    *("skip", "outlier", "rollback", "pass_over", "lower_rate", "give_way"),
    *("early_stop", "profile", "curriculum_transition"),
)


class ConsoleProgress:
    """Shows a progress bar in a terminal or a notebook, and prints plain lines anywhere else."""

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
                for line in _describe_validation(event):
                    self._print(printable(f"step {event['step']}: {line}"))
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
                guards = describe_guards(event["guards"])
                if guards:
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
        parts[2:2] = _headlines(event["scalars"])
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


def _headlines(scalars: dict[str, Any]) -> list[str]:
    return [f"{label} {number(scalars[name])}" for name, label in HEADLINES.items() if name in scalars]


def _describe_validation(event: Event) -> Iterator[str]:
    predicted, accuracy = event.get("predicted_final_loss"), event["scalars"].get("token_accuracy")
    heading = "" if predicted is None else f", heading for {predicted:.4f}"
    yield (
        f"validation loss {event['val_loss']:.4f}{heading}"
        + ("" if accuracy is None else f"; token accuracy {accuracy:.1%}")
        + "".join(f"; {figure}" for figure in _headlines(event["scalars"]))
    )
    for name, estimate in event["metrics"].items():
        difference = event["difference"].get(name)
        change = f"; since step 0 {describe_difference(difference)}" if difference else ""
        yield f"{name} {describe_estimate(estimate)} on {estimate['count']:,} records{change}"
    if event.get("cut_short"):
        yield f"{event['cut_short']:,} answers were cut short by generation.max_new_tokens"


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
    """A progress bar that redraws one output of a cell, and so needs no widgets."""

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


class SlowTracker(Tracker, Protocol):
    def flush(self) -> None:
        """Called every few seconds from the first event on, whether or not anything has happened."""
        ...


class Background:
    """Runs trackers in a thread. One that keeps failing is turned off, and the others go on."""

    def __init__(self, trackers: Sequence[SlowTracker]) -> None:
        self._trackers = list(trackers)
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._failures: Counter[SlowTracker] = Counter()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="trackers", daemon=True)

    def record(self, event: Event) -> None:
        self._events.put(event)
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self._thread.ident is not None:
            self._thread.join(_CLOSE_SECONDS)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._closing.is_set()
            events = [self._events.get() for _ in range(self._events.qsize())]
            tell_each(self._trackers, lambda tracker, events=events: [*map(tracker.record, events)])  # type: ignore[misc]
            tell_each(self._trackers, self._flush)
            self._closing.wait(_FLUSH_SECONDS)
        tell_each(self._trackers, lambda tracker: tracker.close())

    def _flush(self, tracker: SlowTracker) -> None:
        """Lets a tracker fail for a while, since a disk or a lock is often back a moment later."""
        try:
            tracker.flush()
            self._failures[tracker] = 0
        except Exception as error:
            self._failures[tracker] += 1
            if self._failures[tracker] == 1:
                messages.warn(f"{type(tracker).__name__} failed, and will be tried again: {first_line(error)}")
            elif self._failures[tracker] > _MAX_FAILURES:
                raise


class TensorBoard:
    def __init__(self, folder: Path, interval: int) -> None:
        self._folder, self._interval = folder, interval
        self._writer: Any = None

    def record(self, event: Event) -> None:
        step = rewinds_to(event)
        if step is not None:
            from tensorboardX import SummaryWriter

            self.close()
            suffix = f".{event['timestamp']}"  # file names would otherwise collide within a second
            self._writer = SummaryWriter(str(self._folder), purge_step=step and step + 1, filename_suffix=suffix)
        if is_logged(event, self._interval):
            for name, value in metrics_of(event).items():
                self._writer.add_scalar(name, value, event["step"], event["timestamp"] / 1000)
        if event["type"] == "sample":  # indented, so that Markdown leaves it as it is
            text = f"{event['prompt']}\n\n{event['text']}".replace("\n", "\n    ")
            self._writer.add_text("samples", f"    {text}", event["step"])

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class WeightsAndBiases:
    """Logs to the run that the user has open, and leaves it open. Without one, it starts and finishes its own."""

    _own_runs: ClassVar[list[Any]] = []
    """The open runs that trackers in this process have started."""

    def __init__(self, folder: Path, interval: int) -> None:
        self._folder, self._interval = folder, interval
        self._run: Any = None
        self._has_failed = False
        self._metrics: set[str] = set()

    def record(self, event: Event) -> None:
        if event["type"] == "config":
            self._start(event["config"])
        if event["type"] in ENDINGS and self._run in self._own_runs:
            self._has_failed = event["type"] == "failed"
            self._run.summary["status"] = event["type"]
        metrics = metrics_of(event) if is_logged(event, self._interval) else {}
        if metrics:
            for name in metrics.keys() - self._metrics:  # one by one, so that the user's metrics keep their axes
                self._run.define_metric(name, step_metric="step")  # W&B's own counter cannot go back after a rollback
            self._metrics.update(metrics)
            self._run.log(metrics | {"step": event["step"]})

    def _start(self, config: dict[str, Any]) -> None:
        import wandb

        if wandb.run is None or wandb.run in self._own_runs:
            self._run = self._new_run(config)
            self._own_runs.append(self._run)
        else:
            self._run = wandb.run
            self._run.config.update({"jtrain": config}, allow_val_change=True)
            messages.note(f"Logging to the Weights & Biases run that is already open, {self._run.id}.")

    def _new_run(self, config: dict[str, Any]) -> Any:
        """Starts a run. An argument of `wandb.init` would override its environment variable, so each is read first."""
        import wandb

        id_file, tracking = self._folder / "wandb_id", config["tracking"]
        project = os.environ.get("WANDB_PROJECT") or tracking["wandb_project"]
        if project != tracking["wandb_project"]:
            messages.note(
                f"WANDB_PROJECT is set, so the run is logged to {project}, not to {tracking['wandb_project']}."
            )
        run_id, resume = _run_to_continue(id_file)
        run = wandb.init(
            project=project,
            group=os.environ.get("WANDB_RUN_GROUP") or tracking["experiment"],
            name=os.environ.get("WANDB_NAME") or self._folder.name,
            id=run_id,
            resume=resume,
            dir=os.environ.get("WANDB_DIR") or self._folder,
            config=config,
            # Alone, it becomes `wandb.run`, for hooks that call `wandb.log`. Beside another, it must leave that be.
            reinit="create_new" if wandb.setup().most_recent_active_run else None,
            settings=wandb.Settings(console=os.environ.get("WANDB_CONSOLE") or "off"),
        )
        if not run.disabled:
            write_text(id_file, run.id)
        return run

    def flush(self) -> None:
        """The library has its own thread."""

    def close(self) -> None:
        if self._run in self._own_runs:
            self._own_runs.remove(self._run)
            self._run.finish(int(self._has_failed))


def _run_to_continue(id_file: Path) -> tuple[str | None, str | None]:
    """Returns `id` and `resume` for `wandb.init`: the user's, or those that continue this directory's run."""
    run_id, resume = os.environ.get("WANDB_RUN_ID") or None, os.environ.get("WANDB_RESUME") or None
    if resume == "never" or os.environ.get("WANDB_RESUME_FROM") or os.environ.get("WANDB_FORK_FROM"):
        return run_id, resume
    stored = id_file.read_text().strip() if id_file.exists() else None
    return run_id or stored or None, resume or "allow"
