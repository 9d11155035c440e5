"""Flash attention in Pallas, lowered through Mosaic GPU, for compute capability 9.0.

A program owns one block of queries (or of keys) and walks only the blocks that its documents reach. One warpgroup
copies those blocks to shared memory while two others, with half of the owned block each, multiply them with `wgmma`.
Scores and `lse` are in base 2, for the hardware's `exp2`. Nothing is accumulated with atomics, so gradients repeat
exactly.

The output, and the log-sum-exp of each query's scores.

A softmax does not use the tensor cores, so the consumers take turns on them, as in FlashAttention-3. In its turn, a
consumer starts one block's scores and the previous block's weighted values. It takes the softmax in the other's turn.

The gradients. Queries and keys each have a kernel that recomputes the scores, so no two programs add to one sum.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jtrain.kernels.attention import mosaic_pipeline
from jtrain.kernels.attention.flash import MASKED_MAXIMUM, Segments, counting_flops
from jtrain.kernels.attention.mosaic_pipeline import (
    CONSUMERS,
    LOG2_E,
    OWNED,
    ROWS,
    Owned,
    Ref,
    Ring,
    Slot,
    Term,
    Tiling,
    Visible,
    Walk,
    per_row,
)


@dataclass(frozen=True)
class MosaicAttention:
    interpret: bool

    def padded_shape(self, length: int, head_dim: int, dtype: jnp.dtype) -> tuple[int, int]:
        if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
            raise ValueError(f"Mosaic attention computes in bfloat16 or float16, not in {jnp.dtype(dtype).name}.")
        if head_dim > 128:
            raise ValueError(f"Mosaic attention takes heads of size 128 at most, not {head_dim}.")
        return pl.cdiv(length, OWNED) * OWNED, 64 if head_dim <= 64 else 128

    def forward(self, q: Array, k: Array, v: Array, segments: Segments, scale: float) -> tuple[Array, Array]:
        with counting_flops(q, 2, OWNED):
            return output_and_lse(q, k, v, segments.starts, scale, self.interpret)

    def backward(
        self, q: Array, k: Array, v: Array, segments: Segments, scale: float, lse: Array, d_out: Array, delta: Array
    ) -> tuple[Array, Array, Array]:
        with counting_flops(q, 3, OWNED):
            dq = query_gradient(q, k, v, segments.starts, lse, d_out, delta, scale, self.interpret)
        with counting_flops(q, 4, OWNED):
            return dq, *key_value_gradients(q, k, v, segments.ends, lse, d_out, delta, scale, self.interpret)


_TILINGS = {64: Tiling(128, 3), 128: Tiling(128, 2)}


class _Softmax(NamedTuple):
    maximum: Array
    total: Array
    weights: Array
    """Of the latest block, whose values are yet to be added."""


def output_and_lse(q: Array, k: Array, v: Array, starts: Array, scale: float, interpret: bool) -> tuple[Array, Array]:
    batch, length, heads, width = q.shape
    walked, stages = _TILINGS[width]
    ring = Ring.of(stages, Slot((walked, width), k.dtype))
    return mosaic_pipeline.launch(
        functools.partial(_kernel, walked=walked, scale=scale),
        "attention_forward",
        grid={"block": length // OWNED, "row": batch, "head": heads},
        outputs=(jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)),
        scratch=(
            Owned.of(Slot((ROWS, width), q.dtype), Slot((ROWS,), starts.dtype)),
            ring,
            ring,
            Slot((ROWS,), jnp.float32).times(CONSUMERS),
            plgpu.Barrier(num_barriers=CONSUMERS),
        ),
        interpret=interpret,
    )(q, k, v, starts)


def _kernel(*refs: Ref, walked: int, scale: float) -> None:
    q_ref, k_ref, v_ref, starts_ref, out_ref, lse_ref, owned, keys, values, lse_buffers, turns = refs
    _, length, heads, width = q_ref.shape
    row, head, first_query = lax.axis_index("row"), lax.axis_index("head"), mosaic_pipeline.latest_queries_first(length)
    walk = Walk.over_keys(starts_ref.at[row], first_query, walked)

    def produce(step: Array) -> None:
        source = (row, walk.window(step), lax.div(head, heads // k_ref.shape[2]))
        keys.fill(step, k_ref.at[source])
        values.fill(step, v_ref.at[source])

    def consume(consumer: Array) -> None:
        first_own = first_query + consumer * ROWS
        own = pl.ds(first_own, ROWS)
        q, starts = owned.fetch(consumer, q_ref.at[row, own, head], starts_ref.at[row, own])
        visible = Visible.keys(starts, first_own)

        def multiply_in_turn(step: Array, *other_terms: Term) -> list[Array]:
            """The scores of block `step`, and the other terms' sums."""
            (k,) = keys.acquire(step)
            plgpu.barrier_wait(turns.at[consumer])
            sums = mosaic_pipeline.accumulate(
                (mosaic_pipeline.zeros(walked), q, k.transpose((1, 0))),
                *other_terms,
                once_started=lambda: plgpu.barrier_arrive(turns.at[1 - consumer]),
            )
            keys.release(step)
            return sums

        def advance(step: Array, scores: Array, maximum: Array, total: Array) -> tuple[_Softmax, Array]:
            """Also returns the factor by which the new maximum shrinks earlier weights."""
            scores = visible.mask(scores, walk.start(step), -jnp.inf)
            new_maximum = jnp.maximum(maximum, scores.max(1) * (scale * LOG2_E))
            weights = jnp.exp2(scores * (scale * LOG2_E) - per_row(new_maximum, scores))
            decay = jnp.exp2(maximum - new_maximum)
            return _Softmax(new_maximum, total * decay + weights.sum(1), weights.astype(q.dtype)), decay

        def visit(step: Array, carry: tuple[Array, _Softmax]) -> tuple[Array, _Softmax]:
            out, softmax = carry
            (v,) = values.acquire(step - 1)
            scores, out = multiply_in_turn(step, (out, softmax.weights, v))
            values.release(step - 1)
            softmax, decay = advance(step, scores, softmax.maximum, softmax.total)
            return out * per_row(decay, out), softmax

        pl.when(consumer == 1)(lambda: plgpu.barrier_arrive(turns.at[0]))
        first, nothing = jnp.int32(0), mosaic_pipeline.as_rows(jnp.zeros(ROWS, jnp.float32))
        (scores,) = multiply_in_turn(first)
        softmax, _ = advance(first, scores, nothing + MASKED_MAXIMUM, nothing)
        out, softmax = lax.fori_loop(1, walk.blocks, visit, (mosaic_pipeline.zeros(width), softmax))
        (v,) = values.acquire(walk.blocks - 1)
        (out,) = mosaic_pipeline.accumulate((out, softmax.weights, v))
        mosaic_pipeline.write_out(
            (out * per_row(1 / softmax.total, out), q, out_ref.at[row, own, head]),
            (softmax.maximum + jnp.log(softmax.total) * LOG2_E, lse_buffers.at[consumer], lse_ref.at[row, head, own]),
        )

    mosaic_pipeline.specialise(walk.blocks, produce, consume)


_DQ_TILINGS = {64: Tiling(128, 3), 128: Tiling(128, 2)}
_DKV_TILINGS = {64: Tiling(128, 3), 128: Tiling(64, 3)}
_ENOUGH_PROGRAMS = 512  # about four waves on an H100, whose multiprocessors hold one program each


def query_gradient(
    q: Array, k: Array, v: Array, starts: Array, lse: Array, d_out: Array, delta: Array, scale: float, interpret: bool
) -> Array:
    batch, length, heads, width = q.shape
    walked, stages = _DQ_TILINGS[width]
    queries, statistics, keys = Slot((ROWS, width), q.dtype), Slot((ROWS,), lse.dtype), Slot((walked, width), k.dtype)
    return mosaic_pipeline.launch(
        functools.partial(_dq_kernel, walked=walked, scale=scale),
        "attention_dq",
        grid={"block": length // OWNED, "row": batch, "head": heads},
        outputs=jax.ShapeDtypeStruct(q.shape, q.dtype),
        scratch=(
            Owned.of(queries, queries, statistics, statistics, Slot((ROWS,), starts.dtype)),
            Ring.of(stages, keys, keys),
        ),
        interpret=interpret,
    )(q, k, v, starts, lse, d_out, delta)


def key_value_gradients(
    q: Array, k: Array, v: Array, ends: Array, lse: Array, d_out: Array, delta: Array, scale: float, interpret: bool
) -> tuple[Array, Array]:
    batch, length, groups, width = k.shape
    walked, stages = _DKV_TILINGS[width]
    keys, queries, statistics = Slot((ROWS, width), k.dtype), Slot((walked, width), q.dtype), Slot((walked,), lse.dtype)
    # Few key heads make few programs. Then each takes a share of its query heads, and the shares are summed.
    repeats, programs = q.shape[2] // groups, groups * batch * length // OWNED
    shares = next((n for n in range(1, repeats) if repeats % n == 0 and n * programs >= _ENOUGH_PROGRAMS), repeats)
    dkv = mosaic_pipeline.launch(
        functools.partial(_dkv_kernel, walked=walked, scale=scale),
        "attention_dkv",
        grid={"block": length // OWNED, "row": batch, "share": groups * shares},
        outputs=[jax.ShapeDtypeStruct((batch, length, groups * shares, width), k.dtype)] * 2,
        scratch=(
            Owned.of(keys, keys, Slot((ROWS,), ends.dtype)),
            Ring.of(stages, queries, queries, statistics, statistics),
        ),
        interpret=interpret,
    )(q, k, v, ends, lse, d_out, delta)
    dk, dv = (x.reshape(batch, length, groups, shares, width).sum(3, jnp.float32).astype(k.dtype) for x in dkv)
    return dk, dv


def _dq_kernel(*refs: Ref, walked: int, scale: float) -> None:
    q_ref, k_ref, v_ref, starts_ref, lse_ref, d_out_ref, delta_ref, dq_ref, owned, ring = refs
    _, length, heads, width = q_ref.shape
    row, head, first_query = lax.axis_index("row"), lax.axis_index("head"), mosaic_pipeline.latest_queries_first(length)
    walk = Walk.over_keys(starts_ref.at[row], first_query, walked)

    def produce(step: Array) -> None:
        source = (row, walk.window(step), lax.div(head, heads // k_ref.shape[2]))
        ring.fill(step, k_ref.at[source], v_ref.at[source])

    def consume(consumer: Array) -> None:
        first_own = first_query + consumer * ROWS
        own = pl.ds(first_own, ROWS)
        q, d_out, *statistics, starts = owned.fetch(
            consumer,
            *(ref.at[row, own, head] for ref in (q_ref, d_out_ref)),
            *(ref.at[row, head, own] for ref in (lse_ref, delta_ref)),
            starts_ref.at[row, own],
        )
        lse, delta = (mosaic_pipeline.as_rows(ref[...]) for ref in statistics)
        visible = Visible.keys(starts, first_own)

        def visit(step: Array, dq: Array) -> Array:
            k, v = ring.acquire(step)

            def multiply(scores_ref: Ref, d_weights_ref: Ref) -> tuple[Array, Array]:
                plgpu.wgmma(scores_ref, q, k.transpose((1, 0)))
                plgpu.wgmma(d_weights_ref, d_out, v.transpose((1, 0)))
                scores = plgpu.wgmma_accumulator_load(scores_ref, wait_n=1)
                weights = jnp.exp2(scores * (scale * LOG2_E) - per_row(lse, scores))
                # The mask's branch comes last, or ptxas would wait for the second product before the `exp2`.
                return visible.mask(weights, walk.start(step), 0.0), d_weights_ref[...]

            weights, d_weights = pl.run_scoped(multiply, *[plgpu.ACC((ROWS, walked), jnp.float32)] * 2)
            d_scores = weights * (d_weights - per_row(delta, weights))
            (dq,) = mosaic_pipeline.accumulate((dq, d_scores.astype(k.dtype), k))
            ring.release(step)
            return dq

        dq = lax.fori_loop(0, walk.blocks, visit, mosaic_pipeline.zeros(width))
        mosaic_pipeline.write_out((dq * scale, q, dq_ref.at[row, own, head]))

    mosaic_pipeline.specialise(walk.blocks, produce, consume)


def _dkv_kernel(*refs: Ref, walked: int, scale: float) -> None:
    """Scores are transposed here, keys by queries, because `wgmma` takes only its left side from registers."""
    q_ref, k_ref, v_ref, ends_ref, lse_ref, d_out_ref, delta_ref, dk_ref, dv_ref, owned, ring = refs
    _, _, all_shares, width = dk_ref.shape
    row, share, first_key = lax.axis_index("row"), lax.axis_index("share"), lax.axis_index("block") * OWNED
    walk = Walk.over_queries(ends_ref.at[row], first_key, walked)
    heads_in_share = q_ref.shape[2] // all_shares
    steps = walk.blocks * heads_in_share

    def produce(step: Array) -> None:
        window = walk.window(lax.div(step, heads_in_share))
        head = share * heads_in_share + lax.rem(step, heads_in_share)
        ring.fill(
            step,
            *(ref.at[row, window, head] for ref in (q_ref, d_out_ref)),
            *(ref.at[row, head, window] for ref in (lse_ref, delta_ref)),
        )

    def consume(consumer: Array) -> None:
        first_own = first_key + consumer * ROWS
        own, group = pl.ds(first_own, ROWS), lax.div(share, all_shares // k_ref.shape[2])
        k, v, ends = owned.fetch(consumer, k_ref.at[row, own, group], v_ref.at[row, own, group], ends_ref.at[row, own])
        visible = Visible.queries(ends, first_own)

        def visit(step: Array, carry: list[Array]) -> list[Array]:
            dk, dv = carry
            q, d_out, lse, delta = ring.acquire(step)
            # The sums start from what must be subtracted, which then needs no registers of its own.
            scores, d_weights = mosaic_pipeline.accumulate(
                (mosaic_pipeline.in_every_row(lse[...] * (-1 / (scale * LOG2_E))), k, q.transpose((1, 0))),
                (mosaic_pipeline.in_every_row(-delta[...]), v, d_out.transpose((1, 0))),
            )
            scores = visible.mask(scores, walk.start(lax.div(step, heads_in_share)), -jnp.inf)
            weights = jnp.exp2(scores * (scale * LOG2_E))
            d_scores = weights * d_weights
            carry = mosaic_pipeline.accumulate((dk, d_scores.astype(q.dtype), q), (dv, weights.astype(q.dtype), d_out))
            plgpu.commit_smem()  # orders the loads of `lse` and `delta` before the copy that replaces them
            ring.release(step)
            return carry

        dk, dv = lax.fori_loop(0, steps, visit, [mosaic_pipeline.zeros(width), mosaic_pipeline.zeros(width)])
        mosaic_pipeline.write_out((dk * scale, k, dk_ref.at[row, own, share]), (dv, v, dv_ref.at[row, own, share]))

    mosaic_pipeline.specialise(steps, produce, consume)
