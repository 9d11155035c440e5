"""Flash attention in Pallas, lowered through Triton, for compute capability 8.0 and up.

A program owns one block of queries (or of keys) and walks only the blocks that its documents reach. Blocks that
are wholly visible take a loop with no mask. Scores and `lse` are in base 2, for the hardware's `exp2`.
Nothing is accumulated with atomics, so gradients repeat exactly.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton

from jtrain.kernels.attention.flash import (
    LOG2_E,
    MASKED_MAXIMUM,
    Segments,
    WindowedPrompts,
    counting_flops,
    query_head_shares,
)
from jtrain.kernels.dispatch import dot

Carry = TypeVar("Carry")
Ref = Any


class Tiling(NamedTuple):
    own: int
    """Tokens in the block that a program writes."""
    walked: int
    """Tokens in each block that it reads."""
    warps: int
    stages: int


@dataclass(frozen=True)
class TritonAttention:
    interpret: bool

    def padded_shape(self, length: int, head_dim: int, dtype: jnp.dtype) -> tuple[int, int]:
        padded_dim = max(16, pl.next_power_of_2(head_dim))
        block = max(tiling.own for tiling in _tilings(padded_dim, dtype))
        return pl.cdiv(length, block) * block, padded_dim

    def forward(self, q: Array, k: Array, v: Array, segments: Segments, scale: float) -> tuple[Array, Array]:
        tiling = _tilings(q.shape[3], q.dtype)[0]
        queries, keys, statistics, bounds = _query_program_specs(q, k, tiling)
        batch, length, heads, _ = q.shape
        return self._call(
            _forward_kernel,
            tiling,
            scale,
            options={"prompt_starts_fall": isinstance(segments.prompts, WindowedPrompts)},
            grid=(heads, batch, length // tiling.own),
            in_specs=[queries, keys, keys, [bounds] * len(segments.query_bounds)],
            out_specs=[queries, statistics],
            out_shape=[
                jax.ShapeDtypeStruct(q.shape, q.dtype),
                jax.ShapeDtypeStruct((batch, heads, length), jnp.float32),
            ],
        )(q, k, v, segments.query_bounds)

    def backward(
        self, q: Array, k: Array, v: Array, segments: Segments, scale: float, lse: Array, d_out: Array, delta: Array
    ) -> tuple[Array, Array, Array]:
        batch, length, heads, head_dim = q.shape
        groups, is_windowed = k.shape[2], isinstance(segments.prompts, WindowedPrompts)
        _, dq_tiling, tiling = _tilings(head_dim, q.dtype)
        queries, keys, statistics, bounds = _query_program_specs(q, k, dq_tiling)
        dq = self._call(
            _dq_kernel,
            dq_tiling,
            scale,
            options={"prompt_starts_fall": is_windowed},
            grid=(heads, batch, length // dq_tiling.own),
            in_specs=[queries, keys, keys, [bounds] * len(segments.query_bounds), statistics, queries, statistics],
            out_specs=queries,
            out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
        )(q, k, v, segments.query_bounds, lse, d_out, delta)

        repeats, shares = heads // groups, query_head_shares(q, k, tiling.own)
        queries = pl.BlockSpec((None, length, repeats // shares, head_dim), lambda s, b, j: (b, 0, s, 0))
        statistics = pl.BlockSpec((None, repeats // shares, length), lambda s, b, j: (b, s, 0))
        keys = pl.BlockSpec((None, tiling.own, None, head_dim), lambda s, b, j: (b, j, s // shares, 0))
        share = pl.BlockSpec((None, tiling.own, None, head_dim), lambda s, b, j: (b, j, s, 0))
        bounds = pl.BlockSpec((None, tiling.own), lambda s, b, j: (b, j))
        query_bounds = segments.query_bounds if is_windowed else []  # otherwise `ends` says it all
        of_sequence = [pl.BlockSpec((None, length), lambda s, b, j: (b, 0))] * len(query_bounds)
        dkv = self._call(
            _dkv_kernel,
            tiling,
            scale,
            options={"ends_fall": segments.prompts is not None},
            grid=(groups * shares, batch, length // tiling.own),
            in_specs=[queries, keys, keys, bounds, of_sequence, statistics, queries, statistics],
            out_specs=[share, share],
            out_shape=[jax.ShapeDtypeStruct((batch, length, groups * shares, head_dim), jnp.float32)] * 2,
        )(q, k, v, segments.ends, query_bounds, lse, d_out, delta)
        dk, dv = (x.reshape(batch, length, groups, shares, head_dim).sum(3).astype(k.dtype) for x in dkv)
        return dq, dk, dv

    def _call(
        self, kernel: Callable[..., None], tiling: Tiling, scale: float, options: dict, **layout: Any
    ) -> Callable[..., Any]:
        name = f"attention{kernel.__name__.removesuffix('_kernel')}"
        call = pl.pallas_call(
            functools.partial(kernel, tiling=tiling, scale=scale, **options),
            name=name,
            compiler_params=triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages),
            interpret=self.interpret,
            **layout,
        )

        def counted(q: Array, *others: Any) -> Any:
            with counting_flops(name, q, tiling.own):
                return call(q, *others)

        return counted


def _tilings(head_dim: int, dtype: jnp.dtype) -> tuple[Tiling, Tiling, Tiling]:
    """For the forward, dq and dkv kernels. In 16 bits they fit an L4's shared memory and spill no registers."""
    if jnp.dtype(dtype).itemsize == 4 or head_dim > 256:
        return Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1)
    if head_dim == 256:  # 128 rows of such heads fit neither the registers nor an L4's shared memory
        return Tiling(64, 32, 8, 2), Tiling(64, 16, 8, 2), Tiling(64, 16, 8, 2)
    if head_dim <= 64:
        return Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3)
    # A warp takes 16 rows. With fewer than 128 owned, two of the 8 warps would compute the same scores.
    return Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 2), Tiling(128, 16, 8, 2)


def _query_program_specs(q: Array, k: Array, tiling: Tiling) -> tuple[pl.BlockSpec, ...]:
    """Blocks of `q`, `k`, `lse` and `starts`. Late queries have the most work, so their programs start first."""
    _, length, heads, head_dim = q.shape
    repeats, last = heads // k.shape[2], length // tiling.own - 1
    return (
        pl.BlockSpec((None, tiling.own, None, head_dim), lambda h, b, i: (b, last - i, h, 0)),
        pl.BlockSpec((None, length, None, head_dim), lambda h, b, i: (b, 0, h // repeats, 0)),
        pl.BlockSpec((None, None, tiling.own), lambda h, b, i: (b, h, last - i)),
        pl.BlockSpec((None, tiling.own), lambda h, b, i: (b, last - i)),
    )


def _walk(visit: Callable[..., Carry], carry: Carry, size: int, reach: tuple, visible: tuple) -> Carry:
    """Visits the blocks that touch the tokens `reach`, unmasked where they lie within the tokens `visible`."""
    first, last = lax.div(reach[0], size), lax.div(reach[1] + size - 1, size)
    open_first = jnp.clip(lax.div(visible[0] + size - 1, size), first, last)
    open_last = jnp.clip(lax.div(visible[1], size), open_first, last)
    for start, stop, masked in ((first, open_first, True), (open_first, open_last, False), (open_last, last, True)):
        carry = lax.fori_loop(start, stop, functools.partial(visit, masked=masked), carry)
    return carry


def _walk_keys(
    visit: Callable[[Any, Array, Array, Carry], Carry],
    carry: Carry,
    q: Array,
    k_ref: Ref,
    bounds_refs: list[Ref],
    tiling: Tiling,
    scale: float,
    prompt_starts_fall: bool,
) -> Carry:
    """Calls `visit(window, k, scores, carry)` for each block of keys that this program's queries see."""
    first_query = (pl.num_programs(2) - 1 - pl.program_id(2)) * tiling.own
    starts_ref, *prompt_refs = bounds_refs
    queries, starts = first_query + jnp.arange(tiling.own), starts_ref[...]

    def visit_block(j: Array, carry: Carry, masked: bool) -> Carry:
        window = pl.ds(j * tiling.walked, tiling.walked)
        k = k_ref[window, :]
        scores = dot(q, k.T) * (scale * LOG2_E)
        if masked:
            keys = (j * tiling.walked + jnp.arange(tiling.walked))[None, :]
            is_visible = (starts[:, None] <= keys) & (keys <= queries[:, None])
            if prompt_refs:
                is_visible |= (prompt_refs[0][...][:, None] <= keys) & (keys < prompt_refs[1][...][:, None])
            scores = jnp.where(is_visible, scores, -jnp.inf)
        return visit(window, k, scores, carry)

    if prompt_refs:  # the blocks of a prompt that come before those of the queries' own reply
        (first_ref, end_ref), last = prompt_refs, tiling.own - 1
        end = jnp.minimum(end_ref[last], lax.div(starts_ref[0], tiling.walked) * tiling.walked)
        firsts = (first_ref[...].min(), first_ref[...].max()) if prompt_starts_fall else (first_ref[0], first_ref[last])
        carry = _walk(visit_block, carry, tiling.walked, (firsts[0], end), (firsts[1], end_ref[0]))
    reach, visible = (starts_ref[0], first_query + tiling.own), (starts_ref[tiling.own - 1], first_query)
    return _walk(visit_block, carry, tiling.walked, reach, visible)


def _forward_kernel(*refs: Ref, tiling: Tiling, scale: float, prompt_starts_fall: bool) -> None:
    q_ref, k_ref, v_ref, bounds_refs, out_ref, lse_ref = refs

    def visit(window: Any, k: Array, scores: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, maximum, total = carry
        new_maximum = jnp.maximum(maximum, scores.max(1))
        weights, decay = jnp.exp2(scores - new_maximum[:, None]), jnp.exp2(maximum - new_maximum)
        out = out * decay[:, None] + dot(weights.astype(k.dtype), v_ref[window, :])
        return out, new_maximum, total * decay + weights.sum(1)

    zeros = jnp.zeros(tiling.own, jnp.float32)
    start = (jnp.zeros(q_ref.shape, jnp.float32), zeros + MASKED_MAXIMUM, zeros)
    out, maximum, total = _walk_keys(visit, start, q_ref[...], k_ref, bounds_refs, tiling, scale, prompt_starts_fall)
    out_ref[...] = (out / total[:, None]).astype(out_ref.dtype)
    lse_ref[...] = maximum + jnp.log(total) * LOG2_E


def _dq_kernel(*refs: Ref, tiling: Tiling, scale: float, prompt_starts_fall: bool) -> None:
    q_ref, k_ref, v_ref, bounds_refs, lse_ref, d_out_ref, delta_ref, dq_ref = refs
    d_out, lse, delta = d_out_ref[...], lse_ref[...], delta_ref[...]

    def visit(window: Any, k: Array, scores: Array, dq: Array) -> Array:
        d_scores = jnp.exp2(scores - lse[:, None]) * (dot(d_out, v_ref[window, :].T) - delta[:, None])
        return dq + dot(d_scores.astype(k.dtype), k)

    zeros = jnp.zeros(q_ref.shape, jnp.float32)
    dq = _walk_keys(visit, zeros, q_ref[...], k_ref, bounds_refs, tiling, scale, prompt_starts_fall)
    dq_ref[...] = (dq * scale).astype(dq_ref.dtype)


def _dkv_kernel(*refs: Ref, tiling: Tiling, scale: float, ends_fall: bool) -> None:
    """Scores are transposed here, keys by queries, so that no computed block needs transposing."""
    q_ref, k_ref, v_ref, ends_ref, bounds_refs, lse_ref, d_out_ref, delta_ref, dk_ref, dv_ref = refs
    first_key = pl.program_id(2) * tiling.own
    k, v, keys, ends = k_ref[...], v_ref[...], first_key + jnp.arange(tiling.own), ends_ref[...]
    least_end, most_end = (ends.min(), ends.max()) if ends_fall else (ends_ref[0], ends_ref[tiling.own - 1])
    reach, visible = (first_key, most_end), (first_key + tiling.own, first_key if bounds_refs else least_end)

    def visit(head: Array, i: Array, carry: tuple[Array, Array], masked: bool) -> tuple[Array, Array]:
        dk, dv = carry
        window = pl.ds(i * tiling.walked, tiling.walked)
        q, d_out = q_ref[window, head, :], d_out_ref[window, head, :]
        scores = dot(k, q.T) * (scale * LOG2_E)
        if masked:
            queries = (i * tiling.walked + jnp.arange(tiling.walked))[None, :]
            is_visible = (keys[:, None] <= queries) & (queries < ends[:, None])
            if bounds_refs:
                start, prompt_start, prompt_end = (ref[window][None, :] for ref in bounds_refs)
                is_visible &= (start <= keys[:, None]) | (prompt_start <= keys[:, None]) & (keys[:, None] < prompt_end)
            scores = jnp.where(is_visible, scores, -jnp.inf)
        weights = jnp.exp2(scores - lse_ref[head, window][None, :])
        d_scores = weights * (dot(v, d_out.T) - delta_ref[head, window][None, :])
        return dk + dot(d_scores.astype(q.dtype), q), dv + dot(weights.astype(q.dtype), d_out)

    def visit_head(head: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        return _walk(functools.partial(visit, head), carry, tiling.walked, reach, visible)

    zeros = jnp.zeros(k.shape, jnp.float32)
    dk, dv = lax.fori_loop(0, q_ref.shape[1], visit_head, (zeros, zeros))
    dk_ref[...], dv_ref[...] = dk * scale, dv
