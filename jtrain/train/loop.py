"""The loop. It owns the order of things; hooks decide when to validate, save and stop."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any, Protocol, Self

import jax
import numpy as np

from jtrain import messages
from jtrain.data.feed import Feed, StepData
from jtrain.data.rows import Work
from jtrain.errors import UserError, first_line
from jtrain.events import Action, Event, Hook, Tracker, make_event
from jtrain.hooks.signals import StopSignals
from jtrain.nn.names import Weights
from jtrain.parallel import processes
from jtrain.train.checkpoints import Checkpoints
from jtrain.train.reports import Evaluation, Result, StepReport
from jtrain.train.step import Metrics, TrainState


@dataclass
class Progress:
    """What a checkpoint holds besides arrays."""

    step: int = 0
    cursor: int = 0
    tokens: int = 0
    elapsed_s: float = 0.0
    loss: float | None = None
    initial_val_loss: float | None = None
    val_loss: float | None = None
    val_step: int | None = None

    def facts(self) -> dict[str, Any]:
        """What an exported model says about itself."""
        val_loss = self.val_loss if self.val_step == self.step else None
        return {
            "step": self.step,
            "tokens": self.tokens,
            "initial_val_loss": self.initial_val_loss,
            "val_loss": val_loss,
        }


@dataclass(frozen=True)
class Job:
    step: Callable[[TrainState, StepData], tuple[TrainState, Metrics]]
    validate: Callable[[Weights], Evaluation] | None
    sample: Callable[[Weights], Iterator[tuple[str, str]]]
    """The sample prompts, each with its answer."""
    feed: Feed
    total_steps: int
    utilisation: Callable[[Work, int, float], float | None]
    """MFU, given a step's targets and seconds."""
    explaining_memory: Callable[[], contextlib.AbstractContextManager]
    """Turns running out of memory into advice."""


class Outputs(Protocol):
    """What the run writes besides its log."""

    @property
    def path(self) -> Path: ...

    @property
    def checkpoints(self) -> Checkpoints: ...

    def begin(self) -> Event:
        """Prepares the directory, and returns the `config` event."""
        ...

    def checkpoint_metadata(self, progress: Progress) -> dict[str, Any]: ...

    def has_final(self, step: int) -> bool: ...

    def write_final(self, weights: Weights, progress: Progress) -> None: ...

    def offer_best(self, weights: Weights, progress: Progress) -> None: ...


class Trainer:
    """Made by `jtrain.build`. Use it in a `with` block, or call `close`."""

    def __init__(
        self,
        job: Job,
        state: TrainState,
        progress: Progress,
        outputs: Outputs,
        hooks: Sequence[Hook],
        trackers: Sequence[Tracker],
        resources: contextlib.ExitStack,
    ) -> None:
        self._job, self._state, self._progress, self._outputs = job, state, progress, outputs
        self._hooks, self._trackers, self._resources = list(hooks), list(trackers), resources
        self._requested = Action(0)
        self._saved_step = progress.step or None
        self._evaluated: tuple[int, Evaluation] | None = None
        self._clock_zero: float | None = None
        self._closed = False
        self.result: Result | None = None
        """Set when `steps` has run out or was interrupted."""

    def steps(self) -> Iterator[StepReport]:
        """Trains, yielding after each step. By the last yield, `final/` is written. Call it again to go on."""
        progress, job = self._progress, self._job
        if progress.step >= job.total_steps and self._outputs.has_final(progress.step):
            messages.note(
                f"The run in {self._outputs.path} is complete, at step {progress.step}. To train further, raise "
                "training.max_steps or training.epochs; to start anew, choose another training.output_dir."
            )
            self.result = self._result("complete")
            return
        self.result = None
        with StopSignals() as signals, job.explaining_memory():
            self._begin()
            if progress.step == 0 and job.validate:
                self.evaluate()
            self._act(signals.received)
            data = job.feed.at(progress.cursor)
            while self.result is None:
                report, data = self._step(data)
                if report.skipped:
                    self._emit(make_event("skip", step=report.step, reason="the loss or the gradient is not finite"))
                self._emit(make_event("step", **dataclasses.asdict(report)))
                self._act(signals.received)
                yield report

    def evaluate(self) -> Evaluation:
        """The loss on `data.val` with the present weights."""
        progress = self._progress
        if self._job.validate is None:
            raise UserError("There is nothing to validate on. Set data.val.")
        if self._evaluated and self._evaluated[0] == progress.step:
            return self._evaluated[1]
        self._begin()
        evaluation = self._job.validate(self._state.weights)
        self._evaluated = progress.step, evaluation
        progress.val_step, progress.val_loss = progress.step, _finite(evaluation.loss)
        if progress.step == 0:
            progress.initial_val_loss = progress.val_loss
        elif progress.val_loss is not None:
            self._outputs.offer_best(self._state.weights, progress)
        fields = {"val_loss": evaluation.loss, "val_ppl": evaluation.perplexity, "cumulative_tokens": progress.tokens}
        self._emit(make_event("eval", step=progress.step, **fields))
        for prompt, text in self._job.sample(self._state.weights):
            self._emit(make_event("sample", step=progress.step, prompt=prompt, text=text))
        return evaluation

    def save(self) -> None:
        """Writes a checkpoint, and waits until it is safe on disk."""
        self._begin()
        self._start_saving()
        self._collect_checkpoint(wait=True)
        processes.barrier()

    def close(self) -> None:
        """Waits for a checkpoint that is being written, and frees the run directory and the device's memory."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._closed:
            return
        self._closed = True
        with self._resources:
            try:
                self._collect_checkpoint(wait=True)
            except Exception as failure:
                error = failure
                raise
            finally:
                if self._clock_zero is not None and self.result is None:
                    status = "failed" if isinstance(error, Exception) else "interrupted"
                    self._end(status, first_line(error) if error else "the caller left the loop")
                self._tell_trackers(lambda tracker: tracker.close())
                del self._state, self._job

    def _begin(self) -> None:
        if self._clock_zero is not None:
            return
        self._clock_zero = time.perf_counter() - self._progress.elapsed_s
        self._emit(self._outputs.begin())
        if self._progress.step:
            self._emit(make_event("resume", step=self._progress.step))

    def _step(self, data: StepData) -> tuple[StepReport, StepData]:
        progress, job, started = self._progress, self._job, time.perf_counter()
        self._state, metrics = job.step(self._state, data)
        upcoming = job.feed.at(data.next_cursor)  # while the device is busy
        while (metrics := jax.device_get(metrics)).retry:
            self._state, metrics = job.step(self._state, data)
        seconds = time.perf_counter() - started
        progress.step, progress.cursor = progress.step + 1, data.next_cursor
        progress.tokens += data.work.tokens
        progress.loss = _finite(float(metrics.loss))
        report = StepReport(
            step=progress.step,
            total_steps=job.total_steps,
            epoch=data.epoch,
            loss=float(metrics.loss),
            lr=float(metrics.lr),
            grad_norm=float(metrics.grad_norm),
            tokens=data.work.tokens,
            targets=int(metrics.targets),
            tok_s=data.work.tokens / seconds,
            mfu=job.utilisation(data.work, int(metrics.targets), seconds),
            elapsed_s=self._elapsed(),
            skipped=not metrics.applied,
        )
        return report, upcoming

    def _act(self, signal: int | None) -> None:
        """Does what hooks asked for, and ends the run if it is over."""
        self._collect_checkpoint(wait=False)
        signal = self._agree(signal)
        is_last = self._progress.step >= self._job.total_steps
        if self._job.validate and (is_last or (Action.EVALUATE in self._requested and not signal)):
            self.evaluate()
            signal = self._agree(signal)
        requested, self._requested = self._requested, Action(0)
        if is_last or Action.STOP in requested:
            if self._job.validate:
                self.evaluate()
            self.save()
            self._outputs.write_final(self._state.weights, self._progress)
            processes.barrier()  # no process reports success before the one that writes
            self._end("complete", "the last step is done" if is_last else "a hook stopped the run")
        elif signal:
            if self._progress.step:
                self.save()
            self._end("interrupted", f"signal {signal}", signal)
        elif Action.SAVE in requested:
            self._start_saving()

    def _agree(self, signal: int | None) -> int | None:
        """What any process is asked to do, all do."""
        actions, signals = processes.gather_numbers(self._requested.value, signal or 0).T
        self._requested = Action(int(np.bitwise_or.reduce(actions)))
        return int(signals.max()) or None

    def _start_saving(self) -> None:
        progress = self._progress
        self._collect_checkpoint(wait=True)
        if self._saved_step != progress.step:
            progress.elapsed_s = self._elapsed()
            self._outputs.checkpoints.start_saving(
                progress.step, self._state, self._outputs.checkpoint_metadata(progress)
            )

    def _collect_checkpoint(self, wait: bool) -> None:
        if (step := self._outputs.checkpoints.collect(wait)) is not None:
            self._saved_step = step
            self._emit(make_event("checkpoint", step=step))

    def _end(self, status: str, reason: str, signal: int | None = None) -> None:
        progress = self._progress
        self.result = self._result(status, signal)
        fields = {"final_loss": progress.loss, "total_time_s": self._elapsed(), "reason": reason}
        self._emit(make_event(status, step=progress.step, **fields))

    def _result(self, status: str, signal: int | None = None) -> Result:
        at = self._progress
        return Result(status, at.step, at.loss, at.initial_val_loss, at.val_loss, self._outputs.path, signal)

    def _elapsed(self) -> float:
        return time.perf_counter() - (self._clock_zero or 0.0)

    def _emit(self, event: Event) -> None:
        self._tell_trackers(lambda tracker: tracker.record(event))
        for hook in self._hooks:
            self._requested |= hook(event) or Action(0)

    def _tell_trackers(self, call: Callable[[Tracker], None]) -> None:
        for tracker in list(self._trackers):
            try:
                call(tracker)
            except Exception as error:  # losing a chart is no reason to lose a run
                messages.warn(f"{type(tracker).__name__} failed and is turned off: {first_line(error)}")
                self._trackers.remove(tracker)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
