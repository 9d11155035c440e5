"""The head and its cross-entropy, fused so that the logits of only one chunk of tokens exist at a time.

Targets are sorted to the front, so that prompts and padding cost no logits. The gradient is taken in the same pass:
autodiff would have to keep every chunk's logits, or compute the head twice.

Axes: n tokens, c tokens of a chunk, d hidden size, v vocabulary.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.data.packing import NO_TARGET
from jtrain.kernels import hints
from jtrain.models.layers import Head


@dataclass(frozen=True)
class ChunkedHead:
    """An objective's tools. In a training step each also returns the hidden states' gradient, and adds the head's."""

    head: Head
    chunk: int
    scale: Array | None = None
    """The factor on the gradient, for all tokens or for each. None if no gradient is wanted."""
    gradient_sum: Any = None
    """A `jax.Ref` that the head's gradient is added to. None if the head is frozen."""
    right_count: Any = None
    """A `jax.Ref` that counts the targets which have the largest logit, in a validation."""

    def from_log_probs(
        self, function: Callable[[Array], tuple[Array, Any]], hidden_nd: Array, targets_n: Array
    ) -> tuple[Any, Array, Array | None]:
        """For a loss that is any `function` of the targets' log-probabilities, which are 0 where there is no target.

        `function` returns the summed loss and anything else. This returns that other result, each token's log-sum-exp,
        and the gradient. A token's weight in the gradient may depend on all tokens, so the logits are computed twice.
        """
        loss_n, lse_n, _ = replace(self, scale=None).cross_entropy(hidden_nd, targets_n)
        if self.scale is None:
            return function(-loss_n)[1], lse_n, None
        d_log_probs_n, result = jax.grad(function, has_aux=True)(-loss_n)
        weights_n = jnp.where(targets_n != NO_TARGET, -d_log_probs_n * self.scale, 0)
        return result, lse_n, replace(self, scale=weights_n).cross_entropy(hidden_nd, targets_n)[2]

    @jax.named_scope("loss")
    def cross_entropy(
        self, hidden_nd: Array, targets_n: Array, z_loss: float = 0.0
    ) -> tuple[Array, Array, Array | None]:
        """Each token's cross-entropy and log-sum-exp, which are 0 where there is no target, and the gradient.

        That is the gradient of `sum(scale * (cross_entropy + z_loss * log_sum_exp**2))`, whatever the caller
        makes of the losses. To weigh them, use `from_log_probs`.
        """
        head, scale, tokens, dtype = self.head, self.scale, len(targets_n), hidden_nd.dtype
        chunk = min(self.chunk, tokens)
        padding = -tokens % chunk
        targets_n = jnp.pad(targets_n, (0, padding), constant_values=NO_TARGET)
        hidden_nd = jnp.pad(hidden_nd, ((0, padding), (0, 0)))
        is_target = targets_n != NO_TARGET
        count = is_target.sum()
        rank_n = jnp.where(is_target, jnp.cumsum(is_target), count + jnp.cumsum(~is_target)) - 1
        order_n = jnp.zeros_like(rank_n).at[rank_n].set(jnp.arange(len(rank_n)), unique_indices=True)

        def add_chunk(index: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
            sorted_n2, d_sorted_nd = carry
            chosen_c = lax.dynamic_slice_in_dim(order_n, index * chunk, chunk)
            hidden_cd, targets_c = hidden_nd[chosen_c], targets_n[chosen_c]
            counts_c = targets_c != NO_TARGET
            logits_cv = head.logits(hidden_cd)
            right_c = jnp.take_along_axis(logits_cv, jnp.maximum(targets_c, 0)[:, None], axis=1)[:, 0]
            right_c = right_c.astype(jnp.float32)
            lse_c = _log_sum_exp(logits_cv, right_c)
            scores_c2 = jnp.where(counts_c[:, None], jnp.stack([lse_c - right_c, lse_c], 1), 0)
            sorted_n2 = lax.dynamic_update_slice_in_dim(sorted_n2, scores_c2, index * chunk, 0)
            if self.right_count is not None:
                self.right_count[...] += jnp.sum(logits_cv.argmax(1) == targets_c)
            if scale is None:
                return sorted_n2, None

            softmax_cv = jnp.exp(logits_cv.astype(jnp.float32) - lse_c[:, None])
            is_right_cv = jnp.arange(logits_cv.shape[1]) == targets_c[:, None]
            d_logits_cv = softmax_cv * (1 + 2 * z_loss * lse_c[:, None]) - is_right_cv
            scale_c = scale.at[chosen_c].get(mode="fill", fill_value=0) if scale.ndim else scale
            d_logits_cv = (d_logits_cv * (counts_c * scale_c)[:, None]).astype(dtype)
            if self.gradient_sum is not None:
                self.gradient_sum[...] += head.weight_gradient(d_logits_cv, hidden_cd)
            d_hidden_cd = head.hidden_gradient(d_logits_cv)
            return sorted_n2, lax.dynamic_update_slice_in_dim(d_sorted_nd, d_hidden_cd, index * chunk, 0)

        start = (jnp.zeros((len(order_n), 2), jnp.float32), None if scale is None else jnp.zeros_like(hidden_nd))
        with hints.trips(len(order_n) // chunk):
            sorted_n2, d_sorted_nd = lax.fori_loop(0, (count + chunk - 1) // chunk, add_chunk, start)
        loss_n, lse_n = sorted_n2[rank_n[:tokens]].T
        return loss_n, lse_n, None if d_sorted_nd is None else d_sorted_nd[rank_n[:tokens]]


def _log_sum_exp(logits_cv: Array, one_of_them_c: Array) -> Array:
    """Shifting by a logit that is at hand saves the pass that finds the largest. It overflows at a loss of 88."""
    quick_c = one_of_them_c + jnp.log(jnp.exp(logits_cv.astype(jnp.float32) - one_of_them_c[:, None]).sum(1))
    with hints.trips(0):
        return lax.cond(
            jnp.isfinite(quick_c).all(), lambda: quick_c, lambda: jax.nn.logsumexp(logits_cv.astype(jnp.float32), 1)
        )
