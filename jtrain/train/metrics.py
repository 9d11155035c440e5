"""What a trainer reports: steps, validations, the result, the guards' actions, epochs, and where the time goes."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np

from jtrain import messages
from jtrain.errors import first_line
from jtrain.events import Event, make_event
from jtrain.run.resume import Progress, finite
from jtrain.sampling.intervals import Estimate, estimate, paired_difference
from jtrain.stored import StoredAs
from jtrain.train.guards import Verdict
from jtrain.train.hooks import Listeners

_PARTS = ("data", "step", "validation", "saving")


@dataclass(frozen=True)
class StepReport:
    """Its attributes are public, and its stored names are the fields of the log's `step` event."""

    step: Annotated[int, StoredAs("step")]
    total_steps: Annotated[int, StoredAs("total_steps")]
    epoch: Annotated[int, StoredAs("epoch")]
    loss: Annotated[float, StoredAs("loss")]
    lr: Annotated[float | None, StoredAs("lr")]
    grad_norm: Annotated[float, StoredAs("grad_norm")]
    tokens: Annotated[int, StoredAs("tokens")]
    targets: Annotated[int, StoredAs("targets")]
    tok_s: Annotated[float, StoredAs("tok_s")]
    mfu: Annotated[float | None, StoredAs("mfu")]
    elapsed_s: Annotated[float, StoredAs("elapsed_s")]
    skipped: Annotated[bool, StoredAs("skipped")]
    """A guard rejected the step, so nothing was updated."""
    scalars: Annotated[dict[str, Any], StoredAs("scalars")]


@dataclass(frozen=True)
class Evaluation:
    loss: float
    targets: int
    perplexity: float | None
    """Of a language model's cross-entropy, whatever its loss. None for a `Task`."""
    scalars: dict[str, Any]
    metrics: dict[str, Estimate] = field(default_factory=dict)
    difference: dict[str, Estimate] = field(default_factory=dict)
    """Of each metric, paired: from the model before training, or from the one that it is compared against."""
    against: dict[str, Estimate] = field(default_factory=dict)
    """That other model's metrics."""


@dataclass(frozen=True)
class Scored:
    """What the scorers make of a model's answers."""

    scores: dict[str, list[float | None]]
    """Each scorer's, for each record."""
    wrong_answers: list[dict[str, Any]]
    answers: list[list]
    """Each one's ids and finish reason."""

    @property
    def cut_short(self) -> int:
        """How many answers reached the limit of new tokens."""
        return sum(reason == "length" for _, reason in self.answers)

    def metrics(self) -> dict[str, Estimate]:
        return {name: estimate(scores) for name, scores in self.scores.items()}

    def difference(self, others: Mapping[str, list[float | None]]) -> dict[str, Estimate]:
        return {name: paired_difference(own, others[name]) for name, own in self.scores.items() if name in others}


@dataclass(frozen=True)
class Result:
    status: str
    """`complete` or `interrupted`."""
    step: int
    final_loss: float | None
    initial_val_loss: float | None
    val_loss: float | None
    initial_metrics: dict[str, Estimate]
    metrics: dict[str, Estimate]
    """Of the last validation."""
    difference: dict[str, Estimate]
    """Between the two, paired."""
    output_dir: Path
    tokens: int
    elapsed_s: float
    facts: dict[str, Any]
    """The fields of the `config` event."""
    signal: int | None
    """The one that interrupted the run."""
    _read_weights: Callable[[], dict[str, np.ndarray]] = field(repr=False, compare=False)

    @functools.cached_property
    def weights(self) -> dict[str, np.ndarray]:
        """What trained, in fp32. It is read from the last checkpoint, so that a result holds no device memory."""
        return self._read_weights()


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def record_validation(progress: Progress, evaluation: Evaluation, scored: Scored | None) -> Evaluation:
    """Adds it to `progress`, and returns it with its metrics."""
    if scored and progress.step == 0:
        progress.first_scores, progress.first_answers = scored.scores, scored.answers
    if scored:
        difference = scored.difference(progress.first_scores) if progress.step else {}
        evaluation = replace(evaluation, metrics=scored.metrics(), difference=difference)
    estimates = {"metrics": evaluation.metrics, "difference": evaluation.difference}
    progress.add_validation(
        finite(evaluation.loss), {"token_accuracy": evaluation.scalars.get("token_accuracy"), **estimates}
    )
    return evaluation


def validation_events(
    progress: Progress, total_steps: int, evaluation: Evaluation, scored: Scored | None, samples: list[tuple[str, str]]
) -> Iterator[Event]:
    fields: dict[str, Any] = {"val_loss": evaluation.loss, "val_ppl": evaluation.perplexity}
    fields |= {"cumulative_tokens": progress.tokens, "scalars": evaluation.scalars, "metrics": evaluation.metrics}
    predicted = progress.predicted_final_loss(total_steps)
    if predicted is not None:
        fields["predicted_final_loss"] = predicted
    if scored:
        fields |= {"difference": evaluation.difference, "cut_short": scored.cut_short}
    yield make_event("eval", step=progress.step, **fields)
    if scored:
        yield make_event("wrong_answers", step=progress.step, answers=scored.wrong_answers)
    for prompt, text in samples:
        yield make_event("sample", step=progress.step, prompt=prompt, text=text)


def guard_event(report: StepReport, verdict: Verdict) -> Event | None:
    values = {"step": report.step, "loss": report.loss, "grad_norm": report.grad_norm}
    allowed_norm = float(verdict.factor) * report.grad_norm
    if not verdict.finite:
        return make_event("skip", **values, reason="the loss or the gradient is not finite")
    if verdict.outlier:
        loss_z, norm_z = verdict.outlier_z.tolist()
        scores = {"loss_z": loss_z, "grad_norm_z": norm_z, "relearning": bool(verdict.relearning)}
        return make_event("outlier", **values, **scores, damped_to=None if report.skipped else allowed_norm)
    if verdict.factor < 1:
        return make_event("zclip", **values, z=float(verdict.zclip_z), clipped_to=allowed_norm)
    return None


def count_guarded_step(progress: Progress, event: Event) -> None:
    name = "skipped" if event.get("damped_to") is None else "damped"
    if event["type"] == "zclip":
        name = "clipped"
    progress.guarded_steps[name] = progress.guarded_steps.get(name, 0) + 1


class Epochs:
    """Emits `epoch_start` and `epoch_end`. The sums live in `Progress`, so that an epoch's mean survives a resume."""

    def __init__(self, listeners: Listeners, has_perplexity: bool) -> None:
        self._listeners, self._has_perplexity = listeners, has_perplexity

    def enter(self, progress: Progress, epoch: int, now: float) -> None:
        if progress.epoch and progress.epoch["number"] != epoch:
            self.leave(progress, now, is_whole=False)
        if progress.epoch is None:
            progress.epoch = {"number": epoch, "loss": 0.0, "targets": 0, "began": now}
            self._listeners.emit("epoch_start", step=progress.step, epoch=epoch)

    def add(self, progress: Progress, report: StepReport, is_last: bool) -> None:
        if progress.epoch and not report.skipped:
            progress.epoch["loss"] += report.loss * report.targets
            progress.epoch["targets"] += report.targets
        if is_last:
            self.leave(progress, report.elapsed_s, is_whole=True)

    def leave(self, progress: Progress, now: float, is_whole: bool) -> None:
        sums, progress.epoch = progress.epoch, None
        if sums:
            mean = sums["loss"] / sums["targets"] if sums["targets"] else float("nan")
            fields = {"mean_loss": mean, "perplexity": perplexity(mean) if self._has_perplexity else None}
            times = {"time_s": now - sums["began"], "whole": is_whole}
            self._listeners.emit("epoch_end", step=progress.step, epoch=sums["number"], **fields, **times)


class Profile:
    """Splits the wall time between the parts of the loop, and writes one profiler trace."""

    def __init__(self, interval: int, folder: Path) -> None:
        """An `interval` of 0 means never."""
        self._interval, self._folder, self._has_traced = interval, folder, False
        self.restart()

    def restart(self) -> None:
        self._seconds, self._since = dict.fromkeys(_PARTS, 0.0), time.perf_counter()

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[part] = self._seconds.get(part, 0.0) + time.perf_counter() - started

    def is_due(self, step: int) -> bool:
        return bool(self._interval) and step % self._interval == 0

    def take_split(self) -> dict[str, float]:
        """Seconds since the last call."""
        split = self._seconds | {"other": time.perf_counter() - self._since - sum(self._seconds.values())}
        self.restart()
        return {f"{part}_s": seconds for part, seconds in split.items()}

    @contextlib.contextmanager
    def tracing(self, step: int) -> Iterator[None]:
        """Traces the first step that is due, and no other: traces are large, and take seconds to write."""
        if self._has_traced or not self.is_due(step):
            yield
            return
        self._has_traced = True
        with _or_warn():
            jax.profiler.start_trace(self._folder)
        try:
            yield
        finally:
            with _or_warn():
                jax.profiler.stop_trace()


@contextlib.contextmanager
def _or_warn() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, OSError) as error:
        messages.warn(f"The profiler failed: {first_line(error)}")
