"""Sorting tokens into tiles of rows that each have one expert, and back. No token is dropped.

Each expert's rows are padded to whole tiles. The arrays are sized for the worst case, and the tiles that stay empty at
their end take no work. Rows move only by gathers, in both passes, so that gradients repeat exactly.

Axes: n tokens, k experts of a token, e expert, r row, t tile, d features.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

SMALLEST_TILE, LARGEST_TILE = 16, 128


def tiling(tokens: int, per_token: int, experts: int) -> tuple[int, int]:
    """The most tiles that any routing needs, and the rows of one: up to half of an expert's mean."""
    picks = tokens * per_token
    rows = min(max(1 << (picks // experts // 4).bit_length(), SMALLEST_TILE), LARGEST_TILE)
    return (picks + min(picks, experts) * (rows - 1)) // rows, rows


class Groups(NamedTuple):
    rows_nk: Array
    """Past the last row for a token that has no expert."""
    picks_r: Array
    """Each row's flat index into `[n, k]`. Past the last for padding."""
    experts_t: Array
    stops_e: Array
    """The tile after each expert's last."""

    @classmethod
    def of(cls, experts_nk: Array, experts: int) -> "Groups":
        """A token's experts differ from each other. One with the number `experts` is none."""
        tiles, size = tiling(len(experts_nk), experts_nk.shape[1], experts)
        is_picked_ne = (experts_nk[:, :, None] == jnp.arange(experts)).any(1)
        ranks_ne = jnp.cumsum(is_picked_ne, axis=0, dtype=jnp.int32)
        counts_e = (ranks_ne[-1] + size - 1) // size
        stops_e = jnp.cumsum(counts_e)
        rows_ne = (stops_e - counts_e) * size + ranks_ne - 1
        rows_nk = jnp.take_along_axis(rows_ne, experts_nk, axis=1, mode="fill", fill_value=tiles * size)
        picks_r = jnp.full(tiles * size, rows_nk.size).at[rows_nk.ravel()].set(jnp.arange(rows_nk.size), mode="drop")
        return cls(rows_nk, picks_r, jnp.sum(jnp.arange(tiles)[:, None] >= stops_e[:-1], axis=1), stops_e)

    @property
    def tile_rows(self) -> int:
        return len(self.picks_r) // len(self.experts_t)

    @property
    def used_tiles(self) -> Array:
        return self.stops_e[-1]

    def spread(self, x_nd: Array) -> Array:
        """`[r, d]`: each token in all its rows, and zeros in the others."""
        return _spread(x_nd, self.picks_r // self.rows_nk.shape[1], self.rows_nk)

    def spread_picks(self, values_nk: Array) -> Array:
        """`[r, 1]`: each value in its own row."""
        return _spread(values_nk.reshape(-1, 1), self.picks_r, self.rows_nk.reshape(-1, 1))

    def summed(self, y_rd: Array) -> Array:
        """`[n, d]`: the sum of each token's rows."""
        return _summed(y_rd, self.picks_r // self.rows_nk.shape[1], self.rows_nk)


@jax.custom_vjp
def _spread(x_nd: Array, tokens_r: Array, rows_nk: Array) -> Array:
    return x_nd.at[tokens_r].get(mode="fill", fill_value=0)


@jax.custom_vjp
def _summed(y_rd: Array, tokens_r: Array, rows_nk: Array) -> Array:
    return y_rd.at[rows_nk].get(mode="fill", fill_value=0).sum(1, dtype=jnp.float32).astype(y_rd.dtype)


_spread.defvjp(lambda x, *places: (_spread(x, *places), places), lambda places, d: (_summed(d, *places), None, None))
_summed.defvjp(lambda y, *places: (_summed(y, *places), places), lambda places, d: (_spread(d, *places), None, None))
