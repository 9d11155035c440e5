"""A table with a row for each token."""

import jax
import jax.numpy as jnp
from flax import nnx


class Embedding(nnx.Module):
    def __init__(self, rows: int, width: int, *, std: float, key: jax.Array) -> None:
        self.weight = nnx.Param(std * jax.random.normal(key, (rows, width)))

    def __call__(self, tokens: jax.Array, dtype: jnp.dtype) -> jax.Array:
        return self.weight[...][tokens].astype(dtype)
