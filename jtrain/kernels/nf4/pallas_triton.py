"""NF4 in Pallas, lowered through Triton, for compute capability 8.0 and up.

A tile of the weight is some rows of one block, so that each of its rows has one scale. The fused kernels decode a tile
once for each block of tokens. That wins while there are few tokens, and the product is bound by reading the weight;
with many, it is cheaper to decode the matrix once and leave the product to cuBLAS.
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
from jtrain.kernels.nf4.format import BLOCK, LEVELS
from jtrain.kernels.triton_dot import dot

Ref = Any

FEW_TOKENS = 16
"""Up to so many, as in generation, a product is always fused: it moves a ninth of the bytes."""

_BYTES = BLOCK // 2
_TILE_ROWS = 64


@dataclass(frozen=True)
class TritonNf4:
    interpret: bool
    fused: frozenset[tuple[int, int, int]] = frozenset()
    """The products, as `(tokens, outputs, inputs)` of the weight, that were timed and are faster fused."""

    def forward(self, x_ni: Array, codes: Array, scales: Array) -> Array:
        if not self._fuses(len(x_ni), codes):
            return x_ni @ self.dequantise(codes, scales, x_ni.dtype).T
        rows = _tile_rows(codes)
        weight_specs = [pl.BlockSpec((rows, array.shape[1]), lambda n, o: (o, 0)) for array in (codes, scales)]
        return self._fused(_forward_kernel, x_ni, codes, scales, weight_specs, len(codes), rows)

    def backward(self, d_no: Array, codes: Array, scales: Array) -> Array:
        if not self._fuses(len(d_no), codes):
            return d_no @ self.dequantise(codes, scales, d_no.dtype)
        weight_specs = [pl.BlockSpec((len(codes), width), lambda n, i: (0, i)) for width in (_BYTES, 1)]
        return self._fused(_backward_kernel, d_no, codes, scales, weight_specs, 2 * codes.shape[1], BLOCK)

    def dequantise(self, codes: Array, scales: Array, dtype: jnp.dtype) -> Array:
        rows, (outputs, blocks) = _tile_rows(codes), scales.shape
        # Neighbouring programs take neighbouring blocks of the same rows, which share cache lines.
        tiles = [pl.BlockSpec((rows, width), lambda i, o: (o, i)) for width in (_BYTES, 1, BLOCK)]
        return self._call(
            _dequantise_kernel,
            grid=(blocks, outputs // rows),
            in_specs=tiles[:2],
            out_specs=tiles[2],
            out_shape=jax.ShapeDtypeStruct((outputs, blocks * BLOCK), dtype),
        )(codes, scales)

    def _fuses(self, tokens: int, codes: Array) -> bool:
        return tokens <= FEW_TOKENS or (tokens, len(codes), 2 * codes.shape[1]) in self.fused

    def _fused(
        self, kernel: Callable, x: Array, codes: Array, scales: Array, weight_specs: list, width: int, tile_width: int
    ) -> Array:
        block = 16 if len(x) <= 16 or x.dtype == jnp.float32 else 128
        padded = jnp.pad(x, ((0, -len(x) % block), (0, 0)))
        call = self._call(
            kernel,
            grid=(len(padded) // block, width // tile_width),
            in_specs=[pl.BlockSpec((block, x.shape[1]), lambda n, j: (n, 0)), *weight_specs],
            out_specs=pl.BlockSpec((block, tile_width), lambda n, j: (n, j)),
            out_shape=jax.ShapeDtypeStruct((len(padded), width), x.dtype),
        )
        with hints.flops(2 * padded.size * width):
            return call(padded, codes, scales)[: len(x)]

    def _call(self, kernel: Callable[..., None], **layout: Any) -> Callable[..., Array]:
        return pl.pallas_call(
            kernel,
            name=f"nf4{kernel.__name__.removesuffix('_kernel')}",
            compiler_params=triton.CompilerParams(num_warps=8, num_stages=2),
            interpret=self.interpret,
            **layout,
        )


def _tile_rows(codes: Any) -> int:
    return math.gcd(codes.shape[0], _TILE_ROWS)


def _decode(codes: Array, scales: Array, dtype: jnp.dtype) -> Array:
    """`[rows, BLOCK]`. Registers cannot be indexed, so each bit of a code selects half of the levels that are left."""

    def level(code: Array, lowest_bit: int) -> Array:
        levels: list[Any] = [jnp.full(code.shape, value, jnp.float32) for value in LEVELS.tolist()]
        for bit in range(lowest_bit, lowest_bit + 4):
            select = functools.partial(lax.select, code & (1 << bit) != 0)
            levels = list(map(select, levels[1::2], levels[::2]))
        return (levels[0] * scales[:, None]).astype(dtype)[..., None]

    codes = codes.astype(jnp.int32)
    return jnp.concatenate([level(codes, 4), level(codes, 0)], -1).reshape(len(codes), BLOCK)


def _dequantise_kernel(codes_ref: Ref, scales_ref: Ref, out_ref: Ref) -> None:
    out_ref[...] = _decode(codes_ref[...], scales_ref[:, 0], out_ref.dtype)


def _forward_kernel(x_ref: Ref, codes_ref: Ref, scales_ref: Ref, out_ref: Ref) -> None:
    def add_block(i: Array, total: Array) -> Array:
        tile = _decode(codes_ref[:, pl.ds(i * _BYTES, _BYTES)], scales_ref[:, i], x_ref.dtype)
        return total + dot(x_ref[:, pl.ds(i * BLOCK, BLOCK)], tile.T)

    total = lax.fori_loop(0, scales_ref.shape[1], add_block, jnp.zeros(out_ref.shape, jnp.float32))
    out_ref[...] = total.astype(out_ref.dtype)


def _backward_kernel(d_ref: Ref, codes_ref: Ref, scales_ref: Ref, out_ref: Ref) -> None:
    rows = _tile_rows(codes_ref)

    def add_rows(o: Array, total: Array) -> Array:
        window = pl.ds(o * rows, rows)
        return total + dot(d_ref[:, window], _decode(codes_ref[window, :], scales_ref[window, 0], d_ref.dtype))

    total = lax.fori_loop(0, codes_ref.shape[0] // rows, add_rows, jnp.zeros(out_ref.shape, jnp.float32))
    out_ref[...] = total.astype(out_ref.dtype)
