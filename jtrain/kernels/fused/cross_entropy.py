"""Cross-entropy and the gradient of the logits: the reference, and what a kernel that works in place must do.

Axes: c tokens of a chunk, v vocabulary.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.kernels import hints


class Backend(Protocol):
    def exponentiate(self, logits_cv: Array, shift_c: Array) -> tuple[Array, Array, Array]:
        """`exp(logits - shift)` in the logits' place, its sums, and the shift, which it raises where it must."""


@dataclass(frozen=True)
class CpuCrossEntropy:
    """On a CPU the exponentials cost more than the passes over them, so they are taken once and kept."""

    def exponentiate(self, logits_cv: Array, shift_c: Array) -> tuple[Array, Array, Array]:
        largest_c = logits_cv.max(1).astype(jnp.float32)
        values_cv = lax.optimization_barrier(jnp.exp(logits_cv - largest_c[:, None]))
        return values_cv.astype(logits_cv.dtype), values_cv.sum(1), largest_c


class Unscaled(NamedTuple):
    """A gradient whose rows are yet to be multiplied by their factors. That is cheaper after the next matmul."""

    values_cv: Array
    factor_c: Array


def reference(logits_cv: Array, targets_c: Array, z_loss: float) -> tuple[Array, Array, Array]:
    """The loss, the log-sum-exp, and in fp32 the gradient of `loss + z_loss * log_sum_exp**2`."""
    right_c = at_targets(logits_cv, targets_c).astype(jnp.float32)
    lse_c = _log_sum_exp(logits_cv, right_c)
    softmax_cv = jnp.exp(logits_cv.astype(jnp.float32) - lse_c[:, None])
    is_right_cv = jnp.arange(logits_cv.shape[1]) == targets_c[:, None]
    return lse_c - right_c, lse_c, softmax_cv * (1 + 2 * z_loss * lse_c[:, None]) - is_right_cv


def in_place(backend: Backend, logits_cv: Array, targets_c: Array, z_loss: float) -> tuple[Array, Array, Unscaled]:
    """The same, with each exponential taken once. The arithmetic's type needs fp32's range."""
    right_c = at_targets(logits_cv, targets_c).astype(jnp.float32)
    values_cv, total_c, shift_c = backend.exponentiate(logits_cv, right_c)
    lse_c = shift_c + jnp.log(total_c)
    factor_c = (1 + 2 * z_loss * lse_c) / total_c
    at_right_c = (jnp.exp(right_c - shift_c) - 1 / factor_c).astype(values_cv.dtype)
    places = jnp.arange(len(targets_c)), jnp.maximum(targets_c, 0)
    return lse_c - right_c, lse_c, Unscaled(values_cv.at[places].set(at_right_c, unique_indices=True), factor_c)


def at_targets(values_cv: Array, targets_c: Array) -> Array:
    return jnp.take_along_axis(values_cv, jnp.maximum(targets_c, 0)[:, None], axis=1)[:, 0]


def _log_sum_exp(logits_cv: Array, one_of_them_c: Array) -> Array:
    """Shifting by a logit that is at hand saves the pass that finds the largest. It overflows at a loss of 88."""
    quick_c = one_of_them_c + jnp.log(jnp.exp(logits_cv.astype(jnp.float32) - one_of_them_c[:, None]).sum(1))
    with hints.trips(0):
        return lax.cond(
            jnp.isfinite(quick_c).all(), lambda: quick_c, lambda: jax.nn.logsumexp(logits_cv.astype(jnp.float32), 1)
        )
