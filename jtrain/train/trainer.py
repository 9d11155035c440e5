"""The training loop. It owns the order of things; hooks decide when to validate, save, roll back and stop."""

import contextlib
import time
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self

import jax

from jtrain import messages
from jtrain.data.batches import StepData
from jtrain.errors import TrainingError, UserError, first_line
from jtrain.events import Action
from jtrain.parallel import processes
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.resume import Progress, finite
from jtrain.stored import to_stored
from jtrain.train.hooks import Listeners, StopSignals, scalars_event
from jtrain.train.job import Job, Sampled
from jtrain.train.metrics import (
    Epochs,
    Evaluation,
    Profile,
    Result,
    Scored,
    StepReport,
    count_guarded_step,
    guard_event,
    record_validation,
    validation_events,
)
from jtrain.train.outputs import Outputs
from jtrain.train.rollback import Rollbacks, validation_loss
from jtrain.train.step import Metrics, TrainState


class Trainer:
    """Made by `jtrain.build`. Use it in a `with` block, or call `close`."""

    def __init__(
        self,
        job: Job,
        state: TrainState,
        progress: Progress,
        outputs: Outputs,
        listeners: Listeners,
        rollbacks: Rollbacks,
        resources: contextlib.ExitStack,
        *,
        runs_ahead: bool,
        saves_on_signal: bool = True,
    ) -> None:
        """With `runs_ahead`, a step's events are held back until the next has started, so logging costs no GPU time."""
        self._job, self._state, self._progress, self._outputs = job, state, progress, outputs
        self._listeners, self._rollbacks, self._resources = listeners, rollbacks, resources
        self._runs_ahead, self._saves_on_signal = runs_ahead, saves_on_signal
        self._profile = Profile(job.settings.training.profile_interval, outputs.path / "profile")
        self._epochs = Epochs(listeners, job.loss_is_cross_entropy)
        self._listeners.restore(progress.hooks)
        self._saved_step = progress.step if outputs.checkpoints.has(progress.step) else None
        self._upcoming: StepData | None = None
        self._evaluated: tuple[int, Evaluation] | None = None
        self._clock_zero: float | None = None
        self._closed = self._has_stepped = False
        self.result: Result | None = None
        """Set when `steps` has run out or was interrupted."""

    def steps(self) -> Iterator[StepReport]:
        """Trains, yielding after each step. By the last yield, `final/` is written. Call it again to go on."""
        if self._outputs.is_complete(self._progress.step, bool(self._why_over())):
            messages.note(
                f"The run in {self._outputs.path} is complete, at step {self._progress.step}. To train further, raise "
                "training.max_steps, epochs or patience; to start anew, choose another training.output_dir."
            )
            self.result = self._result("complete")
            return
        self.result = None
        with StopSignals(self._saves_on_signal) as signals, self._job.explaining_memory():
            self._begin()
            if (self._progress.step == 0 or self._progress.owes_validation) and self._job.has_validation:
                self.evaluate()
            self._act(signals)
            while self.result is None:
                report = self._step()
                self._act(signals)
                if self._profile.is_due(report.step) and self.result is None:
                    self._listeners.emit("profile", step=report.step, **self._profile.take_split())
                yield report

    def evaluate(self) -> Evaluation:
        """The loss and the metrics on the validation data with the present weights."""
        progress, step = self._progress, self._progress.step
        if not self._job.has_validation:
            raise UserError("There is nothing to validate on. Set data.val.")
        if self._evaluated and self._evaluated[0] == step:
            return self._evaluated[1]
        self._begin()
        self._listeners.release()
        with self._profile.timing("validation"):
            evaluation, scored = self._validate_and_score()
            samples = list(self._job.samples(self._state))
        evaluation = record_validation(progress, evaluation, scored)
        self._evaluated = step, evaluation
        if step and progress.val_loss_at(step) is not None:
            with self._profile.timing("saving"):
                self._outputs.offer_best(self._state, progress)
        for event in validation_events(progress, self._job.total_steps, evaluation, scored, samples):
            self._listeners.send(event)
        return evaluation

    def generate(self, prompts: Any, **options: Any) -> Any:
        """Answers with the present weights. It takes what the `generate` of a model from `jtrain.load` takes."""
        if self._closed:
            raise UserError("This trainer is closed. Use jtrain.load on its run directory.")
        return self._job.generate(self._state, prompts, options)

    def save(self) -> None:
        """Writes a checkpoint, and waits until it is safe on disk."""
        self._begin()
        self._outputs.checkpoints.wait_for_pruning()
        self._save_and_wait()
        self._outputs.checkpoints.wait_for_pruning()

    def log(self, **scalars: float) -> None:
        """Records numbers of your own at the present step."""
        self._begin()
        self._listeners.send(scalars_event(self._progress.step, scalars))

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
                self._listeners.release()
                self._collect_checkpoint(wait=not isinstance(error, KeyboardInterrupt))
                if not isinstance(error, KeyboardInterrupt):
                    self._outputs.checkpoints.wait_for_pruning()
            except Exception as failure:
                error = failure
                raise
            finally:
                if self._clock_zero is not None and self.result is None:
                    status = "failed" if isinstance(error, Exception) else "interrupted"
                    self._end(status, first_line(error) if error else "the caller left the loop")
                self._listeners.close()
                del self._state, self._job, self._outputs  # they hold the device's memory

    def _begin(self) -> None:
        if self._clock_zero is not None:
            return
        self._clock_zero = time.perf_counter() - self._progress.elapsed_s
        self._profile.restart()
        self._listeners.send(self._outputs.begin(self._progress.step))
        if self._progress.step:
            self._listeners.emit("resume", step=self._progress.step)

    def _validate_and_score(self) -> tuple[Evaluation, Scored | None]:
        progress, job = self._progress, self._job
        with self._saving_if(UserError, TrainingError, owes_validation=True):
            new = [name for name in job.scorers if name not in progress.first_scores]
            if new and progress.first_answers:
                first = job.score_again(progress.first_answers, new)
                progress.add_first_scores(first.scores, first.metrics())
            return job.validate(self._state), job.score(self._state)

    def _sample(self, data: StepData) -> tuple[Sampled, float]:
        """The step's rollout, if it has one, and its seconds."""
        if not self._job.settings.objective.samples:
            return Sampled(data), 0.0
        self._listeners.release()
        started = time.perf_counter()
        with self._saving_if(UserError), self._profile.timing("sampling"):
            return self._job.sample(self._state, data, self._progress), time.perf_counter() - started

    @contextlib.contextmanager
    def _saving_if(self, *failures: type[Exception], owes_validation: bool = False) -> Iterator[None]:
        """A scorer's failure must not cost the steps so far."""
        try:
            yield
        except failures as error:
            if not self._progress.step:
                raise
            self._progress.owes_validation |= owes_validation
            self.save()
            saved = f"The run is saved at step {self._progress.step}. Mend that, and resume with the same command."
            raise type(error)(f"{error}\n{saved}") from error

    def _step(self) -> StepReport:
        progress, job = self._progress, self._job
        with self._profile.timing("data"):
            data = self._upcoming or job.batches.at(progress.cursor)
        if data.new_stage:
            self._listeners.emit("curriculum_transition", step=progress.step + 1, **data.new_stage)
        self._epochs.enter(progress, data.epoch, self._elapsed())
        with self._profile.tracing(progress.step + 1):
            (data, logged_scalars, events), sampling_seconds = self._sample(data)
            metrics, seconds = self._run(data) if self._has_stepped else self._run_first(data)
        assert self._upcoming is not None
        if self._runs_ahead:
            self._listeners.hold()
        progress.step, progress.cursor = progress.step + 1, data.next_cursor
        progress.tokens += data.work.tokens
        progress.loss = finite(float(metrics.loss))
        report = StepReport(
            step=progress.step,
            total_steps=job.total_steps,
            epoch=data.epoch,
            loss=float(metrics.loss),
            lr=None if metrics.lr is None else float(metrics.lr),
            grad_norm=float(metrics.grad_norm),
            tokens=data.work.tokens,
            targets=int(metrics.targets),
            tok_s=data.work.tokens / (sampling_seconds + seconds),
            mfu=job.mfu(data.work, int(metrics.targets), seconds),
            elapsed_s=self._elapsed(),
            skipped=bool(metrics.verdict.skipped),
            scalars=logged_scalars({name: value.tolist() for name, value in metrics.scalars.items()}),
        )
        event = guard_event(report, metrics.verdict)
        if event:
            count_guarded_step(progress, event)
            self._listeners.send(event)
        self._listeners.emit("step", **to_stored(report))
        for event in events:
            self._listeners.send(event)
        self._epochs.add(progress, report, is_last=self._upcoming.epoch != data.epoch)
        return report

    def _run(self, data: StepData) -> tuple[Metrics, float]:
        """One step, and its seconds. The host does its own work while the device is busy."""
        self._state = self._rollbacks.before_step(self._state, self._progress, data)
        started = time.perf_counter()
        with self._profile.timing("step"):
            wait = self._job.start_step(self._state, data)
        self._listeners.release()
        try:
            with self._profile.timing("data"):
                self._upcoming = self._job.batches.at(data.next_cursor)
        except Exception:
            wait()  # Python must not exit under a running step
            raise
        with self._profile.timing("step"):
            self._state, metrics = wait()
        self._has_stepped = True
        return metrics, time.perf_counter() - started

    def _run_first(self, data: StepData) -> tuple[Metrics, float]:
        """If the first step runs out of memory, nothing is lost yet, and a smaller one takes its place."""
        while True:
            try:
                self._state = self._job.try_largest_step(self._state, data)
                return self._run(data)
            except jax.errors.JaxRuntimeError as error:
                if not self._job.shrink_step(error):
                    raise
            self._collect_checkpoint(wait=True)
            self._reload(self._outputs.checkpoints.newest())  # the failed step may have taken the state with it
            if data.fitted:  # the smaller step has shapes of its own
                data = self._job.batches.at(self._progress.cursor)

    def _act(self, signals: StopSignals) -> None:
        """Does what hooks asked for, and ends the run if it is over."""
        listeners, failed_save = self._listeners, self._failed_save(wait=False)
        signal = listeners.agree(signals.received)  # between processes
        if listeners.take(Action.ROLL_BACK):
            self._roll_back()
        self._steer_around_spikes()
        if listeners.take(Action.EVALUATE) and self._job.has_validation:
            self.evaluate()
            signal = listeners.agree(signals.received)
        if self._why_over() or listeners.take(Action.STOP):
            self._finish(self._why_over() or "a hook stopped the run", failed_save)
        elif failed_save:
            raise failed_save
        elif signal:
            if self._progress.step:
                self._save_and_wait()
            self._end("interrupted", f"signal {signal}", signal)
        elif not self._rollbacks.is_suspect() and listeners.take(Action.SAVE):
            self._start_saving(after_pruning=True)

    def _why_over(self) -> str | None:
        return self._progress.why_over(self._job.total_steps, self._job.settings.training.patience)

    def _finish(self, reason: str, failed_save: TrainingError | None) -> None:
        progress = self._progress
        self._epochs.leave(progress, self._elapsed(), is_whole=False)
        if progress.step < self._job.total_steps:
            self._listeners.emit("early_stop", step=progress.step, reason=reason)
        if self._job.has_validation:
            self.evaluate()
        self._rollbacks.require_sound_end(progress, is_validated=self._job.has_validation)
        self._listeners.release()
        failed_save = failed_save or self._failed_save(wait=True)
        if failed_save:  # no reason to go without final/
            messages.warn(first_line(failed_save))
        self._write_final_and_save()
        self._end("complete", reason)

    def _write_final_and_save(self) -> None:
        """The model comes first: a checkpoint is several times its size, and needs more memory to write."""
        try:
            self._outputs.write_final(self._state, self._progress, by_hook=not self._why_over())
        except TrainingError:
            with contextlib.suppress(TrainingError):  # with a checkpoint, the same command has only final/ to write
                self.save()
            raise
        try:
            self.save()
        except TrainingError as failure:
            raise TrainingError(
                f"The model is trained, and {self._outputs.directory.final} is whole. But its last checkpoint, which "
                f"only serves to train further, is missing. {failure}"
            ) from failure
        processes.on_primary(self._outputs.directory.note_saved_end)

    def _roll_back(self) -> None:
        self._listeners.release()
        self._collect_checkpoint(wait=True)
        checkpoint, self._progress, event = self._rollbacks.go_back(
            self._progress, self._outputs.checkpoints, lambda: validation_loss(self._job, self._state)
        )
        self._reload(checkpoint)
        self._saved_step, self._upcoming, self._evaluated = self._progress.step if checkpoint else None, None, None
        self._listeners.restore(self._progress.hooks)
        self._listeners.requested = Action(0)
        self._listeners.send(event)

    def _steer_around_spikes(self) -> None:
        """After a rollback, lowers the learning rate or leaves out the bad data, once the run is back at the spike."""
        self._pass_over()  # the steps that an earlier rollback left out may come first
        self._state, remedy = self._rollbacks.choose_remedy(self._job, self._state, self._progress)
        if remedy:
            self._listeners.send(remedy)
        self._pass_over()

    def _pass_over(self) -> None:
        event = self._rollbacks.pass_over(self._progress, self._job.batches, self._job.total_steps)
        if event:
            self._upcoming = None
            self._listeners.send(event)

    def _reload(self, checkpoint: Checkpoint | None) -> None:
        for array in jax.tree.leaves(self._state):  # there may be no room for two
            array.delete()
        self._state = self._job.state_at(checkpoint)

    def _save_and_wait(self) -> None:
        self._start_saving(after_pruning=False)
        processes.failing_together(lambda: self._collect_checkpoint(wait=True))

    def _start_saving(self, after_pruning: bool) -> None:
        """With `after_pruning`, old checkpoints are deleted first, so the disk never holds more than was checked."""
        self._listeners.release()
        with self._profile.timing("saving"):
            self._collect_checkpoint(wait=True)
            if after_pruning:
                self._outputs.checkpoints.wait_for_pruning()
            if self._saved_step != self._progress.step:
                self._progress.elapsed_s, self._progress.hooks = self._elapsed(), self._listeners.hook_states()
                self._outputs.start_saving(self._state, self._progress, prune=not self._rollbacks.is_suspect())

    def _collect_checkpoint(self, wait: bool) -> None:
        step = self._outputs.checkpoints.collect(wait)
        if step is not None:
            self._saved_step = step
            self._listeners.emit("checkpoint", step=step, path=str(self._outputs.checkpoints.folder / str(step)))

    def _failed_save(self, wait: bool) -> TrainingError | None:
        try:
            self._collect_checkpoint(wait)
        except TrainingError as failure:
            return failure
        return None

    def _end(self, status: str, reason: str, signal: int | None = None) -> None:
        progress = self._progress
        self._listeners.release()
        progress.elapsed_s = self._elapsed()
        self.result = self._result(status, signal)
        fields = {"final_loss": progress.loss, "total_time_s": progress.elapsed_s, "reason": reason}
        self._listeners.emit(status, step=progress.step, **fields, guards=self._rollbacks.totals(progress))

    def _result(self, status: str, signal: int | None = None) -> Result:
        at, outputs = self._progress, self._outputs
        first, last = at.scored_at(0), at.scored_at(at.validations[-1][0] if at.validations else 0)

        def asked_for(estimates: dict[str, Any]) -> dict[str, Any]:
            return {name: estimates[name] for name in self._job.scorers if name in estimates}

        return Result(
            status=status,
            step=at.step,
            final_loss=at.loss,
            initial_val_loss=at.val_loss_at(0),
            val_loss=at.validations[-1][2] if at.validations else None,
            initial_metrics=asked_for(first["metrics"]),
            metrics=asked_for(last["metrics"]),
            difference=asked_for(last["difference"]),
            output_dir=outputs.path,
            tokens=at.tokens,
            elapsed_s=at.elapsed_s,
            facts=outputs.header,
            signal=signal,
            _read_weights=outputs.weights_reader(at.step),
        )

    def _elapsed(self) -> float:
        return time.perf_counter() - (self._clock_zero or 0.0)
