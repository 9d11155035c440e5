"""The hooks and trackers that a config asks for."""

import importlib.util
from collections.abc import Sequence

from jtrain.config.schema import Settings
from jtrain.errors import UserError, how_to_install
from jtrain.events import Action, Hook, Tracker
from jtrain.hooks.cadence import every, save_after
from jtrain.hooks.divergence import EndWhenNotFinite, SpikeGuard
from jtrain.hooks.noise_scale import NoiseScale
from jtrain.parallel import processes
from jtrain.trackers.background import Background, SlowTracker
from jtrain.trackers.console import ConsoleProgress
from jtrain.trackers.dashboards import TensorBoard, WeightsAndBiases
from jtrain.trackers.log import TrainingLog
from jtrain.trackers.state_file import StateFile
from jtrain.trackers.store import Registry, RunStore, registry_path
from jtrain.train.listeners import Listeners
from jtrain.train.loop import Routine
from jtrain.train.profile import Profile
from jtrain.train.rollback import Rollbacks
from jtrain.train.run_directory import RunDirectory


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
