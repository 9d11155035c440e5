"""Root-mean-square normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float) -> None:
        self.weight = nnx.Param(jnp.ones(width))
        self.eps = eps

    def __call__(self, x: jax.Array, dtype: jnp.dtype) -> jax.Array:
        exact = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(exact * exact, axis=-1, keepdims=True) + self.eps)
        return (exact * scale * self.weight[...].astype(jnp.float32)).astype(dtype)
