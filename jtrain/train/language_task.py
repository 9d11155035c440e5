"""Next-token prediction, as a task for the step."""

import contextlib
import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jtrain.data.rows import Batch
from jtrain.kernels.attention.dispatch import Attention
from jtrain.kernels.attention.segments import Segments
from jtrain.models.blueprint import Blueprint, Weights
from jtrain.train.loss import Gradient, cross_entropy


def matmul_precision(dtype: jnp.dtype) -> contextlib.AbstractContextManager:
    """Left alone, a GPU rounds fp32 matmul inputs to ten bits."""
    return jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default")


@dataclass(frozen=True)
class LanguageTask:
    blueprint: Blueprint
    attention: Attention
    dtype: jnp.dtype
    remat: str
    loss_chunk: int
    z_loss: float

    def hidden_states(self, weights: Weights, batch: Batch) -> jax.Array:
        """`[tokens, width]`."""
        attend = functools.partial(self.attention, segments=Segments.from_positions(batch.positions))
        hidden_btd = self.blueprint.model(weights)(batch.tokens, batch.positions, attend, self.dtype, self.remat)
        return hidden_btd.reshape(-1, hidden_btd.shape[-1])

    def loss(self, trainable: Weights, frozen: Weights, batch: Batch) -> jax.Array:
        weights = trainable | frozen
        with matmul_precision(self.dtype):
            hidden_nd = self.hidden_states(weights, batch)
            head_vd = weights[self.blueprint.head_name]
            return cross_entropy(hidden_nd, head_vd, batch.targets.ravel(), self.loss_chunk)[0]

    def add_gradient(
        self, trainable: Weights, frozen: Weights, batch: Batch, scale: jax.Array, sums: Weights
    ) -> jax.Array:
        head = self.blueprint.head_name
        with matmul_precision(self.dtype):
            hidden_nd, pull_back = jax.vjp(lambda trainable: self.hidden_states(trainable | frozen, batch), trainable)
            gradient = Gradient(scale, self.z_loss, sums.get(head))
            loss, d_hidden_nd = cross_entropy(
                hidden_nd, (trainable | frozen)[head], batch.targets.ravel(), self.loss_chunk, gradient
            )
            # Each layer's gradient is added in place as it appears, so a second whole gradient never exists.
            pull_back.with_refs(sums)(d_hidden_nd)  # type: ignore[attr-defined]
        return loss
