"""Rounding fp32 master weights for arithmetic in 16 bits.

A fine-tune starts exactly on bf16 values, and its first updates are far smaller than the gap to the next. Rounded to
the nearest, most weights would seem not to move, and the gradient would be that of the base model. Rounded
stochastically, each update shows on average. The noise is a hash of the value itself, so a weight rounds the same way
in the recomputed forward pass, on any number of devices, in validation and in an export.

Weights and moments that are stored in bf16 and updated in fp32.

Rounded to the nearest value, an update below 1/512 of a weight would vanish. Rounded stochastically, it survives on
average.
"""

import zlib
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jtrain.parameters import decays, is_adapter

Values = TypeVar("Values", jax.Array, np.ndarray)

_GOLDEN_RATIO = np.uint32(0x9E3779B1)  # Knuth's multiplicative hash: the product's top bits depend on all of a value's


def needs_rounding(name: str, weight: Any, dtype: jnp.dtype) -> bool:
    """Whether it is the master copy of a matrix. An adapter starts at zero or at random, and so hides no update."""
    is_master = isinstance(weight, jax.Array | jax.ShapeDtypeStruct) and weight.dtype == jnp.float32
    return is_master and dtype != jnp.float32 and decays(name) and not is_adapter(name)


def round_master(weight: Values, dtype: jnp.dtype) -> Values:
    """In fp32 still: one of each value's two neighbours in `dtype`, the nearer the likelier."""
    if weight.dtype != jnp.float32:
        return weight
    bits, dropped = weight.view(np.uint32), jnp.finfo(jnp.float32).nmant - jnp.finfo(dtype).nmant
    noisy = bits + ((bits * _GOLDEN_RATIO) >> (32 - dropped))
    return (noisy & np.uint32(2**32 - 2**dropped)).view(np.float32)


Tree = TypeVar("Tree")


def to_fp32(tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x, tree)


def round_stochastically(tree: Tree, like: Tree, step: Array) -> Tree:
    """`tree` in the types of `like`. The noise depends only on the step, the array's name and the element's index."""

    def narrow(path: tuple, x: Array, stored: Any) -> Array:
        if x.dtype == stored.dtype:
            return x
        stream = _mixed(_mixed(step.astype(jnp.uint32)) ^ np.uint32(zlib.crc32(jax.tree_util.keystr(path).encode())))
        noise = _mixed(_indices(x.shape) ^ stream) >> 16
        return lax.bitcast_convert_type(
            ((lax.bitcast_convert_type(x, jnp.uint32) + noise) >> 16).astype(jnp.uint16), stored.dtype
        )

    return jax.tree.map_with_path(narrow, tree, like)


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
