"""The projection that every matmul of a layer goes through."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jtrain.kernels.nf4 import matmul as nf4
from jtrain.kernels.nf4.format import Nf4


def project(x: jax.Array, weight_oi: jax.Array | Nf4) -> jax.Array:
    """`x @ weight.T` in the type of `x`. Weights are `[out, in]`, as in Hugging Face's files."""
    if isinstance(weight_oi, Nf4):
        return nf4.project(x, weight_oi)
    return jnp.einsum("...i,oi->...o", x, weight_oi.astype(x.dtype))


class Linear(nnx.Module):
    """Its `weight` may be given in NF4 and its `adapter` slot filled, both from outside: models know of neither."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool, std: float, key: jax.Array) -> None:
        self.weight = nnx.Param(std * jax.random.normal(key, (outputs, inputs)))
        self.bias = nnx.Param(jnp.zeros(outputs)) if bias else None
        self.adapter: Any = nnx.data(None)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = project(x, self.weight.get_value())
        if self.bias is not None:
            y += self.bias[...].astype(y.dtype)
        if self.adapter is not None:
            y += self.adapter(x)
        return y
