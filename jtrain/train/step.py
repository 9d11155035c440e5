"""The training step and the validation step, for any task."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jtrain.models.blueprint import Weights
from jtrain.optim.optimizer import updates_applied
from jtrain.parallel.plan import ShardingPlan


class Task(Protocol):
    """Single-device code for one micro-batch. Both methods return the loss summed over its targets."""

    def loss(self, trainable: Weights, frozen: Weights, batch: Any) -> Array: ...

    def add_gradient(self, trainable: Weights, frozen: Weights, batch: Any, scale: Array, sums: Weights) -> Array:
        """Adds `scale` times the gradient to `sums`, which has a `jax.Ref` for each trainable array."""
        ...


class TrainState(NamedTuple):
    """What a step changes and a checkpoint holds. Frozen weights travel beside it."""

    weights: Weights
    optimizer: Any


class Metrics(NamedTuple):
    loss: Array
    grad_norm: Array
    lr: Array
    applied: Array


def make_train_step(
    task: Task, optimizer: optax.GradientTransformation, schedule: optax.Schedule, plan: ShardingPlan
) -> Any:
    def accumulate(shared: tuple[Weights, Weights, Array, Array], batch: Any) -> tuple[Array, Weights]:
        trainable, frozen, micro_steps, scale = shared
        sums = {name: jax.new_ref(jnp.zeros_like(array)) for name, array in trainable.items()}

        def add_micro_step(index: Any, loss: Array) -> Array:
            return loss + task.add_gradient(trainable, frozen, jax.tree.map(lambda x: x[index], batch), scale, sums)

        loss = jnp.zeros((), jnp.float32)
        if len(jax.tree.leaves(batch)[0]) == 1:
            loss = add_micro_step(0, loss)
        else:
            loss = jax.lax.fori_loop(0, micro_steps, add_micro_step, loss)
        return loss, {name: jax.freeze(ref) for name, ref in sums.items()}

    def train_step(
        state: TrainState, frozen: Weights, batch: Any, micro_steps: Array, targets: Array
    ) -> tuple[TrainState, Metrics]:
        # One divisor for the whole step, so that every target weighs the same however the rows are dealt out.
        scale = 1 / jnp.maximum(targets, 1)
        loss, gradient = plan.sum_over_rows(accumulate)((state.weights, frozen, micro_steps, scale), batch)
        updates, optimizer_state = optimizer.update(gradient, state.optimizer, state.weights)
        updated = TrainState(optax.apply_updates(state.weights, updates), optimizer_state)

        norm = optax.tree.norm(gradient)
        applied = jnp.isfinite(loss) & jnp.isfinite(norm)
        metrics = Metrics(loss * scale, norm, schedule(updates_applied(state.optimizer)), applied)
        return jax.tree.map(lambda new, old: jnp.where(applied, new, old), updated, state), metrics

    shared = plan.replicated
    return jax.jit(
        train_step, donate_argnums=0, in_shardings=(shared, shared, plan.rows, shared, shared), out_shardings=shared
    )


def make_eval_step(task: Task, plan: ShardingPlan) -> Any:
    def loss(weights: tuple[Weights, Weights], batch: Any) -> Array:
        return task.loss(*weights, jax.tree.map(lambda x: x[0], batch))

    def eval_step(trainable: Weights, frozen: Weights, batch: Any) -> Array:
        return plan.sum_over_rows(loss)((trainable, frozen), batch)

    return jax.jit(eval_step, in_shardings=(plan.replicated, plan.replicated, plan.rows))
