"""The matrix product inside Triton-lowered kernels."""

import jax.numpy as jnp
from jax import Array, lax


def dot(a: Array, b: Array) -> Array:
    """Summed in fp32. Left alone, Triton would round fp32 inputs to ten bits."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)
