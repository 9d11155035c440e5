"""Decode attention in plain XLA, for any device. It reads the cache in blocks, as far as the longest sequence goes.

Axes: l layer, s slot, g key heads, r query heads of one key head, c capacity, k keys of a block, d head size.
"""

import functools
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array, lax

from jtrain.kernels import hints
from jtrain.kernels.attention.flash import MASKED_MAXIMUM

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


@dataclass(frozen=True)
class XlaDecode:
    block: int
    """It divides the capacity."""

    def __call__(self, q_sgrd: Array, k_lsgcd: Array, v_lsgcd: Array, layer: Array, lengths_s: Array) -> Array:
        slots, groups, _, head_dim = q_sgrd.shape

        def visit(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, maximum, total = carry
            start, size = (layer, 0, 0, j * self.block, 0), (1, slots, groups, self.block, head_dim)
            k_sgkd, v_sgkd = (lax.dynamic_slice(x, start, size)[0] for x in (k_lsgcd, v_lsgcd))
            filled_sk = j * self.block + jnp.arange(self.block) < lengths_s[:, None]
            scores = _einsum("sgrd,sgkd->sgrk", q_sgrd, k_sgkd) * head_dim**-0.5
            scores = jnp.where(filled_sk[:, None, None], scores, -jnp.inf)
            new_maximum = jnp.maximum(maximum, scores.max(-1))
            weights, decay = jnp.exp(scores - new_maximum[..., None]), jnp.exp(maximum - new_maximum)
            values = _einsum("sgrk,sgkd->sgrd", weights.astype(v_sgkd.dtype), v_sgkd)
            return out * decay[..., None] + values, new_maximum, total * decay + weights.sum(-1)

        zeros = jnp.zeros(q_sgrd.shape, jnp.float32)
        start = (zeros, zeros[..., 0] + MASKED_MAXIMUM, zeros[..., 0])
        with hints.trips(k_lsgcd.shape[3] // self.block):
            out, _, total = lax.fori_loop(0, (lengths_s.max() + self.block - 1) // self.block, visit, start)
        return (out / jnp.maximum(total, 1)[..., None]).astype(q_sgrd.dtype)  # only an empty slot's total is below 1
