"""Next-token prediction, as a task for the step."""

import functools
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jtrain.data.packing import NO_TARGET, Batch
from jtrain.events import POSITIONS_IN_A_BUCKET
from jtrain.kernels.attention.dispatch import Attention
from jtrain.kernels.attention.flash import Segments
from jtrain.kernels.dispatch import matmul_precision
from jtrain.models.layers import turn_on_fp8
from jtrain.models.lora import turn_on_dropout
from jtrain.models.remat import NO_GRADIENT, Remat
from jtrain.models.spec import Blueprint
from jtrain.objectives.chunked_head import Gradient, cross_entropy
from jtrain.parallel.zero import Accumulator
from jtrain.parameters import Weights

_DROPOUT_STREAM = 2  # 0 and 1 are the two halves into which the seed is split for new weights


class Tally(NamedTuple):
    """Over targets. `loss` and `targets` have an entry for each bucket of positions in a document."""

    loss: Any
    targets: Any
    log_sum: Any
    largest_log_sum: Any

    @classmethod
    def empty(cls, width: int) -> "Tally":
        zeros = jnp.zeros(-(-width // POSITIONS_IN_A_BUCKET), jnp.float32)
        return cls(zeros, zeros.astype(jnp.int32), jnp.float32(0), jnp.float32(-jnp.inf))

    def plus(self, other: "Tally") -> "Tally":
        maximum = jnp.maximum if isinstance(other.loss, jax.Array) else max
        largest = maximum(self.largest_log_sum, other.largest_log_sum)
        return Tally(self.loss + other.loss, self.targets + other.targets, self.log_sum + other.log_sum, largest)

    @property
    def mean_loss(self) -> Any:
        return self.loss.sum() / self.targets.sum().clip(1)

    def scalars(self) -> dict[str, Any]:
        log_sums = {"lse_mean": self.log_sum / self.targets.sum(), "lse_max": self.largest_log_sum}
        return log_sums | {"loss_by_position": self.loss / self.targets}


@dataclass(frozen=True)
class LanguageTask:
    """Single-device code for one micro-batch."""

    blueprint: Blueprint
    attention: Attention
    dtype: jnp.dtype
    in_fp8: bool
    """The projections of a training step. Validation is of the model that will be exported, in `dtype`."""
    recompute: Remat
    loss_chunk: int
    z_loss: float
    seed: int

    @property
    def precision(self) -> str:
        return "float8" if self.in_fp8 else self.dtype.name

    @property
    def casts_once(self) -> bool:
        """Whether a step keeps a copy of the weights in `dtype`, which trades memory for speed as unrolling does."""
        return self.recompute.unroll

    def loss(self, weights: Weights, batch: Batch) -> Tally:
        with matmul_precision(self.dtype):
            return self._cross_entropy(weights, self._hidden_states(weights, batch, training=False), batch)[0]

    def add_gradient(self, accumulator: Accumulator, batch: Batch, scale: Array) -> Tally:
        """Adds `scale` times the gradient of the summed loss."""

        def forward(inputs: Weights) -> Array:
            return self._hidden_states(accumulator.weights(inputs), batch, training=True)

        with matmul_precision(self.dtype):
            hidden_nd, pull_back = jax.vjp(forward, accumulator.inputs)
            with accumulator.whole_sum(self.blueprint.trained_head) as head_sum:
                weights, gradient = accumulator.weights(accumulator.inputs), Gradient(scale, self.z_loss, head_sum)
                tally, d_hidden_nd = self._cross_entropy(weights, hidden_nd, batch, gradient)
            # Each layer's gradient is added in place as it appears, so a second whole gradient never exists.
            pull_back.with_refs(accumulator.sums)(d_hidden_nd)  # type: ignore[attr-defined]
        return tally

    def _hidden_states(self, weights: Weights, batch: Batch, training: bool) -> Array:
        """`[tokens, width]`."""
        model, lora = self.blueprint.model(weights), self.blueprint.lora
        if training and lora and lora.dropout:
            key = jax.random.fold_in(jax.random.key(self.seed), _DROPOUT_STREAM)
            turn_on_dropout(
                model, model.arch.layers, jax.vmap(functools.partial(jax.random.fold_in, key))(batch.serials)
            )
        if training and self.in_fp8:
            turn_on_fp8(model)

        def attend(segments: Segments, layer: Array, q: Array, k: Array, v: Array) -> Array:
            return self.attention(q, k, v, segments)

        # Validation takes tiles too, or it could need more memory than the step.
        recompute = self.recompute if training else replace(NO_GRADIENT, mlp_tiles=self.recompute.mlp_tiles)
        x_btd = model.embed(batch.tokens, self.dtype, batch.looked_up)
        attend_in_documents = jax.tree_util.Partial(attend, Segments.from_positions(batch.positions))
        hidden_btd = model(x_btd, batch.positions, attend_in_documents, self.dtype, recompute)
        return hidden_btd.reshape(-1, hidden_btd.shape[-1])

    def _cross_entropy(
        self, weights: Weights, hidden_nd: Array, batch: Batch, gradient: Gradient | None = None
    ) -> tuple[Tally, Array | None]:
        head = self.blueprint.model(weights).head(self.dtype)
        targets_n = batch.targets.ravel()
        loss_n, log_sum_n, d_hidden_nd = cross_entropy(hidden_nd, head, targets_n, self.loss_chunk, gradient)
        buckets = jnp.arange(len(Tally.empty(batch.tokens.shape[-1]).loss))[:, None]
        counts_bn = (batch.positions.ravel() // POSITIONS_IN_A_BUCKET == buckets) & (targets_n != NO_TARGET)
        largest = jnp.max(log_sum_n, where=targets_n != NO_TARGET, initial=-jnp.inf)
        return Tally(jnp.where(counts_bn, loss_n, 0).sum(1), counts_bn.sum(1), log_sum_n.sum(), largest), d_hidden_nd
