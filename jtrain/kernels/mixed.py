"""A product of 16-bit inputs that is summed and returned in fp32, with a gradient that is made the same way."""

import functools
import re

import jax
import jax.numpy as jnp
from jax import Array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def mixed_einsum(dtype: jnp.dtype, subscripts: str, a: Array, b: Array) -> Array:
    """The inputs are rounded to `dtype`. JAX's own gradient would multiply in fp32."""

    def widened(a: Array, b: Array) -> Array:
        return jnp.einsum(subscripts, a.astype(jnp.float32), b.astype(jnp.float32))

    if dtype == jnp.float32:
        return widened(a, b)
    direct = functools.partial(jnp.einsum, subscripts, preferred_element_type=jnp.float32)
    # For most layouts, XLA has no such product on a CPU.
    return jax.lax.platform_dependent(a.astype(dtype), b.astype(dtype), cpu=widened, default=direct)


def _forward(dtype: jnp.dtype, subscripts: str, a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    return mixed_einsum(dtype, subscripts, a, b), (a, b)


def _backward(dtype: jnp.dtype, subscripts: str, saved: tuple[Array, Array], d_out: Array) -> tuple[Array, Array]:
    (a, b), (of_a, of_b, of_out) = saved, re.split(",|->", subscripts)
    d_a = mixed_einsum(dtype, f"{of_out},{of_b}->{of_a}", d_out, b)
    return d_a.astype(a.dtype), mixed_einsum(dtype, f"{of_a},{of_out}->{of_b}", a, d_out).astype(b.dtype)


mixed_einsum.defvjp(_forward, _backward)
