"""Next-token prediction, as a task for the step."""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array

from jtrain.data.rows import Batch
from jtrain.kernels.attention.dispatch import Attention
from jtrain.kernels.attention.segments import Segments
from jtrain.kernels.dispatch import matmul_precision
from jtrain.models.blueprint import Blueprint, Weights
from jtrain.nn.lora import turn_on_dropout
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

    def loss(self, trainable: Weights, frozen: Weights, batch: Batch) -> Array:
        with matmul_precision(self.dtype):
            hidden_nd = self._hidden_states(trainable, frozen, batch, training=False)
            return self._cross_entropy(trainable | frozen, hidden_nd, batch)[0]

    def add_gradient(self, trainable: Weights, frozen: Weights, batch: Batch, scale: Array, sums: Weights) -> Array:
        head = self.blueprint.trained_head
        with matmul_precision(self.dtype):
            forward = functools.partial(self._hidden_states, frozen=frozen, batch=batch, training=True)
            hidden_nd, pull_back = jax.vjp(forward, trainable)
            gradient = Gradient(scale, self.z_loss, sums[head] if head else None)
            loss, d_hidden_nd = self._cross_entropy(trainable | frozen, hidden_nd, batch, gradient)
            # Each layer's gradient is added in place as it appears, so a second whole gradient never exists.
            pull_back.with_refs(sums)(d_hidden_nd)  # type: ignore[attr-defined]
        return loss

    def _hidden_states(self, trainable: Weights, frozen: Weights, batch: Batch, training: bool) -> Array:
        """`[tokens, width]`."""
        model, lora = self.blueprint.model(trainable | frozen), self.blueprint.lora
        if training and lora and lora.dropout:
            key = jax.random.fold_in(jax.random.key(self.seed), _DROPOUT_STREAM)
            turn_on_dropout(model, jax.vmap(functools.partial(jax.random.fold_in, key))(batch.serials))
        segments = Segments.from_positions(batch.positions)

        def attend(layer: Array, q: Array, k: Array, v: Array) -> Array:
            return self.attention(q, k, v, segments)

        hidden_btd = model(batch.tokens, batch.positions, attend, self.dtype, self.remat if training else None)
        return hidden_btd.reshape(-1, hidden_btd.shape[-1])

    def _cross_entropy(
        self, weights: Weights, hidden_nd: Array, batch: Batch, gradient: Gradient | None = None
    ) -> tuple[Array, Array | None]:
        head = self.blueprint.model(weights).head.as_head(self.dtype)
        return cross_entropy(hidden_nd, head, batch.targets.ravel(), self.loss_chunk, gradient)
