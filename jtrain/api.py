"""From a config to a trainer. Every input is checked before anything is compiled or overwritten.

The hooks and trackers that a config asks for.
"""

import contextlib
import datetime
import importlib.util
from collections.abc import Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from jtrain.config.keys import KEYS, flatten, to_settings
from jtrain.config.schema import Settings, TrainingSettings
from jtrain.data.batches import BatchSource, StepShape
from jtrain.data.preprocess import Transform
from jtrain.errors import UserError, how_to_install
from jtrain.events import Action, Hook, Tracker, TrainingLog
from jtrain.files import require_run_path
from jtrain.jobs import resume
from jtrain.jobs.language import LanguageRecipe, run_facts
from jtrain.jobs.memory_checks import saves_in_background
from jtrain.jobs.recipe import Recipe
from jtrain.jobs.tabular import tabular_task
from jtrain.jobs.task import Task
from jtrain.jobs.task_job import CustomRecipe
from jtrain.jobs.too_little import Outlook, warn_of_too_little
from jtrain.parallel import launch, processes
from jtrain.parallel.layout import Machine
from jtrain.run import model_folders
from jtrain.run.checkpoints import Checkpoint, Checkpoints
from jtrain.run.directory import RunDirectory
from jtrain.run.resume import Progress
from jtrain.tracking.status import StateFile
from jtrain.tracking.store import Registry, RunStore, registry_path
from jtrain.tracking.trackers import Background, ConsoleProgress, SlowTracker, TensorBoard, WeightsAndBiases
from jtrain.train import outputs as finished
from jtrain.train.hooks import Listeners, NoiseScale, every, save_after
from jtrain.train.metrics import Profile, Result
from jtrain.train.outputs import Outputs
from jtrain.train.rollback import EndWhenNotFinite, Rollbacks, SpikeGuard
from jtrain.train.trainer import Routine, Trainer


def fit(
    config: ConfigDict,
    *,
    task: Task | None = None,
    transform: Transform | None = None,
    hooks: Sequence[Hook] = (),
    trackers: Sequence[Tracker] = (),
) -> Result:
    """Trains to the end, resuming the run in `training.output_dir` if there is one."""
    with _build(config, task, transform, hooks, trackers, owns_loop=True) as trainer:
        for _ in trainer.steps():
            pass
    assert trainer.result is not None
    return trainer.result


def build(
    config: ConfigDict,
    *,
    task: Task | None = None,
    transform: Transform | None = None,
    hooks: Sequence[Hook] = (),
    trackers: Sequence[Tracker] = (),
) -> Trainer:
    """A trainer that is ready for its next step, for a caller who wants to own the loop."""
    return _build(config, task, transform, hooks, trackers, owns_loop=False)


def _build(
    config: ConfigDict,
    task: Task | None,
    transform: Transform | None,
    hooks: Sequence[Hook],
    trackers: Sequence[Tracker],
    owns_loop: bool,
) -> Trainer:
    settings = to_settings(config)
    require_trackers(settings)
    machine, recipe, feed = read_inputs(settings, task, transform)
    settings, training = recipe.settings, recipe.settings.training

    with contextlib.ExitStack() as resources:
        directory = RunDirectory(training.output_dir)
        resources.enter_context(directory.claim())
        checkpoints = Checkpoints(directory.checkpoints, training.max_checkpoints, training.keep_interval)
        checkpoint = checkpoints.newest()
        identity = resume.run_identity(recipe, feed, checkpoint)
        progress, total_steps, has_ended = _starting_point(recipe, feed, directory, checkpoint, identity)
        rows = recipe.rows if isinstance(recipe, LanguageRecipe) else None
        has_own_optimizer = task is not None and task.optimizer is not None
        planned_steps = checkpoint.metadata["total_steps"] if checkpoint else None
        warn_of_too_little(Outlook(settings, feed, rows, has_own_optimizer, progress, total_steps, planned_steps))

        prepared = recipe.prepare(machine, feed, total_steps, directory, identity)
        job, facts = prepared.job, prepared.facts | run_facts(machine, feed, total_steps)
        in_background = saves_in_background(prepared, machine)
        outputs = Outputs(
            directory, checkpoints, prepared.exporter, prepared.shapes, recipe.resolved, identity, facts, in_background
        )
        processes.on_primary(checkpoints.remove_partial)
        if not has_ended:
            kept, exports = _most_checkpoints(training, total_steps), 3 if job.validate else 1
            processes.on_primary(lambda: outputs.require_space(kept, exports))
        with job.explaining_memory():
            if checkpoint:
                finished.mend_best(outputs, progress)  # before the state, which may leave no room for more weights
            state = job.state_at(checkpoint, prepared.shapes)
        if checkpoint and has_ended:
            is_over = bool(progress.why_over(total_steps, training.patience))
            finished.reopen(outputs, checkpoint, state, progress, is_over)
        routine = make_routine(settings, directory, hooks, trackers, owns_loop)
        return Trainer(job, state, progress, outputs, routine, resources.pop_all())


class _StartingPoint(NamedTuple):
    progress: Progress
    total_steps: int
    has_ended: bool
    """No step will be taken."""


def _starting_point(
    recipe: Recipe, feed: BatchSource, directory: RunDirectory, checkpoint: Checkpoint | None, identity: dict[str, Any]
) -> _StartingPoint:
    """Refuses a config under which the run cannot go on, or would only seem to."""
    settings, training, val_data = recipe.settings, recipe.settings.training, recipe.fingerprints.validation_data
    length = count_steps(training, feed, Progress())
    if checkpoint is None:
        if processes.on_primary(
            lambda: (
                model_folders.holds_model(directory.final) and not directory.has_unsaved_end(recipe.resolved, identity)
            )
        ):
            raise UserError(
                f"{directory.path} has a finished model but no checkpoint, so training would start anew and replace "
                "it. Choose another training.output_dir, or move final/ away."
            )
        return _StartingPoint(Progress(val_data=val_data), length, has_ended=False)

    changed = resume.changed_inputs(checkpoint, identity)
    progress = resume.resumed_progress(checkpoint, identity, changed, settings)
    final = finished.final_stamp(directory, progress)
    finished.settle_validations(progress, val_data, final)
    total_steps = count_steps(training, feed, progress)
    has_ended = bool(progress.why_over(total_steps, training.patience)) or final.get("stopped_short_of") == total_steps
    if has_ended:
        is_shorter, why = bool(final) and length < progress.step, resume.explain_reading(checkpoint, identity, changed)
        finished.require_unchanged(directory, checkpoint, recipe.resolved, [*changed.values()], is_shorter, why)
    if changed:
        resume.require_consent(checkpoint, identity, changed, settings, progress)
    resume.announce_changes(checkpoint, recipe.resolved, total_steps)
    return _StartingPoint(progress, total_steps, has_ended)


def start(config: ConfigDict) -> None:
    """Starts JAX as the config and the launcher ask. `build` does it too, but too late for a task's model."""
    launch.start(to_settings(config).training.distributed)


def read_inputs(
    settings: Settings, task: Task | None = None, transform: Transform | None = None
) -> tuple[Machine, Recipe, BatchSource]:
    """Starts JAX, and checks all that the run will read."""
    require_run_path(settings.training.output_dir)
    launch.start(settings.training.distributed)
    machine = Machine.local().sharded(settings.sharding)
    day = processes.on_primary(RunDirectory(settings.training.output_dir).date().isoformat)  # hosts' clocks may differ
    recipe = processes.primary_first(lambda: _read_recipe(settings, task, transform, datetime.date.fromisoformat(day)))
    settings, training, plan = recipe.settings, recipe.settings.training, machine.plan
    # Paths may differ between hosts; what they hold may not.
    keys = {name: value for name, value in flatten(recipe.resolved) if not KEYS[name].rules.is_path}
    processes.require_same(keys | recipe.fingerprints._asdict(), "Give all processes the same config and files.")
    if training.patience and not recipe.fingerprints.validation_data:
        raise UserError("training.patience needs validation data. Set data.val.")
    shape = StepShape(settings.data.batch_size, training.gradient_accumulation, len(plan.devices), plan.own_devices())
    return machine, recipe, recipe.feed(shape)


def _read_recipe(settings: Settings, task: Task | None, transform: Transform | None, date: datetime.date) -> Recipe:
    if transform and (task is not None or settings.model.mode == "tabular"):
        raise UserError("transform is for a language model's records. Give a Task its own augment instead.")
    if task is not None:
        return CustomRecipe(settings, task, is_tabular=False)
    if settings.model.mode == "tabular":
        return CustomRecipe(settings, tabular_task(settings), is_tabular=True)
    return LanguageRecipe(settings, transform, date)


def count_steps(training: TrainingSettings, feed: BatchSource, progress: Progress) -> int:
    if training.max_steps and not training.epochs:
        return training.max_steps
    by_epochs = progress.step + feed.steps_until(training.epochs or 1, progress.cursor)
    return min(by_epochs, training.max_steps or by_epochs)


def _most_checkpoints(training: TrainingSettings, total_steps: int) -> int:
    """The newest, the best and the k-th ones. Saves by time are not foreseen."""
    saves = 1 + (total_steps - 1) // (training.save_interval or total_steps)
    lasting = total_steps // training.keep_interval if training.keep_interval else 0
    return lasting + min(saves, training.max_checkpoints + 1 if training.max_checkpoints else saves) - 1


def require_trackers(settings: Settings) -> None:
    registry_path()  # refuses a URL
    if settings.tracking.wandb_project and importlib.util.find_spec("wandb") is None:
        raise UserError(f"tracking.wandb_project needs the extra wandb. {how_to_install('wandb')}")


def make_routine(
    settings: Settings, directory: RunDirectory, hooks: Sequence[Hook], trackers: Sequence[Tracker], owns_loop: bool
) -> Routine:
    """`owns_loop` is false when the caller gets each step's report, and may do anything before the next."""
    training, spikes = settings.training, SpikeGuard(settings.guards.spike_factor)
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
    trackers = [*default_trackers(settings, directory), *trackers] if processes.is_primary() else []
    return Routine(
        Listeners([*own, *hooks], trackers),
        Rollbacks(settings.guards.max_rollbacks, settings.optimizer.lr, spikes, non_finite),
        Profile(training.profile_interval, directory.path / "profile"),
        training.patience,
        runs_ahead=owns_loop and not hooks,
    )


def default_trackers(settings: Settings, directory: RunDirectory) -> list[Tracker]:
    interval, tracking = settings.training.log_interval, settings.tracking
    slow: list[SlowTracker] = [StateFile(directory.path), RunStore(directory.path, interval), Registry(directory.path)]
    if tracking.tensorboard:
        slow.append(TensorBoard(directory.path / "tensorboard", interval))
    # A thread each, so that a service that hangs cannot stop the heartbeat.
    remote = [Background([WeightsAndBiases(directory.path, interval)])] if tracking.wandb_project else []
    return [TrainingLog(directory.log, interval), ConsoleProgress(interval), Background(slow), *remote]
