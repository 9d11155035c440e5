"""NF4 in Pallas, lowered through Triton, for compute capability 8.0 and up.

A tile of the weight is some rows of one block, so that each of its rows has one scale. The fused kernels decode a tile
once for each block of tokens. That wins while there are few tokens, and the product is bound by reading the weight;
with many, it is usually cheaper to decode the matrix once and leave the product to cuBLAS. Decoding looks each code up
in the 16 levels, which stay in the L1 cache.
"""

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
from jtrain.kernels.nf4.format import BLOCK, LEVELS

Ref = Any

_FEW_TOKENS = 16
"""Up to so many, as in generation, a product is always fused: it moves a ninth of the bytes."""

_FEW_WARPS, _MANY_WARPS = 4, 8
_BYTES = BLOCK // 2
_TILE_ROWS = 64
_TILE_TOKENS = 256  # a tile is decoded once for so many


@dataclass(frozen=True)
class TritonNf4:
    interpret: bool
    fused: frozenset[tuple[int, int, int]] = frozenset()
    """The products, as `(tokens, outputs, inputs)` of the weight, that are faster fused."""

    def forward(self, x_ni: Array, codes: Array, scales: Array) -> Array:
        if not self._fuses(len(x_ni), codes):
            return x_ni @ self.dequantise(codes, scales, x_ni.dtype).T
        rows = tile_rows(codes)
        weight_specs = [pl.BlockSpec((rows, array.shape[1]), lambda n, o: (o, 0)) for array in (codes, scales)]
        return self._fused(_forward_kernel, x_ni, codes, scales, weight_specs, len(codes), rows)

    def backward(self, d_no: Array, codes: Array, scales: Array) -> Array:
        if not self._fuses(len(d_no), codes):
            return d_no @ self.dequantise(codes, scales, d_no.dtype)
        weight_specs = [pl.BlockSpec((len(codes), columns), lambda n, i: (0, i)) for columns in (_BYTES, 1)]
        return self._fused(_backward_kernel, d_no, codes, scales, weight_specs, 2 * codes.shape[1], BLOCK)

    def dequantise(self, codes: Array, scales: Array, dtype: jnp.dtype) -> Array:
        rows, (outputs, blocks) = tile_rows(codes), scales.shape
        # Neighbouring programs take neighbouring blocks of the same rows, which share cache lines.
        tiles = [pl.BlockSpec((rows, columns), lambda i, o: (o, i)) for columns in (_BYTES, 1, BLOCK)]
        return self._call(
            _dequantise_kernel,
            _FEW_WARPS,
            tiles[:2],
            grid=(blocks, outputs // rows),
            out_specs=tiles[2],
            out_shape=jax.ShapeDtypeStruct((outputs, blocks * BLOCK), dtype),
        )(codes, scales)

    def _fuses(self, tokens: int, codes: Array) -> bool:
        return tokens <= _FEW_TOKENS or (tokens, len(codes), 2 * codes.shape[1]) in self.fused

    def _fused(
        self, kernel: Callable, x: Array, codes: Array, scales: Array, weight_specs: list, columns: int, tile_size: int
    ) -> Array:
        block, warps = tokens_and_warps(len(x), x.dtype)
        padded = jnp.pad(x, ((0, -len(x) % block), (0, 0)))
        call = self._call(
            kernel,
            warps,
            [pl.BlockSpec((block, x.shape[1]), lambda n, j: (n, 0)), *weight_specs],
            grid=(len(padded) // block, columns // tile_size),
            out_specs=pl.BlockSpec((block, tile_size), lambda n, j: (n, j)),
            out_shape=jax.ShapeDtypeStruct((len(padded), columns), x.dtype),
        )
        with hints.flops(2 * padded.size * columns):
            return call(padded, codes, scales)[: len(x)]

    def _call(self, kernel: Callable[..., None], warps: int, in_specs: list, **layout: Any) -> Callable[..., Array]:
        """The kernel gets the levels as its last input."""
        call = pl.pallas_call(
            kernel,
            name=f"nf4{kernel.__name__.removesuffix('_kernel')}",
            in_specs=[*in_specs, pl.BlockSpec(LEVELS.shape, lambda *_: (0,))],
            compiler_params=triton.CompilerParams(num_warps=warps, num_stages=2),
            interpret=self.interpret,
            **layout,
        )
        return lambda *inputs: call(*inputs, jnp.asarray(LEVELS))


def tokens_and_warps(all_tokens: int, dtype: jnp.dtype) -> tuple[int, int]:
    """The tokens and warps of one program of a fused product. None of these spills registers."""
    if dtype == jnp.float32:
        return 16, _MANY_WARPS
    tokens = max(16, pl.next_power_of_2(all_tokens))
    return (tokens, _FEW_WARPS) if tokens < _TILE_TOKENS else (_TILE_TOKENS, _MANY_WARPS)


def tile_rows(codes: Any) -> int:
    return math.gcd(codes.shape[-2], _TILE_ROWS)


def _decode(codes: Array, scales: Array, levels_ref: Ref, dtype: jnp.dtype) -> Array:
    """A tile's values, `[rows, BLOCK]`."""
    codes = codes.astype(jnp.int32)
    halves = [(levels_ref[half] * scales[:, None]).astype(dtype)[..., None] for half in (codes >> 4, codes & 15)]
    return jnp.concatenate(halves, -1).reshape(len(codes), BLOCK)


def _dequantise_kernel(codes_ref: Ref, scales_ref: Ref, levels_ref: Ref, out_ref: Ref) -> None:
    out_ref[...] = _decode(codes_ref[...], scales_ref[:, 0], levels_ref, out_ref.dtype)


def _forward_kernel(x_ref: Ref, codes_ref: Ref, scales_ref: Ref, levels_ref: Ref, out_ref: Ref) -> None:
    def load(i: Array) -> tuple[Array, Array]:
        return codes_ref[:, pl.ds(i * _BYTES, _BYTES)], scales_ref[:, i]

    def multiply(i: Array, tile: Array) -> Array:
        return dot(x_ref[:, pl.ds(i * BLOCK, BLOCK)], tile.T)

    sum_over_tiles(scales_ref.shape[1], load, multiply, levels_ref, out_ref)


def _backward_kernel(d_ref: Ref, codes_ref: Ref, scales_ref: Ref, levels_ref: Ref, out_ref: Ref) -> None:
    rows = tile_rows(codes_ref)

    def load(o: Array) -> tuple[Array, Array]:
        return codes_ref[pl.ds(o * rows, rows), :], scales_ref[pl.ds(o * rows, rows), 0]

    def multiply(o: Array, tile: Array) -> Array:
        return dot(d_ref[:, pl.ds(o * rows, rows)], tile)

    sum_over_tiles(codes_ref.shape[0] // rows, load, multiply, levels_ref, out_ref)


def sum_over_tiles(
    tiles: int,
    load: Callable[[Array], tuple[Array, Array]],
    multiply: Callable[[Array, Array], Array],
    levels_ref: Ref,
    out_ref: Ref,
) -> None:
    """Each step multiplies by one tile, decodes the next, and loads the codes and scales of the one after.

    Were a tile decoded in the step that uses it, Triton would decode it again in every warp that multiplies by it, and
    send each looked-up level through shared memory.
    """

    def load_or_last(index: Array | int) -> tuple[Array, Array]:
        return load(jnp.minimum(index, tiles - 1))

    def decode(stored: tuple[Array, Array]) -> Array:
        return _decode(*stored, levels_ref, out_ref.dtype)

    def step(index: Array, carry: tuple) -> tuple:
        total, tile, stored = carry
        after_next = load_or_last(index + 2)
        return total + multiply(index, tile), decode(stored), after_next

    start = jnp.zeros(out_ref.shape, jnp.float32), decode(load_or_last(0)), load_or_last(1)
    total, _, _ = lax.fori_loop(0, tiles, step, start)
    out_ref[...] = total.astype(out_ref.dtype)
