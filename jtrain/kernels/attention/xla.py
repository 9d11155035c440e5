"""Blockwise attention in plain XLA, for any device. Memory is linear in the length.

Axes: b batch, g key heads, r query heads of one key head, q queries, k keys, d head size.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jtrain.kernels import hints
from jtrain.kernels.attention.flash import MASKED_MAXIMUM, Segments

_einsum = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)


@dataclass(frozen=True)
class XlaAttention:
    largest_block: int

    def padded_shape(self, length: int, head_dim: int, dtype: jnp.dtype) -> tuple[int, int]:
        blocks = math.ceil(length / self.largest_block)
        return blocks * math.ceil(length / blocks), head_dim

    def forward(self, q: Array, k: Array, v: Array, segments: Segments, scale: float) -> tuple[Array, Array]:
        blocks = math.ceil(q.shape[1] / self.largest_block)
        q_blocks, k_blocks, v_blocks = (_split(x, blocks, k.shape[2]) for x in (q, k, v))

        def attend(i: Array) -> tuple[Array, Array]:
            q_bgrqd = q_blocks[i]

            def visit(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                out, maximum, total = carry
                scores = _scores(q_bgrqd, k_blocks[j, :, :, 0], segments, i, j, scale)
                new_maximum = jnp.maximum(maximum, scores.max(-1))
                weights, decay = jnp.exp(scores - new_maximum[..., None]), jnp.exp(maximum - new_maximum)
                values = _einsum("bgrqk,bgkd->bgrqd", weights.astype(v.dtype), v_blocks[j, :, :, 0])
                return out * decay[..., None] + values, new_maximum, total * decay + weights.sum(-1)

            zeros = jnp.zeros(q_bgrqd.shape, jnp.float32)
            start = (zeros, zeros[..., 0] + MASKED_MAXIMUM, zeros[..., 0])
            out, maximum, total = _walk_keys(visit, start, segments, i, blocks)
            return (out / total[..., None]).astype(q.dtype), maximum + jnp.log(total)

        out, lse = lax.map(attend, jnp.arange(blocks))
        return _join(out), _join(lse[..., None])[..., 0].transpose(0, 2, 1)

    def backward(
        self, q: Array, k: Array, v: Array, segments: Segments, scale: float, lse: Array, d_out: Array, delta: Array
    ) -> tuple[Array, Array, Array]:
        blocks = math.ceil(q.shape[1] / self.largest_block)
        split = functools.partial(_split, blocks=blocks, groups=k.shape[2])
        k_blocks, v_blocks = split(k)[:, :, :, 0], split(v)[:, :, :, 0]
        lse, delta = (x.transpose(0, 2, 1)[..., None] for x in (lse, delta))

        def query_block(dkv: tuple[Array, Array], block: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
            i, q_bgrqd, d_out_bgrqd, lse_bgrq1, delta_bgrq1 = block

            def visit(j: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
                dq, dk, dv = carry
                weights = jnp.exp(_scores(q_bgrqd, k_blocks[j], segments, i, j, scale) - lse_bgrq1)
                d_weights = _einsum("bgrqd,bgkd->bgrqk", d_out_bgrqd, v_blocks[j])
                d_scores = (weights * (d_weights - delta_bgrq1) * scale).astype(q.dtype)
                return (
                    dq + _einsum("bgrqk,bgkd->bgrqd", d_scores, k_blocks[j]),
                    dk.at[j].add(_einsum("bgrqd,bgrqk->bgdk", q_bgrqd, d_scores)),
                    dv.at[j].add(_einsum("bgrqd,bgrqk->bgdk", d_out_bgrqd, weights.astype(q.dtype))),
                )

            start = (jnp.zeros(q_bgrqd.shape, jnp.float32), *dkv)
            dq, dk, dv = _walk_keys(visit, start, segments, i, blocks)
            return (dk, dv), dq.astype(q.dtype)

        # Summed transposed, so that it is the queries that get transposed for the product, not the larger scores.
        zeros = jnp.zeros(k_blocks.mT.shape, jnp.float32)
        (dk, dv), dq = lax.scan(query_block, (zeros, zeros), (jnp.arange(blocks), *map(split, (q, d_out, lse, delta))))
        return _join(dq), _join(dk.mT[:, :, :, None]).astype(k.dtype), _join(dv.mT[:, :, :, None]).astype(v.dtype)


def _split(x_bthd: Array, blocks: int, groups: int) -> Array:
    """To `[block, b, g, r, q, d]`."""
    batch, length, heads, head_dim = x_bthd.shape
    x = x_bthd.reshape(batch, blocks, length // blocks, groups, heads // groups, head_dim)
    return x.transpose(1, 0, 3, 4, 2, 5)


def _join(x: Array) -> Array:
    blocks, batch, groups, repeats, size, head_dim = x.shape
    return x.transpose(1, 0, 4, 2, 3, 5).reshape(batch, blocks * size, groups * repeats, head_dim)


def _walk_keys(visit: Callable[[Array, Any], Any], carry: Any, segments: Segments, i: Array, blocks: int) -> Any:
    """Visits the key blocks that any sequence of the batch sees from query block `i`."""
    size = segments.starts.shape[1] // blocks
    first = segments.starts[:, i * size].min() // size
    with hints.trips((blocks + 1) / 2):
        if segments.prompts is None:
            return lax.fori_loop(first, i + 1, visit, carry)
        # The blocks between a prompt and the queries' own reply hold other replies.
        gap = jnp.minimum((segments.prompts.ends[:, (i + 1) * size - 1].max() + size - 1) // size, first)
        earliest = lax.dynamic_slice_in_dim(segments.prompts.starts, i * size, size, axis=1).min()
        start, skipped = jnp.minimum(earliest // size, gap), first - gap
        return lax.fori_loop(start, i + 1 - skipped, lambda j, carry: visit(j + (j >= gap) * skipped, carry), carry)


def _scores(q_bgrqd: Array, k_bgkd: Array, segments: Segments, i: Array, j: Array, scale: float) -> Array:
    size = k_bgkd.shape[2]
    visible_bqk = segments.visible(i * size, size, j * size + jnp.arange(size))
    return jnp.where(visible_bqk[:, None, None], _einsum("bgrqd,bgkd->bgrqk", q_bgrqd, k_bgkd) * scale, -jnp.inf)
