"""Next-token prediction, as a task for the step."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jtrain.data.rows import NO_TARGET, Batch
from jtrain.kernels.attention.dispatch import Attention
from jtrain.kernels.attention.segments import Segments
from jtrain.kernels.dispatch import matmul_precision
from jtrain.models.blueprint import Blueprint
from jtrain.nn.lora import turn_on_dropout
from jtrain.nn.names import Weights
from jtrain.parallel.zero import Accumulator
from jtrain.train.loss import Gradient, cross_entropy

_DROPOUT_STREAM = 2  # 0 and 1 are the two halves into which the seed is split for new weights


@dataclass(frozen=True)
class LanguageTask:
    blueprint: Blueprint
    attention: Attention
    dtype: jnp.dtype
    remat: str
    loss_chunk: int
    z_loss: float
    seed: int

    def count_targets(self, batch: Batch) -> Array:
        return jnp.sum(batch.targets != NO_TARGET)

    def loss(self, weights: Weights, batch: Batch) -> Array:
        with matmul_precision(self.dtype):
            return self._cross_entropy(weights, self._hidden_states(weights, batch, training=False), batch)[0]

    def add_gradient(self, accumulator: Accumulator, batch: Batch, scale: Array) -> Array:
        def forward(inputs: Weights) -> Array:
            return self._hidden_states(accumulator.weights(inputs), batch, training=True)

        with matmul_precision(self.dtype):
            hidden_nd, pull_back = jax.vjp(forward, accumulator.inputs)
            with accumulator.whole_sum(self.blueprint.trained_head) as head_sum:
                weights, gradient = accumulator.weights(accumulator.inputs), Gradient(scale, self.z_loss, head_sum)
                loss, d_hidden_nd = self._cross_entropy(weights, hidden_nd, batch, gradient)
            # Each layer's gradient is added in place as it appears, so a second whole gradient never exists.
            pull_back.with_refs(accumulator.sums)(d_hidden_nd)  # type: ignore[attr-defined]
        return loss

    def _hidden_states(self, weights: Weights, batch: Batch, training: bool) -> Array:
        """`[tokens, width]`."""
        model, lora = self.blueprint.model(weights), self.blueprint.lora
        if training and lora and lora.dropout:
            key = jax.random.fold_in(jax.random.key(self.seed), _DROPOUT_STREAM)
            turn_on_dropout(
                model, model.arch.layers, jax.vmap(functools.partial(jax.random.fold_in, key))(batch.serials)
            )
        segments = Segments.from_positions(batch.positions)

        def attend(layer: Array, q: Array, k: Array, v: Array) -> Array:
            return self.attention(q, k, v, segments)

        hidden_btd = model(batch.tokens, batch.positions, attend, self.dtype, self.remat if training else None)
        return hidden_btd.reshape(-1, hidden_btd.shape[-1])

    def _cross_entropy(
        self, weights: Weights, hidden_nd: Array, batch: Batch, gradient: Gradient | None = None
    ) -> tuple[Array, Array | None]:
        head = self.blueprint.model(weights).head(self.dtype)
        return cross_entropy(hidden_nd, head, batch.targets.ravel(), self.loss_chunk, gradient)
