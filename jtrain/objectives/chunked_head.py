"""Cross-entropy that never holds the logits of more than one chunk of tokens.

Targets are sorted to the front, so that prompts and padding cost no logits. The gradient is taken in the same pass:
autodiff would have to keep every chunk's logits, or compute the head twice.

Axes: n tokens, c tokens of a chunk, d model width, v vocabulary.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.data.packing import NO_TARGET
from jtrain.kernels import hints
from jtrain.models.layers import Head


class Gradient(NamedTuple):
    """Asks for the gradient of `scale * sum(cross_entropy + z_loss * log_sum_exp**2)`."""

    scale: Array
    z_loss: float
    head: Any
    """A `jax.Ref` that the head's gradient is added to; None if the head is frozen."""


@jax.named_scope("loss")
def cross_entropy(
    hidden_nd: Array, head: Head, targets_n: Array, chunk: int, gradient: Gradient | None = None
) -> tuple[Array, Array, Array | None]:
    """Each token's cross-entropy and log-sum-exp, 0 if it has no target, and the gradient of `hidden_nd` if asked."""
    tokens, dtype = len(targets_n), hidden_nd.dtype
    chunk = min(chunk, tokens)
    padding = -tokens % chunk
    targets_n, hidden_nd = (
        jnp.pad(targets_n, (0, padding), constant_values=NO_TARGET),
        jnp.pad(hidden_nd, ((0, padding), (0, 0))),
    )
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
        right_c = jnp.take_along_axis(logits_cv, jnp.maximum(targets_c, 0)[:, None], axis=1)[:, 0].astype(jnp.float32)
        log_sum_c = _log_sum_exp(logits_cv, right_c)
        scores_c2 = jnp.where(counts_c[:, None], jnp.stack([log_sum_c - right_c, log_sum_c], 1), 0)
        sorted_n2 = lax.dynamic_update_slice_in_dim(sorted_n2, scores_c2, index * chunk, 0)
        if gradient is None:
            return sorted_n2, None

        softmax_cv = jnp.exp(logits_cv.astype(jnp.float32) - log_sum_c[:, None])
        is_right_cv = jnp.arange(logits_cv.shape[1]) == targets_c[:, None]
        d_logits_cv = softmax_cv * (1 + 2 * gradient.z_loss * log_sum_c[:, None]) - is_right_cv
        d_logits_cv = (d_logits_cv * (counts_c * gradient.scale)[:, None]).astype(dtype)
        if gradient.head is not None:
            gradient.head[...] += head.weight_gradient(d_logits_cv, hidden_cd)
        return sorted_n2, lax.dynamic_update_slice_in_dim(
            d_sorted_nd, head.hidden_gradient(d_logits_cv), index * chunk, 0
        )

    start = (jnp.zeros((len(order_n), 2), jnp.float32), None if gradient is None else jnp.zeros_like(hidden_nd))
    with hints.trips(len(order_n) // chunk):
        sorted_n2, d_sorted_nd = lax.fori_loop(0, (count + chunk - 1) // chunk, add_chunk, start)
    loss_n, log_sum_n = sorted_n2[rank_n[:tokens]].T
    return loss_n, log_sum_n, None if d_sorted_nd is None else d_sorted_nd[rank_n[:tokens]]


def _log_sum_exp(logits_cv: Array, one_of_them_c: Array) -> Array:
    """Shifting by a logit that is at hand saves the pass that finds the largest. It overflows at a loss of 88."""
    quick_c = one_of_them_c + jnp.log(jnp.exp(logits_cv.astype(jnp.float32) - one_of_them_c[:, None]).sum(1))
    with hints.trips(0):
        return lax.cond(
            jnp.isfinite(quick_c).all(), lambda: quick_c, lambda: jax.nn.logsumexp(logits_cv.astype(jnp.float32), 1)
        )
