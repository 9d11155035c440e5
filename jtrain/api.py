"""`fit`, `build` and `start`: from a config to a job to a trainer.

Every input is checked before anything is compiled or overwritten.
"""

import contextlib
import datetime
import importlib.util
from collections.abc import Sequence
from typing import Any, NamedTuple

from jtrain import messages
from jtrain.config.keys import KEYS, flatten, with_values
from jtrain.config.loading import Config, settings_of
from jtrain.config.schema import Settings, TrainingSettings
from jtrain.data.batches import BatchSource
from jtrain.data.given_records import Records, as_path
from jtrain.data.preprocess import Transform
from jtrain.errors import UserError, how_to_install
from jtrain.events import Action, Hook, Tracker, TrainingLog
from jtrain.files import require_run_path
from jtrain.jobs.language import LanguageJob
from jtrain.jobs.memory_checks import saves_in_background
from jtrain.jobs.objective import guards_in_use
from jtrain.jobs.on_policy import OnPolicyJob
from jtrain.jobs.tabular import tabular_task
from jtrain.jobs.task import Task
from jtrain.jobs.task_job import TaskJob
from jtrain.jobs.too_little import Outlook, warn_of_too_little
from jtrain.objectives.token_loss import LossFunction
from jtrain.parallel import launch, processes
from jtrain.parallel.layout import Layout
from jtrain.run import model_folders, resume
from jtrain.run.checkpoints import Checkpoint, Checkpoints
from jtrain.run.directory import RunDirectory
from jtrain.run.resume import Progress
from jtrain.sampling.scorers import Metric
from jtrain.tracking.status import StateFile
from jtrain.tracking.store import Registry, RunStore, registry_path
from jtrain.tracking.trackers import Background, ConsoleProgress, SlowTracker, TensorBoard, WeightsAndBiases
from jtrain.train import outputs as finished
from jtrain.train.hooks import Listeners, NoiseScale, every, save_after
from jtrain.train.job import Job
from jtrain.train.metrics import Result
from jtrain.train.outputs import Outputs
from jtrain.train.rollback import EndWhenNotFinite, Rollbacks, SpikeGuard
from jtrain.train.trainer import Trainer


def fit(
    config: Config,
    *,
    train: Records | None = None,
    val: Records | None = None,
    metrics: Sequence[Metric] = (),
    rewards: Sequence[Metric] = (),
    task: Task | None = None,
    transform: Transform | None = None,
    loss: LossFunction | None = None,
    hooks: Sequence[Hook] = (),
    trackers: Sequence[Tracker] = (),
) -> Result:
    """Trains to the end, resuming the run in `training.output_dir` if there is one."""
    job = make_job(settings_with(config, train, val, task), task, transform, loss, metrics, rewards)
    with _build(job, task, hooks, trackers, owns_loop=True) as trainer:
        for _ in trainer.steps():
            pass
    assert trainer.result is not None
    return trainer.result


def build(
    config: Config,
    *,
    train: Records | None = None,
    val: Records | None = None,
    metrics: Sequence[Metric] = (),
    rewards: Sequence[Metric] = (),
    task: Task | None = None,
    transform: Transform | None = None,
    loss: LossFunction | None = None,
    hooks: Sequence[Hook] = (),
    trackers: Sequence[Tracker] = (),
) -> Trainer:
    """A trainer that is ready for its next step, for a caller who wants to own the loop."""
    job = make_job(settings_with(config, train, val, task), task, transform, loss, metrics, rewards)
    return _build(job, task, hooks, trackers, owns_loop=False)


def start(config: Config) -> None:
    """Starts JAX as the config and the launcher ask. `build` does it too, but too late for a task's model."""
    launch.start(settings_of(config).training.distributed)


def settings_with(config: Config, train: Records | None, val: Records | None, task: Task | None = None) -> Settings:
    """The config's settings, with the records that are given in the place of its data."""
    settings = settings_of(config)
    _require_trackers(settings)
    if task is not None and (train is not None or val is not None):
        raise UserError("A Task has its own train and val. Give the examples there.")
    if train is not None and (settings.data.mixture or settings.training.curriculum):
        raise UserError("train= and the config's data.mixture or training.curriculum both give the data. Keep one.")
    changes: dict[str, Any] = {} if train is None else {"data.train": as_path(train, "train")}
    if val is not None:
        changes |= {"data.val_fraction": 0.0, "data.val": as_path(val, "val")}
    return with_values(settings, changes)


def _build(job: Job, task: Task | None, hooks: Sequence[Hook], trackers: Sequence[Tracker], owns_loop: bool) -> Trainer:
    """`owns_loop` is false when the caller gets each step's report, and may do anything before the next."""
    settings, training = job.settings, job.settings.training

    with contextlib.ExitStack() as resources:
        directory = RunDirectory(training.output_dir)
        resources.enter_context(directory.claim())
        checkpoints = Checkpoints(directory.checkpoints, training.max_checkpoints, training.keep_interval)
        checkpoint = checkpoints.newest()
        identity = job.identity(checkpoint)
        progress, total_steps, has_ended = _starting_point(job, directory, checkpoint, identity)
        sequences = job.sequences if isinstance(job, LanguageJob) else None
        has_own_optimizer = task is not None and task.optimizer is not None
        planned = checkpoint.metadata["total_steps"] if checkpoint else None
        warn_of_too_little(Outlook(settings, job.batches, sequences, has_own_optimizer, progress, total_steps, planned))

        job.compile(total_steps, directory, identity)
        in_background = saves_in_background(job.step.state, job.devices, job.facts)
        outputs = Outputs(directory, checkpoints, job, identity, in_background)
        processes.on_primary(checkpoints.remove_partial)
        if not has_ended:
            kept, exports = _most_checkpoints(training, total_steps), 3 if job.has_validation else 1
            processes.on_primary(lambda: outputs.require_space(kept, exports))
        with job.explaining_memory():
            if checkpoint:
                finished.repair_best(outputs, progress)  # before the state, which may leave no room for more weights
            state = job.state_at(checkpoint)
        if checkpoint and has_ended:
            is_over = bool(progress.why_over(total_steps, training.patience))
            finished.reopen(outputs, checkpoint, state, progress, is_over)

        trackers = [*_default_trackers(settings, directory), *trackers] if processes.is_primary() else []
        listeners, rollbacks = make_listeners(settings, hooks, trackers)
        runs_ahead = owns_loop and not hooks
        return Trainer(job, state, progress, outputs, listeners, rollbacks, resources.pop_all(), runs_ahead=runs_ahead)


def make_job(
    settings: Settings,
    task: Task | None = None,
    transform: Transform | None = None,
    loss: LossFunction | None = None,
    metrics: Sequence[Metric] = (),
    rewards: Sequence[Metric] = (),
) -> Job:
    """Starts JAX, and checks all that the run will read."""
    is_tabular = task is None and settings.model.mode == "tabular"
    if transform and (task is not None or is_tabular):
        raise UserError("transform is for a language model's records. Give a Task its own augment instead.")
    if loss is not None and (task is not None or is_tabular):
        raise UserError("loss is for a language model's log-probabilities. A Task has a loss of its own.")
    if metrics and (task is not None or is_tabular):
        raise UserError("metrics are for a language model's answers. A Task's evaluate returns its own.")
    if (rewards or settings.objective.name != "sft") and (task is not None or is_tabular):
        raise UserError("objective and rewards are for a language model. A Task or a tabular model has its own loss.")
    require_run_path(settings.training.output_dir)
    launch.start(settings.training.distributed)
    devices = Layout.local()
    day = processes.on_primary(RunDirectory(settings.training.output_dir).date().isoformat)  # hosts' clocks may differ

    def read_inputs() -> Job:
        if task is not None or is_tabular:
            return TaskJob(settings, devices, task or tabular_task(settings), is_tabular=is_tabular)
        kind = OnPolicyJob if settings.objective.samples else LanguageJob
        return kind(settings, devices, datetime.date.fromisoformat(day), transform, loss, metrics, rewards)

    job = processes.primary_first(read_inputs)
    # Paths may differ between hosts; what they hold may not.
    keys = {name: value for name, value in flatten(job.resolved) if not KEYS[name].rules.is_path}
    processes.require_same(
        keys | job.fingerprints._asdict() | {"metrics": list(job.scorers)},
        "Give all processes the same config and files.",
    )
    if settings.training.patience and not job.has_validation:
        raise UserError("training.patience needs validation data. Set data.val.")
    return job


class _StartingPoint(NamedTuple):
    progress: Progress
    total_steps: int
    has_ended: bool
    """No step will be taken."""


def _starting_point(
    job: Job, directory: RunDirectory, checkpoint: Checkpoint | None, identity: dict[str, Any]
) -> _StartingPoint:
    """Refuses a config under which the run cannot go on, or would only seem to."""
    settings, training = job.settings, job.settings.training
    length = count_steps(training, job.batches, Progress())

    def has_only_final() -> bool:
        return model_folders.holds_model(directory.final) and not directory.has_unsaved_end(job.resolved, identity)

    if checkpoint is None:
        if processes.on_primary(has_only_final):
            raise UserError(
                f"{directory.path} has a finished model but no checkpoint, so training would start anew and replace "
                "it. Choose another training.output_dir, or move final/ away."
            )
        progress = Progress(val_data=job.fingerprints.validation_data, best_by=job.best_by)
        progress.scoring, progress.scorers = job.scoring, dict(job.scorers)
        return _StartingPoint(progress, length, has_ended=False)

    changed = resume.changed_inputs(checkpoint, identity)
    progress = resume.resumed_progress(checkpoint, identity, changed, settings)
    final = finished.final_manifest(directory, progress)
    finished.settle_validations(progress, job, final)
    total_steps = count_steps(training, job.batches, progress)
    has_ended = bool(progress.why_over(total_steps, training.patience)) or final.get("stopped_short_of") == total_steps
    has_other_rewards = checkpoint.metadata["identity"].get("rewards") != identity.get("rewards") and not changed
    if has_ended and final and has_other_rewards:
        raise UserError(
            f"The run in {directory.path} is complete, and was trained with other rewards, or other columns for them. "
            "To train with these, choose another training.output_dir, or raise training.max_steps or epochs."
        )
    if has_other_rewards:
        messages.note(f"The rewards, or the columns that they get, have changed since step {progress.step}.")
    if has_ended:
        is_shorter, why = bool(final) and length < progress.step, resume.explain_reading(checkpoint, identity, changed)
        finished.require_unchanged(directory, checkpoint, job.resolved, [*changed.values()], is_shorter, why)
    if changed:
        resume.require_consent(checkpoint, identity, changed, settings, progress)
    resume.announce_changes(checkpoint, job.resolved, total_steps)
    return _StartingPoint(progress, total_steps, has_ended)


def count_steps(training: TrainingSettings, batches: BatchSource, progress: Progress) -> int:
    if training.max_steps and not training.epochs:
        return training.max_steps
    by_epochs = progress.step + batches.steps_until(training.epochs or 1, progress.cursor)
    return min(by_epochs, training.max_steps or by_epochs)


def _most_checkpoints(training: TrainingSettings, total_steps: int) -> int:
    """The newest, the best and the k-th ones. Saves by time are not foreseen."""
    saves = 1 + (total_steps - 1) // (training.save_interval or total_steps)
    lasting = total_steps // training.keep_interval if training.keep_interval else 0
    return lasting + min(saves, training.max_checkpoints + 1 if training.max_checkpoints else saves) - 1


def _require_trackers(settings: Settings) -> None:
    registry_path()  # refuses a URL
    if settings.tracking.wandb_project and importlib.util.find_spec("wandb") is None:
        raise UserError(f"tracking.wandb_project needs the extra wandb. {how_to_install('wandb')}")


def make_listeners(
    settings: Settings, hooks: Sequence[Hook], trackers: Sequence[Tracker]
) -> tuple[Listeners, Rollbacks]:
    """The built-in hooks and the user's, and the rollbacks that two of the built-in ones ask for."""
    training, spikes = settings.training, SpikeGuard(guards_in_use(settings).spike_factor)
    non_finite = EndWhenNotFinite(settings.guards.max_non_finite)
    own: list[Hook] = [
        every(training.eval_interval or training.save_interval, Action.EVALUATE),
        every(training.save_interval, Action.SAVE),
        every(training.keep_interval, Action.SAVE),
        save_after(training.save_minutes),
        non_finite,
        spikes,
        NoiseScale(),
    ]
    rollbacks = Rollbacks(settings.guards.max_rollbacks, settings.optimizer.lr, spikes, non_finite)
    return Listeners([*own, *hooks], trackers), rollbacks


def _default_trackers(settings: Settings, directory: RunDirectory) -> list[Tracker]:
    interval, tracking = settings.training.log_interval, settings.tracking
    slow: list[SlowTracker] = [StateFile(directory.path), RunStore(directory.path, interval), Registry(directory.path)]
    if tracking.tensorboard:
        slow.append(TensorBoard(directory.path / "tensorboard", interval))
    # A thread each, so that a service that hangs cannot stop the heartbeat.
    remote = [Background([WeightsAndBiases(directory.path, interval)])] if tracking.wandb_project else []
    return [TrainingLog(directory.log, interval), ConsoleProgress(interval), Background(slow), *remote]
