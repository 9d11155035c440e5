"""Products of 16-bit inputs whose result or gradient comes out in fp32, without being rounded to 16 bits first."""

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


def weight_gradient(d_no: Array, x_ni: Array, weight_oi: Array) -> Array:
    """Of `x @ weight.T`, in the type of the weight."""
    if weight_oi.dtype == d_no.dtype:
        return jnp.einsum("no,ni->oi", d_no, x_ni)
    return mixed_einsum(d_no.dtype, "no,ni->oi", d_no, x_ni)


@jax.custom_vjp
def mixed_project(x_ni: Array, weight_oi: Array) -> Array:
    """`x @ weight.T` in the type of `x`, for a weight in fp32."""
    return x_ni @ weight_oi.astype(x_ni.dtype).T


def _project_backward(saved: tuple[Array, Array], d_no: Array) -> tuple[Array, Array]:
    x_ni, weight_oi = saved
    return d_no @ weight_oi.astype(d_no.dtype), weight_gradient(d_no, x_ni, weight_oi)


mixed_project.defvjp(lambda *inputs: (mixed_project(*inputs), inputs), _project_backward)
