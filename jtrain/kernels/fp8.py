"""Matmuls in FP8, with one scale for each tensor, taken from its largest value.

Weights and activations get E4M3's precision, and gradients E5M2's range (Micikevicius et al. 2022).
Axes: n tokens, i inputs, o outputs.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike

SAVED_NAME = "fp8_scale"
"""Where gradient checkpointing saves the scales, the kernel that recomputes a tensor writes it in FP8 at once."""

_FP32_EXPONENT_BITS = 0x7F800000


class Scaled(NamedTuple):
    values: Array
    scale: Array
    """A power of two, so that bf16 holds a product of two scales exactly."""

    @classmethod
    def of(cls, x: Array) -> "Scaled":
        """A weight or an activation."""
        return cls.at(x, checkpoint_name(_scale_for(x, jnp.float8_e4m3fn), SAVED_NAME), jnp.float8_e4m3fn)

    @classmethod
    def at(cls, x: Array, scale: Array, dtype: DTypeLike) -> "Scaled":
        return cls((x.astype(jnp.float32) / scale).astype(dtype), scale)


class Weight(NamedTuple):
    """A weight that is in FP8 already."""

    sink_oi: Array
    """Receives its gradient, in its own type."""
    scaled: Scaled


def project(x: Array, weight: Array | Weight) -> Array:
    """`x @ weight.T` in the type of `x`."""
    if not isinstance(weight, Weight):
        weight = Weight(weight, Scaled.of(lax.stop_gradient(weight)))
    return _project(weight.sink_oi.dtype, x.reshape(-1, x.shape[-1]), *weight).reshape(*x.shape[:-1], -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _project(weight_dtype: jnp.dtype, x_ni: Array, sink_oi: Array, weight: Scaled) -> Array:
    return _forward(weight_dtype, x_ni, sink_oi, weight)[0]


def _forward(weight_dtype: jnp.dtype, x_ni: Array, sink_oi: Array, weight: Scaled) -> tuple[Array, tuple]:
    x = Scaled.of(x_ni)
    return _product("ni,oi->no", x, weight, x_ni.dtype, lax.Precision.DEFAULT), (x, weight)


def _backward(weight_dtype: jnp.dtype, saved: tuple[Scaled, Scaled], d_no: Array) -> tuple[Array, Array, None]:
    x, weight = saved
    # The kernel that makes the gradient also finds its scale. Without the barrier, it would write the gradient in fp32.
    d = Scaled.at(lax.optimization_barrier(d_no), _scale_for(d_no, jnp.float8_e5m2), jnp.float8_e5m2)
    # At the default precision cuBLASLt takes its fast accumulator, which has too few bits for a gradient's long sums.
    d_ni = _product("no,oi->ni", d, weight, d_no.dtype, lax.Precision.HIGHEST)
    d_oi = _product("no,ni->oi", d, x, weight_dtype, lax.Precision.HIGHEST)
    return d_ni, d_oi, None


def _scale_for(x: Array, dtype: DTypeLike) -> Array:
    least = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-20) / float(jnp.finfo(dtype).max)
    exponent = lax.bitcast_convert_type(least, jnp.uint32) & _FP32_EXPONENT_BITS
    return 2 * lax.bitcast_convert_type(exponent, jnp.float32)


def _product(subscripts: str, a: Scaled, b: Scaled, dtype: jnp.dtype, precision: lax.Precision) -> Array:
    """The scaled product. XLA folds the scales into the matmul, which sums in fp32 and writes `dtype`.

    It could also fold scales applied to the operands, but only where its Triton matmuls are turned off. Elsewhere it
    would then multiply in 16 bits.
    """
    product = jnp.einsum(subscripts, a.values, b.values, precision=precision, preferred_element_type=dtype)
    return product * (a.scale * b.scale).astype(dtype)


_project.defvjp(_forward, _backward)
