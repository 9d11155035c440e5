"""The training step, for any task: guards, the optimiser, and the choice between old and new."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jtrain.kernels.rounding import round_stochastically, to_fp32
from jtrain.parallel.layout import Role, ShardingPlan, in_host_memory
from jtrain.parallel.zero import write_back
from jtrain.parameters import Weights
from jtrain.train.guards import Guards, GuardState, LossScale, Verdict, select
from jtrain.train.optimizer import updates_applied


class TrainState(NamedTuple):
    """What a step changes and a checkpoint holds. Frozen weights travel beside it."""

    weights: Weights
    variables: Weights
    """What the model itself changes, such as batch statistics."""
    optimizer: Any
    loss_scale: LossScale
    """Used under fp16. It is always there, so that a run can change its precision."""
    guards: GuardState
    rate_factor: Array
    """Multiplies every update. It is 1 unless a rollback has lowered the rate, and follows from `Progress`."""


class Outcome(NamedTuple):
    """What a task makes of a step's batch."""

    loss: Array
    targets: Array
    gradient: Weights
    """Of the mean loss times the loss scale, sharded as the optimiser's state is."""
    variables: Weights
    scalars: dict[str, Array]


class Metrics(NamedTuple):
    loss: Array
    targets: Array
    grad_norm: Array
    lr: Array | None
    scalars: dict[str, Array]
    verdict: Verdict
    retry: Array
    """The gradient overflowed fp16, and the same batch should be given again."""


class Updater(NamedTuple):
    optimizer: optax.GradientTransformation
    schedule: optax.Schedule | None
    """None if the optimiser is the user's own."""
    guards: Guards
    grad_clip: float
    scales_loss: bool
    plan: ShardingPlan
    rounds_stochastically: bool = False
    offloads: bool = False
    """The optimiser's moments live in the host's memory, and visit the device for the update."""

    def first_state(self, weights: Weights, variables: Weights) -> TrainState:
        """The arrays are taken over, not copied."""
        shardings = jax.tree.map(lambda shape: shape.sharding, self.shapes(weights, variables)[2:])
        return TrainState(weights, variables, *jax.jit(self._own_state, out_shardings=shardings)(weights))

    def shapes(self, weights: Weights, variables: Weights) -> TrainState:
        moments, *small = jax.eval_shape(self._own_state, weights)
        variables, *small = (self.plan.placed(tree, None) for tree in (variables, *small))
        moments = self.plan.placed(moments, Role.OPTIMIZER)
        if self.offloads:
            moments = jax.tree.map(lambda x: in_host_memory(x) if x.ndim else x, moments)
        return TrainState(self.plan.placed(weights), variables, moments, *small)

    def _own_state(self, weights: Weights) -> tuple[Any, LossScale, GuardState, Array]:
        return self.optimizer.init(weights), LossScale.first(), GuardState.first(), jnp.float32(1)

    def jit_step(self, differentiate: Callable[..., Outcome], shapes: TrainState, **options: Any) -> Any:
        """`differentiate` takes the state, the loss scale, and whatever else the step is given."""

        def train_step(state: TrainState, *inputs: Any) -> tuple[TrainState, Metrics]:
            scale = state.loss_scale.factor if self.scales_loss else jnp.float32(1)
            return self._update(state, differentiate(state, scale, *inputs), scale)

        out_shardings = jax.tree.map(lambda shape: shape.sharding, shapes), self.plan.replicated
        return jax.jit(train_step, donate_argnums=0, out_shardings=out_shardings, **options)

    @jax.named_scope("optimizer")
    def _update(self, state: TrainState, outcome: Outcome, scale: Array) -> tuple[TrainState, Metrics]:
        norm = optax.tree.norm(outcome.gradient) / scale
        guards, verdict = self.guards.judge(state.guards, outcome.loss, norm, outcome.targets)
        # Clipped here, because optax's own link would go over the gradient twice more to find the norm again.
        factor = jnp.minimum(verdict.factor, self.grad_clip / norm) if self.grad_clip else verdict.factor
        gradient = jax.tree.map(lambda x: x * (factor / scale), outcome.gradient)

        # From stage 1 on, each device updates only its own share.
        weights = jax.lax.with_sharding_constraint(state.weights, self.plan.shardings(state.weights, Role.OPTIMIZER))
        moments = state.optimizer
        if self.offloads:
            # The barrier keeps XLA from fetching them while the activations are still there.
            moments = jax.device_put(jax.lax.optimization_barrier((moments, norm))[0], jax.memory.Space.Device)
        new = self._apply(gradient, weights, moments, state.rate_factor)
        (weights, moments), variables = select(
            verdict.skipped, ((weights, moments), state.variables), (new, outcome.variables)
        )

        loss_scale, retry = state.loss_scale, jnp.bool_(False)
        if self.scales_loss:
            loss_scale, retry = loss_scale.after(jnp.isfinite(outcome.loss), jnp.isfinite(norm))
        lr = self.schedule(updates_applied(state.optimizer)) * state.rate_factor if self.schedule else None
        metrics = Metrics(outcome.loss, outcome.targets, norm, lr, outcome.scalars, verdict, retry)
        weights = write_back(self.plan, state.weights, weights)
        return TrainState(weights, variables, moments, loss_scale, guards, state.rate_factor), metrics

    def _apply(self, gradient: Weights, weights: Weights, moments: Any, rate_factor: Array) -> tuple[Weights, Any]:
        if not self.rounds_stochastically:
            updates, moments = self.optimizer.update(gradient, moments, weights)
            return optax.apply_updates(weights, optax.tree.scale(rate_factor, updates)), moments
        updates, exact_moments = self.optimizer.update(gradient, *to_fp32((moments, weights)))
        exact = optax.apply_updates(to_fp32(weights), optax.tree.scale(rate_factor, updates)), exact_moments
        return round_stochastically(exact, (weights, moments), updates_applied(moments))
