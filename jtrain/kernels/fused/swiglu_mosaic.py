"""SwiGLU in a matmul's epilogue, in Pallas, lowered through Mosaic GPU, for compute capability 9.0.

A program is one warpgroup, which multiplies one tile and then finishes it. It takes under half of a multiprocessor's
shared memory and registers, so two run on each, and one's epilogue hides behind the other's matmul.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jtrain.kernels import hints
from jtrain.kernels.attention.mosaic_pipeline import interpreter

Ref = Any

_TILE = 128
_SLAB = 64  # columns that fill one swizzled row of shared memory
_STAGES = 3
_TILES_IN_A_BAND = 16
_SWIZZLED = (plgpu.TilingTransform((8, _SLAB)), plgpu.SwizzleTransform(128))


@dataclass(frozen=True)
class MosaicSwiglu:
    interpret: bool

    def forward(self, x_nd: Array, gate_up_gd: Array) -> tuple[Array, Array]:
        inner = len(gate_up_gd) // 2
        return self._launch(_forward_kernel, inner, _SLAB, 2 * gate_up_gd.size, gate_up_gd, x_nd)

    def backward(self, d_out_nd: Array, down_di: Array, gate_up_ng: Array) -> tuple[Array, Array]:
        return self._launch(_backward_kernel, down_di.shape[1], _TILE, 2 * down_di.size, down_di, d_out_nd, gate_up_ng)

    def _launch(
        self, kernel: Callable[..., None], inner: int, columns: int, flops: int, weight: Array, *of_tokens: Array
    ) -> tuple[Array, Array]:
        """A program finishes so many `columns` of the activation. `flops` are for one token."""
        tokens, dtype = len(of_tokens[0]), weight.dtype
        tiles = pl.cdiv(tokens, _TILE)
        # Programs that run together share a band of tokens and a few of the weight's tiles, which stay in the L2 cache.
        band = next(size for size in range(_TILES_IN_A_BAND, 0, -1) if tiles % size == 0)
        call = plgpu.kernel(
            functools.partial(kernel, band=band),
            out_type=[jax.ShapeDtypeStruct((tiles * _TILE, size), dtype) for size in (2 * inner, inner)],
            grid=(tiles // band, inner // columns, band),
            grid_names=("band", "column", "row"),
            kernel_name=f"swiglu{kernel.__name__.removesuffix('_kernel')}",
            compiler_params=plgpu.CompilerParams(
                approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
            ),
            interpret=interpreter() if self.interpret else None,
        )
        padded = [jnp.pad(x, ((0, tiles * _TILE - tokens), (0, 0))) for x in of_tokens]
        with hints.flops(tiles * _TILE * flops):
            of_gate_up, inner_ni = call(*padded, weight)
        return of_gate_up[:tokens], inner_ni[:tokens]


def _forward_kernel(x_ref: Ref, weight_ref: Ref, gate_up_ref: Ref, inner_ref: Ref, *, band: int) -> None:
    """Half of the tile's columns are gate's, and half are the same ones of up."""
    rows, first = _own_rows(band), lax.axis_index("column") * _SLAB
    halves = pl.ds(first, _SLAB), pl.ds(inner_ref.shape[1] + first, _SLAB)

    def copies(depth: Any, left: Ref, right: Ref) -> list[tuple[Ref, Ref]]:
        weights = [(weight_ref.at[half, depth], right.at[pl.ds(i * _SLAB, _SLAB)]) for i, half in enumerate(halves)]
        return [(x_ref.at[rows, depth], left), *weights]

    product = _multiply(copies, 3, x_ref, is_transposed=True).astype(x_ref.dtype)

    def finish(buffers: Ref) -> None:
        gate, up = product[:, :_SLAB], product[:, _SLAB:]
        exact = gate.astype(jnp.float32)
        places = gate_up_ref.at[rows, halves[0]], gate_up_ref.at[rows, halves[1]], inner_ref.at[rows, halves[0]]
        _write(buffers, (gate, up, exact * _sigmoid(exact) * up.astype(jnp.float32)), places)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    pl.run_scoped(finish, plgpu.SMEM((3, _TILE, _SLAB), x_ref.dtype, transforms=_SWIZZLED))


def _backward_kernel(
    d_out_ref: Ref, gate_up_ref: Ref, down_ref: Ref, d_gate_up_ref: Ref, inner_ref: Ref, *, band: int
) -> None:
    rows, first, dtype = _own_rows(band), lax.axis_index("column") * _TILE, d_out_ref.dtype

    def copies(depth: Any, left: Ref, right: Ref) -> list[tuple[Ref, Ref]]:
        return [(d_out_ref.at[rows, depth], left), (down_ref.at[depth, pl.ds(first, _TILE)], right)]

    d_inner = _multiply(copies, 2, d_out_ref, is_transposed=False)
    corners = list(itertools.product(range(0, _TILE, _SLAB), repeat=2))  # a whole tile at once would spill registers

    def places(ref: Ref, row: int, column: int) -> list[Ref]:
        starts = range(0, ref.shape[1], inner_ref.shape[1])
        return [ref.at[pl.ds(rows.start + row, _SLAB), pl.ds(start + first + column, _SLAB)] for start in starts]

    def finish(buffers: Ref, filled: Ref) -> None:
        for part, corner in enumerate(corners):
            for half, source in enumerate(places(gate_up_ref, *corner)):
                plgpu.copy_gmem_to_smem(source, buffers.at[part, half], filled.at[part])
        for part, (row, column) in enumerate(corners):
            plgpu.barrier_wait(filled.at[part])
            gate, up = (buffers[part, half].astype(jnp.float32) for half in range(2))
            d, sigmoid = d_inner[row : row + _SLAB, column : column + _SLAB], _sigmoid(gate)
            silu = gate * sigmoid
            results = d * up * (sigmoid + silu * (1 - sigmoid)), d * silu, silu * up
            _write(buffers.at[part], results, places(d_gate_up_ref, row, column) + places(inner_ref, row, column))
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    buffers = plgpu.SMEM((len(corners), 3, _SLAB, _SLAB), dtype, transforms=_SWIZZLED)
    pl.run_scoped(finish, buffers, plgpu.Barrier(num_arrivals=2, num_barriers=len(corners)))


def _sigmoid(x: Array) -> Array:
    """An exact division takes ten times the instructions."""
    root = lax.rsqrt(1 + jnp.exp(-x))
    return root * root


def _own_rows(band: int) -> Any:
    return pl.ds((lax.axis_index("band") * band + lax.axis_index("row")) * _TILE, _TILE)


def _multiply(copies: Callable[..., list[tuple[Ref, Ref]]], count: int, left_ref: Ref, is_transposed: bool) -> Array:
    """One tile of a product. `copies` names the `count` sources and buffers of a slab of the contracted axis."""
    steps = left_ref.shape[1] // _SLAB

    def run(total: Ref, lefts: Ref, rights: Ref, filled: Ref) -> Array:
        def fill(step: Any) -> None:
            stage = lax.rem(step, _STAGES)
            for source, buffer in copies(pl.ds(step * _SLAB, _SLAB), lefts.at[stage], rights.at[stage]):
                plgpu.copy_gmem_to_smem(source, buffer, filled.at[stage])

        def multiply(step: Array) -> None:
            stage = lax.rem(step, _STAGES)
            plgpu.barrier_wait(filled.at[stage])
            right = rights.at[stage]
            plgpu.wgmma(total, lefts.at[stage], right.transpose((1, 0)) if is_transposed else right)
            plgpu.wgmma_wait(1)  # the step before has finished with its stage
            pl.when((step > 0) & (step - 1 + _STAGES < steps))(lambda: fill(step - 1 + _STAGES))

        for step in range(min(_STAGES, steps)):
            fill(step)
        pl.loop(0, steps)(multiply)
        return total[...]

    shapes = (_TILE, _SLAB), (_TILE, _SLAB) if is_transposed else (_SLAB, _TILE)
    stages = (plgpu.SMEM((_STAGES, *shape), left_ref.dtype, transforms=_SWIZZLED) for shape in shapes)

    def with_stages(*refs: Ref) -> Array:
        return pl.run_scoped(lambda total: run(total, *refs), plgpu.ACC((_TILE, _TILE), jnp.float32))

    return pl.run_scoped(with_stages, *stages, plgpu.Barrier(num_arrivals=count, num_barriers=_STAGES))


def _write(buffers: Ref, values: Sequence[Array], places: Sequence[Ref]) -> None:
    for i, value in enumerate(values):
        buffers[i] = value.astype(buffers.dtype)
    plgpu.commit_smem()
    for i, place in enumerate(places):
        plgpu.copy_smem_to_gmem(buffers.at[i], place)
