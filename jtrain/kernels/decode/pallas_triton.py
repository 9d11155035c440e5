"""Decode attention in Pallas, lowered through Triton, for compute capability 8.0 and up.

A program takes the query heads of one key head in one slot, and reads only the blocks that this slot can see,
straight from the whole cache. Few slots would leave most of the GPU idle, so a slot's blocks are then split among
several programs, whose results are merged by their log-sum-exp (Flash-Decoding, Dao et al. 2023).

Axes: l layer, s slot, g key heads, r query heads of one key head, p part, c capacity, d head size.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jtrain.kernels import hints
from jtrain.kernels.attention.flash import LOG2_E, MASKED_MAXIMUM
from jtrain.kernels.dispatch import dot

Ref = Any

_SMALLEST_TILE = 16  # of a matmul's sides
_BLOCK_BYTES = 16 << 10
_LARGEST_BLOCK = 64
_ENOUGH_PROGRAMS = 256
_LEAST_BLOCKS_IN_A_PART = 4


@dataclass(frozen=True)
class TritonDecode:
    interpret: bool

    def __call__(
        self, q_sgrd: Array, k_lsgcd: Array, v_lsgcd: Array, layer: Array, starts_s: Array, lengths_s: Array
    ) -> Array:
        slots, groups, repeats, head_dim = q_sgrd.shape
        layers, _, _, capacity, _ = k_lsgcd.shape
        block = max(_SMALLEST_TILE, min(_LARGEST_BLOCK, _BLOCK_BYTES // (head_dim * q_sgrd.dtype.itemsize)))
        parts = min(pl.cdiv(_ENOUGH_PROGRAMS, slots * groups), pl.cdiv(capacity, _LEAST_BLOCKS_IN_A_PART * block))
        cache = pl.BlockSpec((layers, None, None, capacity, head_dim), lambda s, g, p: (0, s, g, 0, 0))
        call = pl.pallas_call(
            functools.partial(_kernel, block=block, parts=parts),
            name="decode_attention",
            grid=(slots, groups, parts),
            in_specs=[
                pl.BlockSpec((None, None, repeats, head_dim), lambda s, g, p: (s, g, 0, 0)),
                cache,
                cache,
                pl.BlockSpec((None,), lambda s, g, p: (0,)),
                *[pl.BlockSpec((None,), lambda s, g, p: (s,))] * 2,
            ],
            out_specs=[
                pl.BlockSpec((None, None, None, repeats, head_dim), lambda s, g, p: (s, g, p, 0, 0)),
                pl.BlockSpec((None, None, None, repeats), lambda s, g, p: (s, g, p, 0)),
            ],
            out_shape=[
                jax.ShapeDtypeStruct((slots, groups, parts, repeats, head_dim), q_sgrd.dtype),
                jax.ShapeDtypeStruct((slots, groups, parts, repeats), jnp.float32),
            ],
            compiler_params=triton.CompilerParams(num_warps=4, num_stages=2),
            interpret=self.interpret,
        )
        with hints.flops(4 * q_sgrd.size * capacity):
            out_sgprd, lse_sgpr = call(q_sgrd, k_lsgcd, v_lsgcd, layer[None], starts_s, lengths_s)
        weights_sgpr = jnp.exp2(lse_sgpr - lse_sgpr.max(2, keepdims=True))
        shares_sgpr = weights_sgpr / weights_sgpr.sum(2, keepdims=True)
        return (shares_sgpr[..., None] * out_sgprd).sum(2).astype(q_sgrd.dtype)


def _kernel(
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    layer_ref: Ref,
    start_ref: Ref,
    length_ref: Ref,
    out_ref: Ref,
    lse_ref: Ref,
    block: int,
    parts: int,
) -> None:
    repeats, head_dim = q_ref.shape
    rows = max(_SMALLEST_TILE, pl.next_power_of_2(repeats))  # of a tile, which masks keep within the arrays
    tile, is_query = (jnp.arange(rows)[:, None], jnp.arange(head_dim)[None, :]), jnp.arange(rows) < repeats
    q_rd = triton.load(q_ref.at[tile], mask=is_query[:, None], other=0)
    layer, first_key, length = layer_ref[...], start_ref[...], length_ref[...]

    def visit(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, maximum, total = carry
        keys = pl.ds(j * block, block)
        scores = dot(q_rd, k_ref[layer, keys, :].T) * (head_dim**-0.5 * LOG2_E)
        places = j * block + jnp.arange(block)
        scores = jnp.where(((first_key <= places) & (places < length))[None, :], scores, -jnp.inf)
        new_maximum = jnp.maximum(maximum, scores.max(1))
        weights, decay = jnp.exp2(scores - new_maximum[:, None]), jnp.exp2(maximum - new_maximum)
        values = dot(weights.astype(q_rd.dtype), v_ref[layer, keys, :])
        return out * decay[:, None] + values, new_maximum, total * decay + weights.sum(1)

    skipped, part = lax.div(first_key, block), pl.program_id(2)
    blocks = pl.cdiv(length, block) - skipped
    first, stop = (skipped + lax.div(blocks * number, parts) for number in (part, part + 1))
    zeros = jnp.zeros(rows, jnp.float32)
    start = jnp.zeros((rows, head_dim), jnp.float32), zeros + MASKED_MAXIMUM, zeros
    out, maximum, total = lax.fori_loop(first, stop, visit, start)
    total = jnp.maximum(total, 1)  # only that of a part with no block is below 1
    triton.store(out_ref.at[tile], (out / total[:, None]).astype(out_ref.dtype), mask=is_query[:, None])
    triton.store(lse_ref.at[jnp.arange(rows)], maximum + jnp.log2(total), mask=is_query)
