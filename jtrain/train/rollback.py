"""Rollbacks: noticing a loss spike, going back to a checkpoint before it, and choosing a remedy.

A spike does not tell whether the weights or the data are at fault. The same batches under the earlier weights do.
The two guards here are hooks, whose `state` is saved with each checkpoint under the key `stored_as`.
"""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jtrain.data.batches import BatchSource, StepData
from jtrain.errors import TrainingError
from jtrain.events import Action, Event, make_event
from jtrain.parallel.layout import put
from jtrain.run.checkpoints import Checkpoint, Checkpoints
from jtrain.run.resume import Progress, finite
from jtrain.train.guards import LEAST_LOSS_RISE, WATCH_STEPS, GuardState, Tree
from jtrain.train.job import Job
from jtrain.train.step import TrainState

_SPIKE_STEPS = 10  # high losses in a row, for a spike to count as sustained
_MAX_BAD_STEPS = 50  # after a spike's steps; data that stays hard for longer is taken to be intended
_GOOD_STEPS = 3  # in a row, for a stretch of bad data to have ended
_AVERAGING_RATE = 0.05
_OVERFLOWED = 1e38  # unlike infinity, a checkpoint's manifest can hold it
_LEAST_RISE = 0.2  # of the run's first losses: near zero, a loss triples all the time
_NOISE_RISE = 3  # small batches are often either all known or not


class EndWhenNotFinite:
    """Ends the run once the loss or the gradient has not been finite in `most` steps in a row."""

    stored_as = "EndWhenNotFinite"

    def __init__(self, most: int) -> None:
        self._most, self.state = most, {"in_a_row": 0}

    def __call__(self, event: Event) -> None:
        if event["type"] != "step":
            return
        is_finite = math.isfinite(event["loss"]) and math.isfinite(event["grad_norm"])
        count = self.state["in_a_row"] = 0 if is_finite else self.state["in_a_row"] + 1
        if count >= min(self._most, event["total_steps"]):
            raise TrainingError(
                f"The loss or the gradient was not finite in the {count} steps up to step {event['step']}. "
                "Lower optimizer.lr, and check the model's weights."
            )


class SpikeGuard:
    """Asks for a rollback when the loss stays above `factor` times its mean. A `factor` of 0 turns it off."""

    stored_as = "SpikeGuard"

    def __init__(self, factor: float) -> None:
        self._factor = factor
        self.forget()

    def forget(self) -> None:
        self.state = {}

    @property
    def state(self) -> dict[str, Any]:
        """`noise` is the mean change from step to step. `high` has the step and loss of each high one in a row."""
        return self._state

    @state.setter
    def state(self, saved: dict[str, Any]) -> None:
        first: dict[str, Any] = {"seen": 0, "mean": 0.0, "first_mean": 0.0, "lowest": 0.0}
        first |= {"last": None, "noise": 0.0, "high": []}
        self._state = {name: saved.get(name, value) for name, value in first.items()}

    @property
    def has_spiked(self) -> bool:
        return len(self.state["high"]) >= _SPIKE_STEPS

    @property
    def limit(self) -> float:
        """The loss above which a step counts as high."""
        # A multiple of the mean says nothing about a loss that can be negative, so its reach below 0 counts too.
        size = max(self.state["mean"], -self.state["lowest"])
        least = max(_LEAST_RISE * abs(self.state["first_mean"]), _NOISE_RISE * self.state["noise"], LEAST_LOSS_RISE)
        return self.state["mean"] + max((self._factor - 1) * size, least)

    def __call__(self, event: Event) -> Action | None:
        if event["type"] != "step" or not self._factor:
            return None
        state, loss = self.state, event["loss"]
        if not math.isfinite(loss):
            if not state["high"]:
                return None
            loss = _OVERFLOWED  # the spike goes on
        if state["seen"] >= WATCH_STEPS and loss > self.limit:
            state["high"].append([event["step"], loss])
            return Action.ROLL_BACK if self.has_spiked else None
        # High losses that came to nothing are part of the data. Without them, the mean would sink to the easy records'.
        for _, high in state["high"]:
            self._record(min(high, self.limit))
        state["high"] = []
        if not event["skipped"]:
            self._record(loss)
        return None

    def _record(self, loss: float) -> None:
        state = self.state
        state["seen"] += 1
        if state["last"] is not None:
            state["noise"] += _AVERAGING_RATE * (abs(loss - state["last"]) - state["noise"])
        state["last"], state["lowest"] = loss, min(state["lowest"], loss)
        if state["seen"] <= WATCH_STEPS:
            state["mean"] = state["first_mean"] = state["mean"] + (loss - state["mean"]) / state["seen"]
        else:
            state["mean"] += _AVERAGING_RATE * (loss - state["mean"])


class Rollbacks:
    """Goes back from a spike, and then lowers the learning rate, leaves out the data, or trains on it after all."""

    def __init__(self, most: int, lr: float, guard: SpikeGuard, non_finite: EndWhenNotFinite) -> None:
        self._most, self._lr, self._guard, self._non_finite = most, lr, guard, non_finite

    def is_suspect(self) -> bool:
        """Whether the latest loss was high or not finite. A checkpoint now could push out the last good one."""
        return bool(self._guard.state["high"]) or self._non_finite.state["in_a_row"] > 0

    def require_sound_end(self, progress: Progress, is_validated: bool) -> None:
        """Raises if the run ends diverged, as a short one can before `guards.max_non_finite` is reached."""
        streak, val_loss = self._non_finite.state["in_a_row"], progress.val_loss_at(progress.step)
        if (is_validated and val_loss is None) or (not is_validated and streak > 1):
            raise TrainingError(
                "The loss is not finite at the end of the run, so final/ is not written. Lower optimizer.lr, and "
                "check the data and the model's weights."
            )

    def before_step(self, state: TrainState, progress: Progress, data: StepData) -> TrainState:
        """Sets the learning rate's factor. On new data it resets the guards' statistics, which no longer apply."""
        if data.new_stage or progress.is_just_changed() or progress.step + 1 in progress.gave_way:
            self._guard.forget()
            state = state._replace(guards=_put_like(GuardState.first(), state.guards))
        if progress.slowdowns:
            state = state._replace(rate_factor=_put_like(np.float32(self.rate_factor(progress)), state.rate_factor))
        return state

    def rate_factor(self, progress: Progress) -> float:
        return math.prod(entry["factor"] for entry in self._slowdowns(progress) if entry["step"] <= progress.step)

    def _slowdowns(self, progress: Progress) -> list[dict[str, float]]:
        """The cuts of the learning rate that apply. A user who has set another rate since gets that rate."""
        return [entry for entry in progress.slowdowns if entry["lr"] == self._lr]

    def _count(self, progress: Progress) -> int:
        """How many rollbacks have lowered the rate or left out data."""
        return len(progress.passed_over) + len(self._slowdowns(progress))

    def go_back(
        self, progress: Progress, checkpoints: Checkpoints, validate: Callable[[], float | None]
    ) -> tuple[Checkpoint | None, Progress, Event]:
        """The checkpoint to restore, if any, its progress, and the event to log. Later checkpoints are deleted."""
        done, guard = self._count(progress), self._guard
        if not self._most or (done >= self._most and not guard.has_spiked):
            raise _too_many_rollbacks(progress.step, done)
        # The cause comes before the spike. If the last remedy did not last, it may lie further back.
        first = max(progress.step - _SPIKE_STEPS * (1 + 2**done) + 1, 1)
        checkpoint = checkpoints.rewind(before=first, not_before=progress.changed_at[0] if progress.changed_at else 0)
        earlier = Progress.of(checkpoint.metadata) if checkpoint else Progress()
        earlier.keep_validations_of(progress)
        earlier.changed_at = progress.changed_at
        earlier.passed_over, earlier.gave_way = list(progress.passed_over), progress.gave_way
        earlier.slowdowns, earlier.spike = progress.slowdowns, None
        if earlier.changed_at and earlier.is_just_changed():
            earlier.cursor = earlier.changed_at[1]
        first = max(first, earlier.step + 1)
        if guard.has_spiked:
            losses = [entry for entry in guard.state["high"] if entry[0] >= first]
            earlier.spike = _Spike(first, losses, guard.state["mean"], guard.limit, validate()).to_stored()
        else:  # a hook of the user's has asked for it, and knows why
            earlier.passed_over.append([first, progress.step])
        fields = {"to_step": earlier.step, "leaves_out": [first, progress.step], "count": done + 1}
        return checkpoint, earlier, make_event("rollback", step=progress.step, **fields)

    def choose_remedy(self, job: Job, state: TrainState, progress: Progress) -> tuple[TrainState, Event | None]:
        """Once the run is again where a spike began, decides what caused it and notes the remedy in `progress`."""
        if progress.spike is None or progress.step + 1 < progress.spike["first"]:
            return state, None
        spike, progress.spike = _Spike.from_stored(progress.spike), None
        steps = [step for step, _ in spike.losses]
        first, last, done = progress.step + 1, steps[-1], self._count(progress)
        preview = _Preview(job, state, progress)
        spiked_loss = statistics.median(loss for _, loss in spike.losses)
        earlier_loss = statistics.median(preview.loss(preview.data(step)) for step in steps)

        if earlier_loss < (spike.usual_loss + spiked_loss) / 2:  # the weights had gone bad
            if done >= self._most:
                raise _too_many_rollbacks(last, done)
            factor = 0.5 ** (1 + len(self._slowdowns(progress)))
            progress.slowdowns.append({"step": progress.step, "factor": factor, "lr": self._lr})
            return preview.state, make_event("lower_rate", step=progress.step, factor=self.rate_factor(progress))

        # Data that an earlier epoch trained on in full has only been forgotten.
        may_be_bad = preview.data(last).epoch == 1 or bool(progress.passed_over)
        if may_be_bad and done < self._most and not _has_helped(job, preview.state, spike):
            good_loss = min(spike.limit, (spike.usual_loss + earlier_loss) / 2)
            end = _end_of_bad_data(preview, last, job.total_steps, good_loss)
            if end:
                progress.passed_over.append([first, end])
                return preview.state, None
        progress.gave_way.append(steps[0])
        return preview.state, make_event("give_way", step=progress.step, first=steps[0])

    def pass_over(self, progress: Progress, batches: BatchSource, total_steps: int) -> Event | None:
        """Moves `progress` past steps that are left out. They keep their numbers, so the run keeps its length."""
        start = progress.step
        while progress.step < total_steps and any(a <= progress.step + 1 <= b for a, b in progress.passed_over):
            progress.step, progress.cursor = progress.step + 1, batches.after(progress.cursor)
        return make_event("pass_over", step=progress.step, first=start + 1) if progress.step > start else None

    def totals(self, progress: Progress) -> dict[str, float]:
        """The `guards` field of a run's last event: what they did to the steps that were not rolled back."""
        left_out = {step for first, last in progress.passed_over for step in range(first, min(last, progress.step) + 1)}
        return {name: progress.guarded_steps.get(name, 0) for name in ("skipped", "damped", "clipped")} | {
            "left_out": len(left_out),
            "rollbacks": len(progress.passed_over) + len(progress.slowdowns) + len(progress.gave_way),
            "gave_way": len(progress.gave_way),
            "rate_factor": self.rate_factor(progress),
        }


def validation_loss(job: Job, state: TrainState) -> float | None:
    return finite(job.validate(state).loss) if job.has_validation else None


@dataclass(frozen=True)
class _Spike:
    first: int  # the first step that may have caused it
    losses: list[list]  # the step and the loss of each of its steps
    usual_loss: float
    limit: float
    val_loss: float | None  # of the weights at its end

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> "_Spike":
        return cls(stored["first"], stored["losses"], stored["usual_loss"], stored["limit"], stored["val_loss"])

    def to_stored(self) -> dict[str, Any]:
        """As `Progress.spike`, and so a checkpoint, holds it."""
        stored = {"first": self.first, "losses": self.losses, "usual_loss": self.usual_loss}
        return stored | {"limit": self.limit, "val_loss": self.val_loss}


class _Preview:
    """The losses that the present weights have on the steps ahead. Nothing is learnt from them."""

    def __init__(self, job: Job, state: TrainState, progress: Progress) -> None:
        self._job, self._step, self._cursor, self.state = job, progress.step, progress.cursor, state
        self._before = jax.device_get((state.guards, state.loss_scale))

    def data(self, step: int) -> StepData:
        cursor = self._cursor
        for _ in range(self._step + 1, step):
            cursor = self._job.batches.after(cursor)
        return self._job.batches.at(cursor)

    def loss(self, data: StepData) -> float:
        # The train step, made to skip its update, needs no other compile and no more memory.
        guards, loss_scale = self._before
        skipping = _put_like(guards._replace(ceiling=np.float32(-np.inf)), self.state.guards)
        state, metrics = self._job.start_step(self.state._replace(guards=skipping), data)()
        self.state = state._replace(
            guards=_put_like(guards, state.guards), loss_scale=_put_like(loss_scale, state.loss_scale)
        )
        return float(metrics.loss) if np.isfinite(metrics.loss) else math.inf


def _has_helped(job: Job, state: TrainState, spike: _Spike) -> bool:
    """Whether the spike's steps lowered the validation loss, which says what the user means to be learnt."""
    if spike.val_loss is None:
        return False
    before = validation_loss(job, state)
    return before is not None and spike.val_loss < before


def _end_of_bad_data(preview: _Preview, last: int, total_steps: int, good_loss: float) -> int | None:
    """The last bad step, if good data follows soon. The start of the next epoch does not count as that."""
    epoch, end, good = preview.data(last).epoch, last, 0
    for step in range(last + 1, total_steps + 1):
        data = preview.data(step)
        if data.epoch != epoch or good == _GOOD_STEPS or end - last > _MAX_BAD_STEPS:
            break
        end, good = (end, good + 1) if preview.loss(data) <= good_loss else (step, 0)
    return end if good == _GOOD_STEPS else None


def _too_many_rollbacks(step: int, done: int) -> TrainingError:
    return TrainingError(
        f"The loss has spiked at step {step}, after {done} rollbacks. Lower optimizer.lr or mend the data, or raise "
        "guards.max_rollbacks."
    )


def _put_like(values: Any, like: Tree) -> Tree:
    return jax.tree.map(lambda new, old: put(new, old.sharding), values, like)
