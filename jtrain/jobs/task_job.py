"""Training a `Task`.

Its loss is written for the whole micro-batch, and the compiler spreads it over the devices. So batch statistics and
dropout masks are the same on any number of them, and a short batch is really short rather than padded.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jtrain import messages
from jtrain.config.keys import changed_keys
from jtrain.config.schema import Settings
from jtrain.data.batches import EachOnce, EpochBatches, StepData
from jtrain.errors import UserError
from jtrain.hf import safetensors as tensors
from jtrain.hf.load import file_tensors
from jtrain.jobs.task import ExampleBatch, Examples, ModelParts, Task
from jtrain.parallel import processes
from jtrain.parallel.layout import Layout, Role, put
from jtrain.parameters import Weights, count, size_in_bytes
from jtrain.run.arrays import by_path
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.directory import RunDirectory
from jtrain.run.model_folders import writing_folder
from jtrain.train.guards import Guards
from jtrain.train.job import Fingerprints, Job, StepResult, compiler_options
from jtrain.train.metrics import Evaluation
from jtrain.train.optimizer import Optimizer, Schedule, make_chain
from jtrain.train.step import LossAndGradient, TrainState, TrainStep
from jtrain.train.validation import validation_batches

Means = tuple[Array, dict[str, Array]]

_LANGUAGE_KEYS = (
    "model.",
    "data.",
    "lora.",
    "kernels.",
    "memory.",
    "tracking.sample_",
    "generation.",
    "evaluation.",
    "training.z_loss",
    "training.curriculum",
)
_OPTIMIZER_KEYS = ("optimizer.", "training.lr_scheduler", "training.warmup_steps")
_TABULAR_KEYS = (
    *("model.mode", "model.architecture.hidden_size", "model.architecture.num_hidden_layers"),
    *("data.train", "data.val", "data.input_column", "data.output_column"),
    *("data.val_fraction", "data.encoding", "data.skip_bad_records"),
)


@dataclass(frozen=True, eq=False, kw_only=True)
class TaskStep(TrainStep):
    parts: ModelParts
    loss: Callable
    batch_size: int
    seed: int

    def differentiate(self, state: TrainState, scale: Array, batch: ExampleBatch, examples: int) -> LossAndGradient:
        """`examples` is static: the number of real ones in the step."""

        def add(carry: tuple[Weights, Weights], micro: ExampleBatch, size: int) -> tuple[tuple[Weights, Weights], Any]:
            def scaled(weights: Weights) -> tuple[Array, Any]:
                means, model = _call(self.loss, self.parts, weights | carry[1], micro, size, self.seed, training=True)
                means = jax.tree.map(lambda mean: mean * (size / examples), means)
                return means[0] * scale, (means, self.parts.variables_of(model))

            whole = jax.lax.with_sharding_constraint(state.weights, self.layout.replicated)
            gradient, (means, variables) = jax.grad(scaled, has_aux=True)(whole)
            sums = self._keep(optax.tree.add(carry[0], gradient), Role.ACCUMULATOR)
            return (sums, optax.tree.cast_like(variables, carry[1])), means

        full, rest = divmod(examples, self.batch_size)
        carry, shares = (optax.tree.zeros_like(state.weights), state.variables), []
        if full:
            micros = jax.tree.map(lambda x: x[:full], batch)
            carry, means = jax.lax.scan(lambda carry, micro: add(carry, micro, self.batch_size), carry, micros)
            shares.append(jax.tree.map(jnp.sum, means))
        if rest:
            carry, means = add(carry, jax.tree.map(lambda x: x[full], batch), rest)
            shares.append(means)
        mean_loss, scalars = jax.tree.map(lambda *parts: sum(parts), *shares)
        gradient = self._keep(carry[0], Role.OPTIMIZER)
        return LossAndGradient(mean_loss, jnp.int32(examples), gradient, carry[1], scalars)

    def _keep(self, gradient: Weights, role: Role) -> Weights:
        return jax.lax.with_sharding_constraint(gradient, self.layout.shardings(gradient, role))


def _call(
    function: Callable, parts: ModelParts, arrays: Weights, micro: ExampleBatch, size: int, seed: int, training: bool
) -> tuple[Means, Any]:
    """The user's `function` on the first `size` examples of a micro-batch, and the model as it has left it."""
    model = parts.model(arrays, jax.random.fold_in(jax.random.key(seed), micro.serials[0]), training=training)
    result = function(model, jax.tree.map(lambda x: x[:size], micro.examples))
    loss, scalars = result if isinstance(result, tuple) else (result, {})
    if isinstance(loss, dict) or any(jnp.ndim(value) for value in (loss, *scalars.values())):
        raise UserError("A task's loss must return the mean over the batch, or that and a dict of single numbers.")
    return jax.tree.map(lambda mean: jnp.asarray(mean, jnp.float32), (loss, dict(scalars))), model


class TaskJob(Job):
    steps_in_thread = False  # a user's code is traced in the user's thread, under the JAX settings of that thread

    def __init__(self, settings: Settings, devices: Layout, task: Task, *, is_tabular: bool) -> None:
        super().__init__(settings, devices)
        self._task, self._parts, training = task, ModelParts(task.model), settings.training
        self._name = "tabular MLP" if is_tabular else type(task.model).__name__
        _warn_of_idle_keys(settings, task, is_tabular)
        self._train = train = Examples(task.train, "train", task.augment, training.seed)
        self._val = None if task.val is None else Examples(task.val, "val")
        self.fingerprints = Fingerprints(None, train.fingerprint(), self._val.fingerprint() if self._val else None)
        order = EachOnce(len(train), training.seed if training.shuffle else None)
        self.batches, self.parameters = EpochBatches(train, order, self._step_shape), self._parts.parameters
        self._layout = devices.sharded(settings.sharding, self.parameters)
        self._options: dict[str, Any] = {"static_argnums": 2, "compiler_options": compiler_options(settings, devices)}
        self._eval_step = jax.jit(self._validate_batch, out_shardings=self._layout.replicated, **self._options)

    def _own_identity(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        moments: Any = self.settings.optimizer.kind_of_state
        if self._task.optimizer:
            moments = sorted(by_path(jax.eval_shape(self._task.optimizer.init, self._parts.weights)))
        return {"shapes": {name: x.shape for name, x in self.parameters.items()}, "moments": moments, "order": []}

    def _compile(self, directory: RunDirectory, identity: dict[str, Any]) -> dict[str, Any]:
        settings, task, parts, layout = self.settings, self._task, self._parts, self._layout
        if task.optimizer:
            optimizer, optimizer_name = Optimizer.of_user(task.optimizer), "the task's own"
        else:
            schedule = Schedule.of(settings.training, settings.optimizer.lr, self.total_steps)
            chain = make_chain(
                settings.optimizer, schedule, {name: self.parameters[name] for name in parts.weights}, layout
            )
            optimizer, optimizer_name = Optimizer(chain, schedule), settings.optimizer.name
        self.step = TaskStep(
            layout=layout,
            weights=parts.weights,
            variables=parts.variables,
            optimizer=optimizer,
            guards=Guards.of(settings.guards),
            grad_clip=settings.training.grad_clip,
            scales_loss=settings.training.mixed_precision == "fp16",
            parts=parts,
            loss=task.loss,
            batch_size=settings.data.batch_size,
            seed=settings.training.seed,
        )
        self._jitted_step = self.step.jit(**self._options)
        self.export_bytes = size_in_bytes((parts.weights, parts.variables))
        validation = f", and {len(self._val):,} for validation" if self._val else ""
        messages.print_table(
            {
                "Model": f"{self._name}, {count(parts.weights):,} parameters",
                "Data": f"{len(self._train):,} examples{validation}",
                "Steps": f"{self.total_steps:,} of {self.batches.sequences_per_step} examples; "
                f"optimiser: {optimizer_name}",
                "Devices": f"{len(layout.devices)} x {layout.hardware.kind}, ZeRO stage {layout.stage}",
                "Output": settings.training.output_dir,
            }
        )
        facts = {"model_name": self._name, "optimizer_name": optimizer_name, "num_params": count(parts.weights)}
        return facts | {"kernels": {}, "precision": None}

    def _first_state(self) -> TrainState:
        arrays, shapes = (self._parts.weights, self._parts.variables), self.step.state[:2]
        return self.step.first_state(*jax.tree.map(lambda x, like: put(np.array(x), like.sharding), arrays, shapes))

    def _run_step(self, state: TrainState, data: StepData) -> StepResult:
        return self._jitted_step(state, self._layout.put_batch(data.batch), data.work.tokens)

    def validate(self, state: TrainState) -> Evaluation:
        return self._validate(state.weights | state.variables)

    def evaluate(self, checkpoint: Checkpoint | None) -> Evaluation:
        """Validates a checkpoint, or else the model as it was given, without compiling a step."""
        layout, arrays = self._layout, {"weights": self._parts.weights, "variables": self._parts.variables}
        arrays = (
            checkpoint.restore(layout.placed(arrays, None)) if checkpoint else jax.device_put(arrays, layout.replicated)
        )
        return self._validate(arrays["weights"] | arrays["variables"])

    def _validate(self, arrays: Weights) -> Evaluation:
        assert self._val is not None
        shares, total = [], len(self._val)
        for data in validation_batches(self._val, self._layout, self.settings.data.batch_size).one_epoch():
            means = jax.device_get(self._eval_step(arrays, self._layout.put_batch(data.batch), data.work.tokens))
            shares.append(jax.tree.map(lambda mean, n=data.work.tokens: float(mean) * n / total, means))
        loss, scalars = jax.tree.map(lambda *parts: sum(parts), *shares)
        return Evaluation(loss, total, None, scalars)

    def _validate_batch(self, arrays: Weights, batch: ExampleBatch, examples: int) -> Means:
        whole = jax.lax.with_sharding_constraint(arrays, self._layout.replicated)
        function, micro = self._task.evaluate or self._task.loss, jax.tree.map(lambda x: x[0], batch)
        return _call(function, self._parts, whole, micro, examples, seed=0, training=False)[0]

    def export(self, destination: Path, state: TrainState, facts: dict[str, Any]) -> None:
        named = list(file_tensors(state.weights | state.variables, self.parameters))
        if processes.is_primary():
            with writing_folder(destination, **facts) as folder:
                tensors.write_sharded(folder, named)


def _warn_of_idle_keys(settings: Settings, task: Task, is_tabular: bool) -> None:
    prefixes = (*_LANGUAGE_KEYS, *(_OPTIMIZER_KEYS if task.optimizer else ()))
    used = ("data.batch_size", *(_TABULAR_KEYS if is_tabular else ()))
    idle = [name for name in changed_keys(settings) if name.startswith(prefixes) and name not in used]
    if settings.training.mixed_precision in ("bf16", "fp8"):  # the model chooses its own types
        idle.append("training.mixed_precision")
    if idle:
        messages.warn(
            f"These keys have no effect on {'a tabular model' if is_tabular else 'this task'}: {', '.join(idle)}."
        )
