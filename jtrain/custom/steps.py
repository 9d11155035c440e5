"""A user's loss over micro-batches.

It is written for the whole micro-batch, and the compiler spreads it over the devices. So batch statistics and dropout
masks are the same on any number of them, and a short batch is really short rather than padded.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jtrain.custom.examples import ExampleBatch
from jtrain.custom.parts import ModelParts
from jtrain.errors import UserError
from jtrain.nn.names import Weights
from jtrain.parallel.plan import Role, ShardingPlan
from jtrain.train.step import Outcome, TrainState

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
