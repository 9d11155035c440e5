"""Picks the decode attention backend, and checks it on the device."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jtrain.kernels import dispatch
from jtrain.kernels.decode import reference
from jtrain.kernels.decode.xla import XlaDecode
from jtrain.kernels.gpus import Hardware, register_with_triton

DecodeAttention = Callable[[Array, Array, Array, Array, Array, Array], Array]
"""Takes queries `[slot, key head, query head, head size]`, the keys and the values of all layers as
`[layer, slot, key head, capacity, head size]`, the layer's number, and each slot's first visible position and its
length. An empty slot gives 0."""

CAPACITY_MULTIPLE = 256
"""Every backend's block divides it."""

_CHECKED_STARTS = (0, 0, 0, 0, CAPACITY_MULTIPLE + 70)
_CHECKED_LENGTHS = (1, 200, 0, 3 * CAPACITY_MULTIPLE - 1, 2 * CAPACITY_MULTIPLE + 9)


class Heads(NamedTuple):
    heads: int
    kv_heads: int
    head_dim: int
    dtype: jnp.dtype


def load_decode(name: str, hardware: Hardware) -> DecodeAttention:
    if name == "xla":
        return XlaDecode(block=CAPACITY_MULTIPLE if hardware.is_gpu else 64)
    from jtrain.kernels.decode.pallas_triton import TritonDecode

    register_with_triton(hardware)
    return TritonDecode(interpret=not hardware.is_gpu)


def decode_backends(hardware: Hardware, heads: Heads, *, present: bool = True) -> dispatch.Backends[DecodeAttention]:
    """The backends that suit the heads. Nothing is run on hardware that is not `present`."""
    is_tile = heads.head_dim >= 16 and heads.head_dim.bit_count() == 1
    check = functools.partial(check_decode, heads=heads) if present else None
    load = functools.partial(load_decode, hardware=hardware)
    return dispatch.Backends("decode", hardware, ("pallas", "xla") if is_tile else ("xla",), load, check, "attention")


def check_decode(attention: DecodeAttention, heads: Heads) -> None:
    """Compares with the reference on slots that are empty, short, almost full and windowed, in a second layer."""
    random, slots = np.random.default_rng(0), len(_CHECKED_LENGTHS)
    queries = (slots, heads.kv_heads, heads.heads // heads.kv_heads, heads.head_dim)
    cache = (2, slots, heads.kv_heads, 3 * CAPACITY_MULTIPLE, heads.head_dim)
    inputs = [random.standard_normal(shape, np.float32).astype(heads.dtype) for shape in (queries, cache, cache)]
    inputs += [np.array(x, np.int32) for x in (1, _CHECKED_STARTS, _CHECKED_LENGTHS)]
    with dispatch.matmul_precision(heads.dtype):
        results = jax.jit(attention)(*inputs), jax.jit(reference.attention)(*inputs)
    dispatch.require_close({"output": results}, heads.dtype)
