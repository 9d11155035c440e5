"""Matmuls in FP8, with one scale for each tensor, taken from its largest value.

Weights and activations get E4M3's precision, and gradients E5M2's range (Micikevicius et al. 2022).
Axes: n tokens, i inputs, o outputs.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

_FP32_EXPONENT_BITS = 0x7F800000


class _Scaled(NamedTuple):
    values: Array
    scale: Array
    """A power of two, so that bf16 holds a product of two scales exactly."""

    @classmethod
    def of(cls, x: Array, dtype: jnp.dtype) -> "_Scaled":
        least_scale = jnp.maximum(jnp.abs(x).max().astype(jnp.float32), 1e-20) / float(jnp.finfo(dtype).max)
        scale = _power_of_two_above(least_scale)
        return cls((x.astype(jnp.float32) / scale).astype(dtype), scale)


def project(x: Array, weight_oi: Array) -> Array:
    """`x @ weight.T` in the type of `x`."""
    return _project(x.reshape(-1, x.shape[-1]), weight_oi.astype(x.dtype)).reshape(*x.shape[:-1], -1)


@jax.custom_vjp
def _project(x_ni: Array, weight_oi: Array) -> Array:
    return _forward(x_ni, weight_oi)[0]


def _forward(x_ni: Array, weight_oi: Array) -> tuple[Array, tuple[_Scaled, _Scaled]]:
    x, weight = (_Scaled.of(array, jnp.dtype(jnp.float8_e4m3fn)) for array in (x_ni, weight_oi))
    return _product("ni,oi->no", x, weight, x_ni.dtype, lax.Precision.DEFAULT), (x, weight)


def _backward(saved: tuple[_Scaled, _Scaled], d_no: Array) -> tuple[Array, Array]:
    x, weight = saved
    d = _Scaled.of(d_no, jnp.dtype(jnp.float8_e5m2))
    # At the default precision cuBLASLt takes its fast accumulator, which has too few bits for a gradient's long sums.
    d_ni = _product("no,oi->ni", d, weight, d_no.dtype, lax.Precision.HIGHEST)
    d_oi = _product("no,ni->oi", d, x, d_no.dtype, lax.Precision.HIGHEST)
    return d_ni, d_oi


def _power_of_two_above(x: Array) -> Array:
    exponent = lax.bitcast_convert_type(x, jnp.uint32) & _FP32_EXPONENT_BITS
    return 2 * lax.bitcast_convert_type(exponent, jnp.float32)


def _product(subscripts: str, a: _Scaled, b: _Scaled, dtype: jnp.dtype, precision: lax.Precision) -> Array:
    """The scaled product. XLA folds the scales into the matmul, which sums in fp32 and writes `dtype`.

    It could also fold scales applied to the operands, but only where its Triton matmuls are turned off. Elsewhere it
    would then multiply in 16 bits.
    """
    product = jnp.einsum(subscripts, a.values, b.values, precision=precision, preferred_element_type=dtype)
    return product * (a.scale * b.scale).astype(dtype)


_project.defvjp(_forward, _backward)
