"""The training step and the validation step, for any task."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.sharding import PartitionSpec as P

from jtrain.nn.names import Weights
from jtrain.optim.loss_scale import LossScale
from jtrain.optim.optimizer import updates_applied
from jtrain.parallel.plan import Role, ShardingPlan
from jtrain.parallel.zero import Accumulator, deferred, sum_over_devices, write_back


class Task(Protocol):
    """Single-device code, which calls `zero.fetch` on weights before it uses them. Losses are sums over targets."""

    @property
    def dtype(self) -> jnp.dtype: ...

    def count_targets(self, batch: Any) -> Array: ...

    def loss(self, weights: Weights, batch: Any) -> Array: ...

    def add_gradient(self, accumulator: Accumulator, batch: Any, scale: Array) -> Array:
        """Adds `scale` times the gradient of one micro-batch, and returns its loss."""
        ...


class TrainState(NamedTuple):
    """What a step changes and a checkpoint holds. Frozen weights travel beside it."""

    weights: Weights
    optimizer: Any
    loss_scale: LossScale
    """Used under fp16. It is always there, so that a run can change its precision."""


class Metrics(NamedTuple):
    loss: Array
    targets: Array
    grad_norm: Array
    lr: Array
    applied: Array
    retry: Array
    """The gradient overflowed fp16, and the same batch should be given again."""


def make_train_step(
    task: Task,
    optimizer: optax.GradientTransformation,
    schedule: optax.Schedule,
    plan: ShardingPlan,
    shapes: TrainState,
) -> Any:
    scales_loss = task.dtype == jnp.float16

    def mean_gradient(trainable: Weights, frozen: Weights, batch: Any, micro_steps: Array, factor: Array) -> Any:
        whole_shapes = trainable | frozen

        def accumulate(trainable: Weights, frozen: Weights, batch: Any, micro_steps: Array, factor: Array) -> Any:
            # One divisor for the whole step, so that every target weighs the same however the rows are dealt out.
            targets = sum_over_devices(task.count_targets(batch))
            share = 1 / jnp.maximum(targets, 1)
            accumulator = Accumulator(plan, whole_shapes, trainable, frozen)

            def add_micro_step(index: Any, loss: Array) -> Array:
                return loss + task.add_gradient(accumulator, jax.tree.map(lambda x: x[index], batch), share * factor)

            loss = jnp.zeros((), jnp.float32)
            if len(jax.tree.leaves(batch)[0]) == 1:
                loss = add_micro_step(0, loss)
            else:
                loss = jax.lax.fori_loop(0, micro_steps, add_micro_step, loss)
            return sum_over_devices(loss) * share, targets, accumulator.total()

        in_specs = (*plan.specs((trainable, frozen), Role.WEIGHT), plan.rows.spec, P(), P())
        out_specs = (P(), P(), plan.specs(trainable, Role.OPTIMIZER))
        return plan.per_device(accumulate, in_specs, out_specs)(trainable, frozen, batch, micro_steps, factor)

    def train_step(state: TrainState, frozen: Weights, batch: Any, micro_steps: Array) -> tuple[TrainState, Metrics]:
        factor = state.loss_scale.factor if scales_loss else jnp.float32(1)
        loss, targets, gradient = mean_gradient(state.weights, frozen, batch, micro_steps, factor)
        gradient = jax.tree.map(lambda x: x / factor, gradient)
        norm = optax.tree.norm(gradient)
        applied = jnp.isfinite(loss) & jnp.isfinite(norm)

        # From stage 1 on, each device updates only its own share.
        weights = jax.lax.with_sharding_constraint(state.weights, plan.shardings(state.weights, Role.OPTIMIZER))
        updates, optimizer_state = optimizer.update(gradient, state.optimizer, weights)
        old, new = (weights, state.optimizer), (optax.apply_updates(weights, updates), optimizer_state)
        weights, optimizer_state = jax.tree.map(lambda new, old: jnp.where(applied, new, old), new, old)
        weights = write_back(plan, state.weights, weights)

        loss_scale, retry = state.loss_scale, jnp.bool_(False)
        if scales_loss:
            loss_scale, retry = loss_scale.after(jnp.isfinite(loss), jnp.isfinite(norm))
        metrics = Metrics(loss, targets, norm, schedule(updates_applied(state.optimizer)), applied, retry)
        return TrainState(weights, optimizer_state, loss_scale), metrics

    out_shardings = jax.tree.map(lambda shape: shape.sharding, shapes), plan.replicated
    return jax.jit(train_step, donate_argnums=0, out_shardings=out_shardings)


def make_eval_step(task: Task, plan: ShardingPlan) -> Any:
    @jax.jit
    def eval_step(weights: Weights, batch: Any) -> tuple[Array, Array]:
        """The summed loss and the number of targets."""

        def local(own: Weights, batch: Any) -> tuple[Array, Array]:
            loss = task.loss(deferred(plan, weights, own), jax.tree.map(lambda x: x[0], batch))
            return sum_over_devices((loss, task.count_targets(batch)))

        return plan.per_device(local, (plan.specs(weights, Role.WEIGHT), plan.rows.spec), P())(weights, batch)

    return eval_step
