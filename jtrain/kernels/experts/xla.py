"""The grouped matmul in plain XLA, for any device: a loop over the used tiles, which fetches each one's matrix.

`lax.ragged_dot` would multiply every row by every expert.

Axes: e expert, t and u tiles of one turn, m rows of a tile, i inputs, o outputs.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.kernels import hints
from jtrain.kernels.experts.groups import Groups
from jtrain.kernels.experts.matmul import Matrices
from jtrain.kernels.mixed import mixed_einsum
from jtrain.kernels.nf4.format import decode


@jax.tree_util.register_static
@dataclass(frozen=True)
class XlaExperts:
    tiles_at_once: int

    def product(self, x: Array, matrices: Matrices, groups: Groups, transposed: bool) -> Array:
        x_tiles = x.reshape(len(groups.experts_t), groups.tile_rows, -1)

        def multiply(y_tiles: Array, first: Array, count: int, is_new_t: Array) -> Array:
            experts_t, x_tmd = (lax.dynamic_slice_in_dim(a, first, count) for a in (groups.experts_t, x_tiles))
            weights_toi = matrices.values[matrices.first + experts_t]
            if matrices.scales is not None:
                weights_toi = decode(weights_toi, matrices.scales[experts_t])
            y_tmd = jnp.einsum("tmi,toi->tmo" if transposed else "tmo,toi->tmi", x_tmd, weights_toi.astype(x.dtype))
            is_used_t = first + jnp.arange(count) < groups.used_tiles
            return lax.dynamic_update_slice_in_dim(y_tiles, jnp.where(is_used_t[:, None, None], y_tmd, 0), first, 0)

        zeros = jnp.zeros((*x_tiles.shape[:2], matrices.shape[0 if transposed else 1]), x.dtype)
        return self._over_tiles(multiply, zeros, groups).reshape(len(x), -1)

    def weight_gradient(self, d_ro: Array, x_ri: Array, groups: Groups) -> Array:
        tiled = groups.experts_t, *(a.reshape(len(groups.experts_t), groups.tile_rows, -1) for a in (d_ro, x_ri))

        def add(total_eoi: Array, first: Array, count: int, is_new_t: Array) -> Array:
            experts_t, d_tmo, x_tmi = (lax.dynamic_slice_in_dim(a, first, count) for a in tiled)
            d_tmo = jnp.where(is_new_t[:, None, None], d_tmo, 0)
            parts_toi = mixed_einsum(x_ri.dtype, "tmo,tmi->toi", d_tmo, x_tmi)
            if count > 1:  # an expert's first tile takes its sum, since a scatter would add them in any order
                is_same_tu = experts_t[:, None] == experts_t
                takes_tu = is_same_tu & (is_same_tu.argmax(1) == jnp.arange(count))[:, None]
                parts_toi = jnp.tensordot(takes_tu.astype(jnp.float32), parts_toi, axes=1, precision="highest")
            return total_eoi.at[experts_t].add(parts_toi)

        zeros = jnp.zeros((len(groups.stops_e), d_ro.shape[1], x_ri.shape[1]), jnp.float32)
        return self._over_tiles(add, zeros, groups).astype(x_ri.dtype)

    def _over_tiles(self, visit: Callable[[Array, Array, int, Array], Array], result: Array, groups: Groups) -> Array:
        """The last turn may overlap the one before. `visit` is told which of its tiles are used and not yet seen."""
        tiles = len(groups.experts_t)
        count = min(self.tiles_at_once, tiles)

        def turn(number: Array, result: Array) -> Array:
            first = jnp.minimum(number * count, tiles - count)
            numbers_t = first + jnp.arange(count)
            return visit(result, first, count, (number * count <= numbers_t) & (numbers_t < groups.used_tiles))

        with hints.trips(math.ceil(tiles / count)):
            return lax.fori_loop(0, (groups.used_tiles + count - 1) // count, turn, result)
