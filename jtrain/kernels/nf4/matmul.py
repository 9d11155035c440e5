"""What the backends share: a gradient that dequantises again, so that no dense weight is kept for it.

Axes: n tokens, i inputs, o outputs.

NF4 products in plain XLA, for any device.
"""

import functools
from dataclasses import dataclass
from typing import Protocol

import jax
from jax import Array, lax

from jtrain.kernels.nf4.format import Nf4, decode


class Backend(Protocol):
    def forward(self, x_ni: Array, codes: Array, scales: Array) -> Array:
        """`x @ weight.T`, with the weight rounded to the type of `x`."""
        ...

    def backward(self, d_no: Array, codes: Array, scales: Array) -> Array:
        """`d @ weight`."""
        ...


def project(x: Array, weight: Nf4) -> Array:
    y_no = _project(weight.backend, x.reshape(-1, x.shape[-1]), weight.codes, weight.block_scales())
    return y_no.reshape(*x.shape[:-1], -1)


# The barriers tie each dequantisation to the activations that need it. Without them XLA dequantises a whole layer
# early, and keeps the forward pass's dense weights for the backward pass.


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _project(backend: Backend, x_ni: Array, codes: Array, scales: Array) -> Array:
    x_ni, codes = lax.optimization_barrier((x_ni, codes))
    return backend.forward(x_ni, codes, scales)


def _forward(backend: Backend, x_ni: Array, codes: Array, scales: Array) -> tuple[Array, tuple[Array, Array]]:
    return _project(backend, x_ni, codes, scales), (codes, scales)


def _backward(backend: Backend, saved: tuple[Array, Array], d_no: Array) -> tuple[Array, None, None]:
    d_no, codes = lax.optimization_barrier((d_no, saved[0]))
    return backend.backward(d_no, codes, saved[1]), None, None


_project.defvjp(_forward, _backward)


@dataclass(frozen=True)
class XlaNf4:
    def forward(self, x_ni: Array, codes: Array, scales: Array) -> Array:
        return x_ni @ decode(codes, scales).astype(x_ni.dtype).T

    def backward(self, d_no: Array, codes: Array, scales: Array) -> Array:
        return d_no @ decode(codes, scales).astype(d_no.dtype)
