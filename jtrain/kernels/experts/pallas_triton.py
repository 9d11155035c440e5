"""The grouped matmul in Pallas, lowered through Triton, for compute capability 8.0 and up.

A program of a product takes one tile of rows and some columns, and reads its expert's matrix where it lies. NF4 is
decoded inside the product, so no dense expert ever exists. A program of the weight's gradient owns a block of one
expert's matrix, and walks that expert's rows. Nothing is accumulated with atomics, so gradients repeat exactly.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jtrain.kernels import hints
from jtrain.kernels.dispatch import dot
from jtrain.kernels.experts.groups import SMALLEST_TILE, Groups
from jtrain.kernels.experts.matmul import Matrices
from jtrain.kernels.nf4 import pallas_triton as nf4
from jtrain.kernels.nf4.format import BLOCK, LEVELS
from jtrain.parameters import size_in_bytes

Ref = Any


@jax.tree_util.register_static
@dataclass(frozen=True)
class TritonExperts:
    interpret: bool

    def product(self, x: Array, matrices: Matrices, groups: Groups, transposed: bool) -> Array:
        rows, columns = groups.tile_rows, matrices.shape[0 if transposed else 1]
        if matrices.scales is None:
            multiply, x, arrays = _dense_product, _padded(x, 1), [_padded(matrices.values, 2)]
            block = math.gcd(arrays[0].shape[1 if transposed else 2], _largest_block(x))
            options = _options(rows, block)
        else:
            multiply, arrays = _nf4_product, [matrices.values, matrices.scales, jnp.asarray(LEVELS)]
            most_rows, warps = nf4.tokens_and_warps(rows, x.dtype)
            rows, block = min(rows, most_rows), nf4.tile_rows(matrices.values) if transposed else BLOCK
            options = triton.CompilerParams(num_warps=warps, num_stages=3)
        blocks, tiles = pl.cdiv(columns, block), [groups.experts_t, groups.used_tiles[None], matrices.first[None]]
        call = pl.pallas_call(
            functools.partial(_product_kernel, multiply, transposed, groups.tile_rows // rows, blocks),
            name="experts_forward" if transposed else "experts_backward",
            # Neighbouring programs share their rows, and one expert's matrix stays in the cache for its next tile.
            grid=(len(x) // rows * blocks,),
            in_specs=[pl.BlockSpec((rows, x.shape[1]), lambda p: (p // blocks, 0)), _whole(tiles), _whole(arrays)],
            out_specs=pl.BlockSpec((rows, block), lambda p: (p // blocks, p % blocks)),
            out_shape=jax.ShapeDtypeStruct((len(x), blocks * block), x.dtype),
            compiler_params=options,
            interpret=self.interpret,
        )
        read = min(len(groups.experts_t), len(groups.stops_e)) * sum(size_in_bytes(a) // len(a) for a in arrays[:2])
        with hints.traffic(read + (x.size + len(x) * columns) * x.dtype.itemsize), hints.flops(2 * x.size * columns):
            return call(x, tiles, arrays)[:, :columns]

    def weight_gradient(self, d_ro: Array, x_ri: Array, groups: Groups) -> Array:
        (rows, outputs), inputs = d_ro.shape, x_ri.shape[1]
        d_ro, x_ri = _padded(d_ro, 1), _padded(x_ri, 1)
        high, wide = (math.gcd(a.shape[1], _largest_block(a)) for a in (d_ro, x_ri))
        bounds = jnp.pad(groups.stops_e, (1, 0)) * groups.tile_rows
        call = pl.pallas_call(
            functools.partial(_weight_gradient_kernel, step=min(groups.tile_rows, _largest_block(x_ri) // 2)),
            name="experts_weights",
            grid=(x_ri.shape[1] // wide, d_ro.shape[1] // high, len(groups.stops_e)),
            in_specs=[
                pl.BlockSpec((rows, high), lambda i, o, e: (0, o)),
                pl.BlockSpec((rows, wide), lambda i, o, e: (0, i)),
                *_whole([bounds]),
            ],
            out_specs=pl.BlockSpec((None, high, wide), lambda i, o, e: (e, o, i)),
            out_shape=jax.ShapeDtypeStruct((len(groups.stops_e), d_ro.shape[1], x_ri.shape[1]), x_ri.dtype),
            compiler_params=_options(high, wide),
            interpret=self.interpret,
        )
        with hints.flops(2 * rows * outputs * inputs):
            return call(d_ro, x_ri, bounds)[:, :outputs, :inputs]


def _largest_block(x: Any) -> int:
    """Its sides in a matmul are this and half of it. They fit an L4's shared memory, and spill no registers."""
    return 32 if x.dtype == jnp.float32 else 128


def _options(height: int, width: int) -> triton.CompilerParams:
    """For a program that writes such a block. On an H100, a narrow one would spill with a third stage."""
    warps, stages = 8 if height * width > 64 * 128 else 4, 3 if min(height, width) > 32 else 2
    return triton.CompilerParams(num_warps=warps, num_stages=stages)


def _padded(x: Array, axes: int) -> Array:
    """Its last axes to what a GPU's matmul takes. Only a small LoRA rank, or a toy model, needs any."""
    return jnp.pad(x, [(0, -size % SMALLEST_TILE if axis >= x.ndim - axes else 0) for axis, size in enumerate(x.shape)])


def _whole(arrays: list[Array]) -> list[pl.BlockSpec]:
    return [pl.BlockSpec(x.shape, lambda *_, axes=x.ndim: (0,) * axes) for x in arrays]


def _product_kernel(
    multiply: Callable[..., None],
    transposed: bool,
    parts: int,
    blocks: int,
    x_ref: Ref,
    tile_refs: list,
    matrix_refs: list,
    out_ref: Ref,
) -> None:
    """A tile takes so many `parts` times `blocks` programs."""
    experts_ref, used_ref, first_ref = tile_refs
    tile, block = lax.div(pl.program_id(0), parts * blocks), lax.rem(pl.program_id(0), blocks)
    is_used = tile < used_ref[0]

    @pl.when(is_used)
    def _() -> None:
        multiply(x_ref, matrix_refs, first_ref[0], experts_ref[tile], block, transposed, out_ref)

    @pl.when(~is_used)
    def _() -> None:
        out_ref[...] = jnp.zeros(out_ref.shape, out_ref.dtype)


def _dense_product(
    x_ref: Ref, refs: list, first: Array, expert: Array, block: Array, transposed: bool, out_ref: Ref
) -> None:
    (values_ref,), depth = refs, math.gcd(x_ref.shape[1], _largest_block(x_ref) // 2)
    own = pl.ds(block * out_ref.shape[1], out_ref.shape[1])

    def add(step: Array, total: Array) -> Array:
        summed = pl.ds(step * depth, depth)
        matrix = values_ref[first + expert, own, summed].T if transposed else values_ref[first + expert, summed, own]
        return total + dot(x_ref[:, summed], matrix.astype(x_ref.dtype))

    total = lax.fori_loop(0, x_ref.shape[1] // depth, add, jnp.zeros(out_ref.shape, jnp.float32))
    out_ref[...] = total.astype(out_ref.dtype)


def _nf4_product(
    x_ref: Ref, refs: list, first: Array, expert: Array, block: Array, transposed: bool, out_ref: Ref
) -> None:
    codes_ref, scales_ref, levels_ref = refs
    height = nf4.tile_rows(codes_ref)
    depth = BLOCK if transposed else height

    def load(step: Array) -> tuple[Array, Array]:
        row, column = (block, step) if transposed else (step, block)
        rows, columns = pl.ds(row * height, height), pl.ds(column * (BLOCK // 2), BLOCK // 2)
        return codes_ref[first + expert, rows, columns], scales_ref[expert, rows, column]

    def multiply(step: Array, tile: Array) -> Array:
        return dot(x_ref[:, pl.ds(step * depth, depth)], tile.T if transposed else tile)

    nf4.sum_over_tiles(x_ref.shape[1] // depth, load, multiply, levels_ref, out_ref)


def _weight_gradient_kernel(d_ref: Ref, x_ref: Ref, bounds_ref: Ref, out_ref: Ref, step: int) -> None:
    def add(number: Array, total: Array) -> Array:
        rows = pl.ds(number * step, step)
        return total + dot(d_ref[rows, :].T, x_ref[rows, :])

    first, stop = (lax.div(bounds_ref[pl.program_id(2) + side], step) for side in (0, 1))
    out_ref[...] = lax.fori_loop(first, stop, add, jnp.zeros(out_ref.shape, jnp.float32)).astype(out_ref.dtype)
