"""Decode attention in plain XLA, for any device.

It lists the visible blocks of all slots, and reads as many at a time as there are slots. So its work follows the
sequences' mean length, not the longest.

Axes: l layer, s slot, g key heads, r query heads of one key head, c capacity, b blocks read at once, k keys of a block,
d head size.
"""

import functools
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.kernels import hints
from jtrain.kernels.attention.flash import MASKED_MAXIMUM

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


@dataclass(frozen=True)
class XlaDecode:
    block: int
    """It divides the capacity."""

    def __call__(
        self, q_sgrd: Array, k_lsgcd: Array, v_lsgcd: Array, layer: Array, starts_s: Array, lengths_s: Array
    ) -> Array:
        (slots, groups, _, head_dim), block = q_sgrd.shape, self.block
        counts_s = (lengths_s + block - 1) // block - starts_s // block
        stops_s = jnp.cumsum(counts_s)

        def visit(turn: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out_sgrd, maximum_sgr, total_sgr = carry
            # Past the end of the list are blocks beyond the last slot's length, which are masked like any others.
            numbers_b = turn * slots + jnp.arange(slots)
            slots_b = jnp.sum(numbers_b[:, None] >= stops_s[:-1], axis=1)
            starts_b = (numbers_b - (stops_s - counts_s - starts_s // block)[slots_b]) * block

            def read(cache_lsgcd: Array) -> Array:
                def one(slot: Array, start: Array) -> Array:
                    return lax.dynamic_slice(cache_lsgcd, (layer, slot, 0, start, 0), (1, 1, groups, block, head_dim))

                return jax.vmap(one)(slots_b, starts_b)[:, 0, 0]

            keys_bk = starts_b[:, None] + jnp.arange(block)
            visible_bk = (starts_s[slots_b, None] <= keys_bk) & (keys_bk < lengths_s[slots_b, None])
            scores = _einsum("bgrd,bgkd->bgrk", q_sgrd[slots_b], read(k_lsgcd)) * head_dim**-0.5
            scores = jnp.where(visible_bk[:, None, None], scores, -jnp.inf)
            is_own_sb = slots_b == jnp.arange(slots)[:, None]
            largest_sgr = jnp.where(is_own_sb[:, :, None, None], scores.max(-1), -jnp.inf).max(1)
            new_maximum_sgr = jnp.maximum(maximum_sgr, largest_sgr)
            weights, decay = (
                jnp.exp(scores - new_maximum_sgr[slots_b][..., None]),
                jnp.exp(maximum_sgr - new_maximum_sgr),
            )
            values_bgrd = _einsum("bgrk,bgkd->bgrd", weights.astype(v_lsgcd.dtype), read(v_lsgcd))
            # A product, since a scatter would add in any order on a GPU.
            by_slot = functools.partial(jnp.tensordot, is_own_sb.astype(jnp.float32), axes=1, precision="highest")
            out_sgrd = out_sgrd * decay[..., None] + by_slot(values_bgrd)
            return out_sgrd, new_maximum_sgr, total_sgr * decay + by_slot(weights.sum(-1))

        zeros = jnp.zeros(q_sgrd.shape, jnp.float32)
        start = (zeros, zeros[..., 0] + MASKED_MAXIMUM, zeros[..., 0])
        with hints.trips(k_lsgcd.shape[3] // block):
            out, _, total = lax.fori_loop(0, (stops_s[-1] + slots - 1) // slots, visit, start)
        return (out / jnp.maximum(total, 1)[..., None]).astype(q_sgrd.dtype)  # only an empty slot's total is below 1
