"""The MLP with SwiGLU in its matmuls' epilogues: the reference, and the gradient for any backend.

Axes: n tokens, d hidden size, i inner size, g both gate's and up's inner size, one after the other.
"""

import functools
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jtrain.kernels.mixed import weight_gradient

SAVED_NAME = "gate_up"


class Backend(Protocol):
    def forward(self, x_nd: Array, gate_up_gd: Array) -> tuple[Array, Array]:
        """The product `[n, g]`, and its activation `[n, i]`."""

    def backward(self, d_out_nd: Array, down_di: Array, gate_up_ng: Array) -> tuple[Array, Array]:
        """The gradient of that product, and its activation again."""


def activation(gate: Array, up: Array) -> Array:
    """In fp32."""
    return jax.nn.silu(gate.astype(jnp.float32)) * up.astype(jnp.float32)


def reference(x_nd: Array, gate_id: Array, up_id: Array, down_di: Array) -> Array:
    gate_ni, up_ni = (checkpoint_name(x_nd @ weight.T, SAVED_NAME) for weight in (gate_id, up_id))
    return activation(gate_ni, up_ni).astype(x_nd.dtype) @ down_di.T


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def mlp(backend: Backend, x_nd: Array, gate_up_gd: Array, down_di: Array) -> Array:
    """In the type of `x`. Each weight's gradient has that weight's type."""
    return _forward(backend, x_nd, gate_up_gd, down_di)[0]


def _forward(backend: Backend, x_nd: Array, gate_up_gd: Array, down_di: Array) -> tuple[Array, tuple[Array, ...]]:
    gate_up_ng, inner_ni = backend.forward(x_nd, gate_up_gd.astype(x_nd.dtype))
    saved = x_nd, gate_up_gd, down_di, checkpoint_name(gate_up_ng, SAVED_NAME)
    return inner_ni @ down_di.astype(x_nd.dtype).T, saved


def _backward(backend: Backend, saved: tuple[Array, ...], d_out_nd: Array) -> tuple[Array, Array, Array]:
    x_nd, gate_up_gd, down_di, gate_up_ng = saved
    d_ng, inner_ni = backend.backward(d_out_nd, down_di.astype(x_nd.dtype), gate_up_ng)
    d_x_nd = d_ng @ gate_up_gd.astype(x_nd.dtype)
    return d_x_nd, weight_gradient(d_ng, x_nd, gate_up_gd), weight_gradient(d_out_nd, inner_ni, down_di)


mlp.defvjp(_forward, _backward)
