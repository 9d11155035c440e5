"""Stochastic rounding from fp32 to 16 bits: of master weights for the arithmetic, and of a state that is kept in bf16.

Rounded to the nearest value, a change of less than 1/512 of a weight vanishes in bf16. Rounded stochastically, it
survives on average.
"""

import zlib
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jtrain.parameters import Parameter

Values = TypeVar("Values", jax.Array, np.ndarray)
Tree = TypeVar("Tree")

_GOLDEN_RATIO = np.uint32(0x9E3779B1)  # Knuth's multiplicative hash: the product's top bits depend on all of a value's


def needs_rounding(parameter: Parameter, weight: Any, dtype: jnp.dtype) -> bool:
    """Whether it is the master copy of a matrix. An adapter starts at zero or at random, and so hides no update."""
    is_master = isinstance(weight, jax.Array | jax.ShapeDtypeStruct) and weight.dtype == jnp.float32
    return is_master and dtype != jnp.float32 and parameter.allows_16_bits and not parameter.adapts


def round_master(weight: Values, dtype: jnp.dtype) -> Values:
    """One of each value's two neighbours in `dtype`, the nearer the likelier. The result is still fp32.

    A fine-tune starts exactly on bf16 values, so rounded to the nearest, its gradient would long be the base model's.
    The noise is a hash of the value itself, so a weight rounds the same way in the recomputed forward pass, on any
    number of devices, in validation and in an export.
    """
    if weight.dtype != jnp.float32:
        return weight
    bits, dropped = weight.view(np.uint32), jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant
    noisy = bits + ((bits * _GOLDEN_RATIO) >> (32 - dropped))
    return (noisy & np.uint32(2**32 - 2**dropped)).view(np.float32)


def to_fp32(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, tree)


def round_stochastically(tree: Tree, like: Tree, step: Array) -> Tree:
    """`tree` in the types of `like`. The noise depends only on the step, the array's path and the element's index."""

    def round_array(path: tuple, x: Array, stored: Any) -> Array:
        if x.dtype == stored.dtype:
            return x
        stream = _mixed(_mixed(step.astype(jnp.uint32)) ^ np.uint32(zlib.crc32(jax.tree_util.keystr(path).encode())))
        noise = _mixed(_indices(x.shape) ^ stream) >> 16
        return lax.bitcast_convert_type(
            ((lax.bitcast_convert_type(x, jnp.uint32) + noise) >> 16).astype(jnp.uint16), stored.dtype
        )

    return jax.tree.map_with_path(round_array, tree, like)


def _indices(shape: tuple[int, ...]) -> Array:
    flat = jnp.uint32(0)
    for axis, size in enumerate(shape):
        flat = flat * np.uint32(size) + lax.broadcasted_iota(jnp.uint32, shape, axis)
    return flat


def _mixed(x: Array) -> Array:
    """MurmurHash3's finaliser. It takes far fewer operations than `jax.random`, and each weight needs three draws."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
