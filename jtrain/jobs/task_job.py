"""A user's loss over micro-batches.

It is written for the whole micro-batch, and the compiler spreads it over the devices. So batch statistics and dropout
masks are the same on any number of them, and a short batch is really short rather than padded.

Training a `Task`.
"""

import functools
from collections.abc import Callable, Collection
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
from jtrain.data.batches import BatchSource, EachOnce, EpochBatches, StepShape
from jtrain.errors import UserError
from jtrain.hf import safetensors as tensors
from jtrain.hf.load import on_host
from jtrain.jobs.language_step import compiler_options, make_schedule, make_updater
from jtrain.jobs.recipe import Fingerprints, Prepared, resolved_config
from jtrain.jobs.task import ExampleBatch, Examples, ModelParts, Task
from jtrain.models.spec import count, size_in_bytes
from jtrain.parallel import processes
from jtrain.parallel.layout import Machine, Role, ShardingPlan, put
from jtrain.parameters import Weights
from jtrain.run.arrays import by_path
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.directory import RunDirectory
from jtrain.run.model_folders import stamped_folder
from jtrain.train.job import Job
from jtrain.train.metrics import Evaluation
from jtrain.train.optimizer import make_optimizer
from jtrain.train.step import Outcome, TrainState
from jtrain.train.validation import validation_feed

Means = tuple[Array, dict[str, Array]]


class CustomSteps:
    def __init__(self, parts: ModelParts, plan: ShardingPlan, batch_size: int, seed: int) -> None:
        self._parts, self._plan, self._batch_size, self._seed = parts, plan, batch_size, seed

    def differentiate(self, loss: Callable, state: TrainState, scale: Array, batch: ExampleBatch, rows: int) -> Outcome:
        """`rows` is static: the number of real ones in the step."""

        def add(carry: tuple[Weights, Weights], micro: ExampleBatch, size: int) -> tuple[tuple[Weights, Weights], Any]:
            def scaled(weights: Weights) -> tuple[Array, Any]:
                means, model = self._call(loss, weights | carry[1], micro, size, training=True)
                means = jax.tree.map(lambda mean: mean * (size / rows), means)
                return means[0] * scale, (means, self._parts.variables_of(model))

            whole = jax.lax.with_sharding_constraint(state.weights, self._plan.replicated)
            gradient, (means, variables) = jax.grad(scaled, has_aux=True)(whole)
            sums = self._keep(optax.tree.add(carry[0], gradient), Role.ACCUMULATOR)
            return (sums, optax.tree.cast_like(variables, carry[1])), means

        full, rest = divmod(rows, self._batch_size)
        carry, shares = (optax.tree.zeros_like(state.weights), state.variables), []
        if full:
            micros = jax.tree.map(lambda x: x[:full], batch)
            carry, means = jax.lax.scan(lambda carry, micro: add(carry, micro, self._batch_size), carry, micros)
            shares.append(jax.tree.map(jnp.sum, means))
        if rest:
            carry, means = add(carry, jax.tree.map(lambda x: x[full], batch), rest)
            shares.append(means)
        mean_loss, scalars = jax.tree.map(lambda *parts: sum(parts), *shares)
        return Outcome(mean_loss, jnp.int32(rows), self._keep(carry[0], Role.OPTIMIZER), carry[1], scalars)

    def evaluate(self, function: Callable, arrays: Weights, batch: ExampleBatch, rows: int) -> Means:
        whole = jax.lax.with_sharding_constraint(arrays, self._plan.replicated)
        return self._call(function, whole, jax.tree.map(lambda x: x[0], batch), rows, training=False)[0]

    def _keep(self, gradient: Weights, role: Role) -> Weights:
        return jax.lax.with_sharding_constraint(gradient, self._plan.shardings(gradient, role))

    def _call(
        self, function: Callable, arrays: Weights, micro: ExampleBatch, size: int, training: bool
    ) -> tuple[Means, Any]:
        key = jax.random.fold_in(jax.random.key(self._seed), micro.serials[0])
        model = self._parts.model(arrays, key, training=training)
        result = function(model, jax.tree.map(lambda x: x[:size], micro.examples))
        loss, scalars = result if isinstance(result, tuple) else (result, {})
        if isinstance(loss, dict) or any(jnp.ndim(value) for value in (loss, *scalars.values())):
            raise UserError("A task's loss must return the mean over the batch, or that and a dict of single numbers.")
        return jax.tree.map(lambda mean: jnp.asarray(mean, jnp.float32), (loss, dict(scalars))), model


_LANGUAGE_KEYS = (
    "model.",
    "data.",
    "lora.",
    "kernels.",
    "memory.",
    "tracking.sample_",
    "training.z_loss",
    "training.curriculum",
)
_OPTIMIZER_KEYS = ("optimizer.", "training.lr_scheduler", "training.warmup_steps")
_TABULAR_KEYS = (
    *("model.mode", "model.architecture.hidden_size", "model.architecture.num_hidden_layers"),
    *("data.train", "data.val", "data.input_column", "data.output_column"),
    *("data.val_fraction", "data.encoding", "data.skip_bad_records"),
)


class CustomRecipe:
    def __init__(self, settings: Settings, task: Task, *, is_tabular: bool) -> None:
        self.settings, self._task, self._parts = settings, task, ModelParts(task.model)
        self._name = "tabular MLP" if is_tabular else type(task.model).__name__
        _warn_of_idle_keys(settings, task, is_tabular)
        self.rows = Examples(task.train, "train", task.augment, settings.training.seed)
        self._val = None if task.val is None else Examples(task.val, "val")
        self.fingerprints = Fingerprints(None, self.rows.fingerprint(), self._val.fingerprint() if self._val else None)
        self.resolved = resolved_config(settings)

    def feed(self, shape: StepShape) -> BatchSource:
        training = self.settings.training
        return EpochBatches(self.rows, EachOnce(len(self.rows), training.seed if training.shuffle else None), shape)

    def identity(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        own, parts = self._task.optimizer, self._parts
        moments = (
            sorted(by_path(jax.eval_shape(own.init, parts.weights))) if own else self.settings.optimizer.kind_of_state
        )
        return {
            "shapes": {name: x.shape for name, x in (parts.weights | parts.variables).items()},
            "moments": moments,
            "order": [],
        }

    def prepare(
        self, machine: Machine, feed: BatchSource, total_steps: int, directory: RunDirectory, identity: dict[str, Any]
    ) -> Prepared:
        settings, task, parts, plan = self.settings, self._task, self._parts, machine.plan
        if task.optimizer:
            schedule, links = None, [("own", task.optimizer)]
        else:
            schedule = make_schedule(settings, total_steps)
            decayed = {name: not name.endswith(("bias", "scale")) for name in parts.weights}
            links = make_optimizer(settings.optimizer, schedule, decayed)
        updater = make_updater(settings, links, schedule, plan, settings.training.mixed_precision == "fp16")
        shapes = updater.shapes(parts.weights, parts.variables)
        steps = CustomSteps(parts, plan, settings.data.batch_size, settings.training.seed)
        options = {"static_argnums": 2, "compiler_options": compiler_options(settings, machine)}
        step = updater.jit_step(functools.partial(steps.differentiate, task.loss), shapes, **options)

        def first_state() -> TrainState:
            pairs = (parts.weights, shapes.weights), (parts.variables, shapes.variables)
            return updater.first_state(
                *jax.tree.map(lambda x, to: put(np.array(x), to.sharding), *zip(*pairs, strict=True))
            )

        validate = self.validator(machine)
        job = Job(
            feed,
            total_steps,
            first_state,
            step=lambda state, data: step(state, plan.put_batch(data.batch), data.work.tokens),
            validate=(lambda state: validate(state.weights | state.variables)) if validate else None,
        )
        optimizer = "the task's own" if task.optimizer else settings.optimizer.name
        messages.print_table(
            {
                "Model": f"{self._name}, {count(parts.weights):,} parameters",
                "Data": f"{len(self.rows):,} rows" + (f", and {len(self._val):,} for validation" if self._val else ""),
                "Steps": f"{total_steps:,} of {feed.sequences_per_step} rows; optimiser: {optimizer}",
                "Devices": f"{len(plan.devices)} x {machine.target.kind}, ZeRO stage {plan.stage}",
                "Output": settings.training.output_dir,
            }
        )
        facts = {"model_name": self._name, "optimizer_name": optimizer, "num_params": count(parts.weights)}
        exporter = _Exporter(size_in_bytes(shapes[:2]))
        return Prepared(job, shapes, exporter, facts | {"kernels": {}, "precision": None})

    def validator(self, machine: Machine) -> Callable[[Weights], Evaluation] | None:
        if (rows := self._val) is None:
            return None
        plan = machine.plan
        feed = validation_feed(rows, plan, self.settings.data.batch_size)
        steps, function = (
            CustomSteps(self._parts, plan, feed.sequences_per_step, 0),
            self._task.evaluate or self._task.loss,
        )
        eval_step = jax.jit(
            functools.partial(steps.evaluate, function),
            static_argnums=2,
            out_shardings=plan.replicated,
            compiler_options=compiler_options(self.settings, machine),
        )

        def validate(arrays: Weights) -> Evaluation:
            shares = []
            for data in feed.one_epoch():
                means = jax.device_get(eval_step(arrays, plan.put_batch(data.batch), data.work.tokens))
                shares.append(jax.tree.map(lambda mean, n=data.work.tokens: float(mean) * n / len(rows), means))
            loss, scalars = jax.tree.map(lambda *parts: sum(parts), *shares)
            return Evaluation(loss, len(rows), None, scalars)

        return validate

    def evaluate(self, checkpoint: Checkpoint | None) -> Evaluation | None:
        machine, parts = Machine.local(), self._parts
        plan = machine.plan
        arrays = {"weights": parts.weights, "variables": parts.variables}
        arrays = checkpoint.restore(plan.placed(arrays)) if checkpoint else jax.device_put(arrays, plan.replicated)
        validate = self.validator(machine)
        return validate(arrays["weights"] | arrays["variables"]) if validate else None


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


@dataclass(frozen=True)
class _Exporter:
    size_in_bytes: int

    def prepare(self, assets_in_use: Collection[str | None] | None) -> None:
        """The model's definition is the user's code, so there are no assets."""

    def write(self, destination: Path, state: TrainState, facts: dict[str, Any]) -> None:
        arrays = {name: on_host(x) for name, x in sorted((state.weights | state.variables).items())}
        if processes.is_primary():
            with stamped_folder(destination, **facts) as folder:
                tensors.write_sharded(folder, arrays.items())

    def named(self, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return weights
