"""The projection that every matmul of a layer goes through."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx


def project(x: jax.Array, weight_oi: jax.Array) -> jax.Array:
    """`x @ weight.T` in the type of `x`. Weights are `[out, in]`, as in Hugging Face's files."""
    return jnp.einsum("...i,oi->...o", x, weight_oi.astype(x.dtype))


class Linear(nnx.Module):
    """Its `adapter` slot is filled from outside, so that models need not know what goes there."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool, std: float, key: jax.Array) -> None:
        self.weight = nnx.Param(std * jax.random.normal(key, (outputs, inputs)))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None
        self.adapter: Any = nnx.data(None)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = project(x, self.weight[...])
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        if self.adapter is not None:
            y += self.adapter(x)
        return y
