"""Rounding fp32 master weights for arithmetic in 16 bits.

A fine-tune starts exactly on bf16 values, and its first updates are far smaller than the gap to the next. Rounded to
the nearest, most weights would seem not to move, and the gradient would be that of the base model. Rounded
stochastically, each update shows on average. The noise is a hash of the value itself, so a weight rounds the same way
in the recomputed forward pass, on any number of devices, in validation and in an export.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jtrain.nn.names import decays, is_adapter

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
