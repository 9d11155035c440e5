"""An NF4 matrix: its storage format, which is also bitsandbytes', and its product, with the reference in plain XLA.

Axes: n tokens, i inputs, o outputs.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

BLOCK = 64
"""Consecutive values of a row that share a scale."""
GROUP = 256
"""Scales that share a scale of their own, under double quantisation."""

# fmt: off
LEVELS = np.array([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
], np.float32)
# fmt: on

# The 8-bit levels of Dettmers' dynamic quantisation: seven decades, each with twice the levels of the one below.
_MAGNITUDES = np.concatenate([10.0 ** (k - 6) * (0.1 + 0.9 * (np.arange(2**k) + 0.5) / 2**k) for k in range(7)])
SCALE_LEVELS = np.concatenate([-_MAGNITUDES[::-1], [0], _MAGNITUDES, [1]]).astype(np.float32)


class Backend(Protocol):
    """The two products that a backend provides."""

    def forward(self, x_ni: Array, codes: Array, scales: Array) -> Array:
        """`x @ weight.T`, with the weight rounded to the type of `x`."""

    def backward(self, d_no: Array, codes: Array, scales: Array) -> Array:
        """`d @ weight`."""


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Nf4:
    """An `[out, in]` matrix, or one for each expert. Stacked layers add a leading axis to each array."""

    codes: Any
    """`[out, in / 2]`: two indices into `LEVELS` in each byte, the first in the high half."""
    scales: Any
    """`[out, in / BLOCK]`: each block's largest magnitude; under double quantisation, an index into `SCALE_LEVELS`."""
    group_scales: Any = None
    mean_scale: Any = None
    backend: Any = dataclasses.field(default=None, metadata={"static": True})
    """The `Backend` that multiplies by it."""

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], 2 * self.codes.shape[-1])

    @property
    def is_double(self) -> bool:
        return self.group_scales is not None

    def block_scales(self) -> Array:
        if not self.is_double:
            return self.scales
        spread = jnp.repeat(self.group_scales, GROUP)[: self.scales.size].reshape(self.scales.shape)
        return jnp.asarray(SCALE_LEVELS)[self.scales] * spread + self.mean_scale


@functools.partial(jax.jit, static_argnames="double")
def quantise(weight_oi: Any, double: bool) -> Nf4:
    shares, scales = _normalise(weight_oi.astype(jnp.float32).reshape(*weight_oi.shape[:-1], -1, BLOCK))
    # A sum of comparisons fuses into one pass; a search would make index arrays as large as the matrix.
    codes = functools.reduce(jnp.add, [(shares > edge).astype(jnp.uint8) for edge in _boundaries(LEVELS)])
    pairs = codes.reshape(*weight_oi.shape[:-1], -1, 2)
    single = Nf4(pairs[..., 0] << 4 | pairs[..., 1], scales)
    return quantise_scales(single) if double else single


@jax.jit
def quantise_scales(weight: Nf4) -> Nf4:
    """Double quantisation: the scales in 8 bits."""
    count, mean = weight.scales.size, weight.scales.mean()
    shares, group_scales = _normalise(jnp.pad(weight.scales.ravel() - mean, (0, -count % GROUP)).reshape(-1, GROUP))
    indices = jnp.searchsorted(_boundaries(SCALE_LEVELS), shares.ravel()[:count]).astype(jnp.uint8)
    return Nf4(weight.codes, indices.reshape(weight.scales.shape), group_scales, mean)


def concatenate(weights: Sequence[Nf4]) -> Nf4:
    """The matrices' rows, one after another."""
    codes, scales = zip(*((weight.codes, weight.block_scales()) for weight in weights), strict=True)
    return Nf4(jnp.concatenate(codes), jnp.concatenate(scales), backend=weights[0].backend)


def decode(codes: Array, scales: Array) -> Array:
    """The fp32 matrix, from `codes` and `block_scales()`."""
    levels = jnp.asarray(LEVELS)[jnp.stack([codes >> 4, codes & 15], -1)]
    return (levels.reshape(*scales.shape, BLOCK) * scales[..., None]).reshape(*codes.shape[:-1], -1)


@jax.jit
def dequantise(weight: Nf4) -> Array:
    return decode(weight.codes, weight.block_scales())


@dataclass(frozen=True)
class XlaNf4:
    """The backend for any device."""

    def forward(self, x_ni: Array, codes: Array, scales: Array) -> Array:
        return x_ni @ decode(codes, scales).astype(x_ni.dtype).T

    def backward(self, d_no: Array, codes: Array, scales: Array) -> Array:
        return d_no @ decode(codes, scales).astype(d_no.dtype)


def project(x: Array, weight: Nf4) -> Array:
    """`x @ weight.T`. Its gradient dequantises again, so that no dense weight is kept for it."""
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


def _normalise(blocks: Array) -> tuple[Array, Array]:
    """Each value as a share of the largest magnitude on the last axis, and those magnitudes."""
    largest = jnp.abs(blocks).max(-1)
    return blocks * jnp.where(largest > 0, 1 / largest, 0)[..., None], largest


def _boundaries(levels: np.ndarray) -> np.ndarray:
    return (levels[1:] + levels[:-1]) / 2
