"""What the trainer knows of what it trains: a language model, or a model of the user's own."""

import abc
import contextlib
import importlib.metadata
import json
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jtrain
from jtrain.config.schema import Settings
from jtrain.data.batches import BatchSource, StepData, StepShape
from jtrain.data.packing import Work
from jtrain.errors import UserError
from jtrain.events import Event
from jtrain.parallel.devices import overlap_options
from jtrain.parallel.layout import Layout, put
from jtrain.parameters import Parameters
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.directory import RunDirectory
from jtrain.run.resume import Progress, resolved_config
from jtrain.stored import from_stored, to_stored
from jtrain.train.metrics import Evaluation, Scored
from jtrain.train.step import Metrics, TrainState, TrainStep

StepResult = tuple[TrainState, Metrics]

_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "tokenizers")
# No atomic sums, and no kernels chosen by timing. Untimed, XLA would give no matmul to cuBLAS unless told to.
_DETERMINISTIC = {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Fingerprints(NamedTuple):
    model_weights: str | None
    training_data: str
    validation_data: str | None
    reference_weights: str | None = None


class Sampled(NamedTuple):
    """A step's data once the model has had its say in it."""

    data: StepData
    scalars: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """From the step's own to those that are logged."""
    events: Sequence[Event] = ()


class Job(abc.ABC):
    """Making one checks its inputs, and compiles and writes nothing. After `compile`, it can take steps."""

    fingerprints: Fingerprints
    batches: BatchSource
    loss_is_cross_entropy = False
    """Whether the loss has a perplexity."""
    scorers: Mapping[str, str | None] = {}
    """The version of each, by name."""
    scoring: str | None = None
    """The fingerprint of what the metrics are taken on."""
    best_by = "loss"
    steps_in_thread = True
    """On a GPU, the call of a step returns only after its last loop of unknown length, which is near its end."""

    # Set by `compile`.
    step: TrainStep
    total_steps: int
    parameters: Parameters
    """Of the state's weights and variables."""
    facts: dict[str, Any]
    """For the `config` event."""
    export_bytes: int

    def __init__(self, settings: Settings, devices: Layout) -> None:
        self.settings, self.devices, self.resolved = settings, devices, resolved_config(settings)
        batch = settings.data.batch_size, settings.training.gradient_accumulation
        self._step_shape = StepShape(*batch, devices.data_size, devices.own_devices())

    @property
    def has_validation(self) -> bool:
        return self.fingerprints.validation_data is not None

    def identity(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """What a checkpoint's arrays and cursor mean. It is stored with them, and a resume compares it."""
        training, own = self.settings.training, self._own_identity(checkpoint)
        common = {
            "base": self.fingerprints.model_weights,
            "data": self.fingerprints.training_data,
            "order": [*own["order"], training.shuffle, training.seed if training.shuffle else None],
            "rows": self.batches.epoch_length,
        }
        return json.loads(json.dumps(own | common))

    def compile(self, total_steps: int, directory: RunDirectory, identity: dict[str, Any]) -> None:
        self.total_steps = total_steps
        self.facts = self._compile(directory, identity) | {
            "total_steps": total_steps,
            "steps_per_epoch": self.batches.steps_per_epoch,
            "devices": [device.device_kind for device in self.devices.devices],
            "versions": versions(),
        }

    def state_at(self, checkpoint: Checkpoint | None) -> TrainState:
        if checkpoint is None:
            return self._first_state()
        # Not every checkpoint holds the factor, and the trainer sets it before a step.
        shapes = self.step.state
        state = from_stored(TrainState, checkpoint.restore(to_stored(shapes._replace(rate_factor=None))))  # type: ignore[arg-type]
        return state._replace(rate_factor=put(np.float32(1), shapes.rate_factor.sharding))

    def sample(self, state: TrainState, data: StepData, progress: Progress) -> Sampled:
        """For an objective that samples: turns a batch of prompts into one to train on."""
        raise NotImplementedError

    def start_step(self, state: TrainState, data: StepData) -> Callable[[], StepResult]:
        """Gives the device a step, which takes over `state`. The result waits for it, and repeats it on overflow."""

        def finish(state: TrainState, metrics: Metrics) -> StepResult:
            metrics = jax.device_get(metrics)
            return finish(*self._run_step(state, data)) if metrics.retry else (state, metrics)

        if self.steps_in_thread:
            return _in_thread(lambda: finish(*self._run_step(state, data))).result
        dispatched = self._run_step(state, data)
        return lambda: finish(*dispatched)

    @abc.abstractmethod
    def _own_identity(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """At least the arrays' `shapes`, the optimiser's kind as `moments`, and what decides the data's `order`."""

    @abc.abstractmethod
    def _compile(self, directory: RunDirectory, identity: dict[str, Any]) -> dict[str, Any]:
        """Makes the step, and describes the run: to the user, and in the facts that it returns."""

    @abc.abstractmethod
    def _first_state(self) -> TrainState: ...

    @abc.abstractmethod
    def _run_step(self, state: TrainState, data: StepData) -> StepResult: ...

    @abc.abstractmethod
    def validate(self, state: TrainState) -> Evaluation: ...

    @abc.abstractmethod
    def export(self, destination: Path, state: TrainState, facts: dict[str, Any]) -> None:
        """Writes a model folder. Every process calls it."""

    def write_assets(self, in_use: Collection[str | None] | None) -> str | None:
        """Stores what the weights need to be a model, and returns its version. One process calls it."""
        return None

    def samples(self, state: TrainState) -> Iterator[tuple[str, str]]:
        """The sample prompts, each with its answer."""
        return iter(())

    def score(self, state: TrainState) -> Scored | None:
        """None without metrics, or if the model can give no answers."""
        return None

    def score_again(self, answers: list[list], names: Collection[str]) -> Scored:
        """What these scorers make of an earlier `Scored`'s answers."""
        raise NotImplementedError

    def generate(self, state: TrainState, prompts: Any, options: dict[str, Any]) -> Any:
        raise UserError("Only a language model can generate text.")

    def mfu(self, work: Work, targets: int, seconds: float) -> float | None:
        return None

    def explaining_memory(self) -> contextlib.AbstractContextManager:
        """Turns running out of memory into advice."""
        return contextlib.nullcontext()

    def try_largest_step(self, state: TrainState, data: StepData) -> TrainState:
        """If later steps may need more memory than that of `data`, runs such a one now, and learns nothing from it."""
        return state

    def relative_cost(self, steps: range) -> float:
        """Of the mean one of these steps, which are numbered from 0, in any unit."""
        return 1.0

    def shrink_step(self, error: Exception) -> bool:
        """Given the error of a step, changes to one that needs less memory, if that could help."""
        return False


def compiler_options(settings: Settings, layout: Layout) -> dict[str, Any]:
    """For all that a job compiles: its step, validation and samples."""
    if not layout.hardware.is_gpu:
        return {}
    options = _DETERMINISTIC if settings.training.deterministic else {}
    return options | (overlap_options() if len(layout.devices) > 1 else {})


def versions() -> dict[str, str]:
    return {"jtrain": jtrain.__version__} | {name: importlib.metadata.version(name) for name in _LIBRARIES}


def _in_thread(function: Callable[[], StepResult]) -> Future[StepResult]:
    """Unlike an executor's, this thread does not keep a process alive whose collectives wait for one that died."""
    future: Future[StepResult] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="step", daemon=True).start()
    return future
