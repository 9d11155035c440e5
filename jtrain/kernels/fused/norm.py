"""RMSNorm beside the residual stream: the reference, and a gradient that joins the stream's in the same pass.

The forward pass stays with XLA, which adds the residual and takes the norm's sum in one kernel. A kernel that also
scaled would need its result saved: to recompute it, gradient checkpointing would repeat the matmul before it.

Axes: n tokens, d hidden size.
"""

import functools
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

SAVED_NAME = "mean_square"


class Backend(Protocol):
    def backward(
        self, x_nd: Array, weight_d: Array, d_x_nd: Array, d_normed_nd: Array, eps: float
    ) -> tuple[Array, Array]:
        """`d_x` plus what reaches `x` through the norm, and the weight's gradient."""


def reference(x: Array, weight_d: Array, eps: float, dtype: jnp.dtype) -> Array:
    exact = x.astype(jnp.float32)
    scale = jax.lax.rsqrt(checkpoint_name(jnp.mean(exact * exact, axis=-1, keepdims=True), SAVED_NAME) + eps)
    return (exact * scale * weight_d).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3, 4))
def with_residual(backend: Backend, x: Array, weight_d: Array, eps: float, dtype: jnp.dtype) -> tuple[Array, Array]:
    """`x`, to be added to, and its norm."""
    return x, reference(x, weight_d, eps, dtype)


def _forward(backend: Backend, x: Array, weight_d: Array, eps: float, dtype: jnp.dtype) -> tuple[tuple, tuple]:
    return (x, reference(x, weight_d, eps, dtype)), (x, weight_d)


def _backward(backend: Backend, eps: float, dtype: jnp.dtype, saved: tuple, cotangents: tuple) -> tuple[Array, Array]:
    x, weight_d = saved
    x_nd, d_x_nd, d_normed_nd = (array.reshape(-1, len(weight_d)) for array in (x, *cotangents))
    d_x_nd, d_weight_d = backend.backward(x_nd, weight_d, d_x_nd, d_normed_nd, eps)
    return d_x_nd.reshape(x.shape), d_weight_d


with_residual.defvjp(_forward, _backward)
