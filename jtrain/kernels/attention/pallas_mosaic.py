"""Flash attention in Pallas, lowered through Mosaic GPU, for compute capability 9.0.

A program owns one block of queries (or of keys) and walks only the blocks that its documents reach. One warpgroup
copies those blocks to shared memory while two others, with half of the owned block each, multiply them with `wgmma`.
Scores and `lse` are in base 2, for the hardware's `exp2`.

A softmax does not use the tensor cores, so in the forward kernel the consumers take turns on them, as in
FlashAttention-3. In its turn, a consumer starts one block's scores and the previous block's weighted values. It takes
the softmax in the other's turn.

Backward, queries and keys each have a kernel, so no two programs add to one sum, and gradients repeat exactly. Or the
keys' kernel does it all in one pass: see `mosaic_keys.py`.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jtrain.kernels.attention import mosaic_keys
from jtrain.kernels.attention import mosaic_pipeline as pipeline
from jtrain.kernels.attention.flash import LOG2_E, MASKED_MAXIMUM, Segments, counting_flops
from jtrain.kernels.attention.mosaic_pipeline import CONSUMERS, OWNED, ROWS, Owned, Ref, Ring, Slot, Tiling, per_row

# By head size.
_FORWARD_TILINGS = {64: Tiling(128, 3), 128: Tiling(128, 2)}
_DQ_TILINGS = {64: Tiling(128, 3), 128: Tiling(128, 2)}


@dataclass(frozen=True)
class MosaicAttention:
    interpret: bool
    one_pass: bool = False
    """The backward pass is one kernel, which needs dq in fp32 and does not repeat exactly."""

    def padded_shape(self, length: int, head_dim: int, dtype: jnp.dtype) -> tuple[int, int]:
        if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
            raise ValueError(f"Mosaic attention computes in bfloat16 or float16, not in {jnp.dtype(dtype).name}.")
        if head_dim > 128:
            raise ValueError(f"Mosaic attention takes heads of size 128 at most, not {head_dim}.")
        return pl.cdiv(length, OWNED) * OWNED, 64 if head_dim <= 64 else 128

    def forward(self, q: Array, k: Array, v: Array, segments: Segments, scale: float) -> tuple[Array, Array]:
        with counting_flops("attention_forward", q, OWNED):
            return _forward(q, k, v, segments.query_bounds, scale, self.interpret)

    def backward(
        self, q: Array, k: Array, v: Array, segments: Segments, scale: float, lse: Array, d_out: Array, delta: Array
    ) -> tuple[Array, Array, Array]:
        inputs = mosaic_keys.Inputs(q, k, v, mosaic_keys.key_bounds(segments), lse, d_out, delta)
        if self.one_pass:
            with counting_flops("attention_backward", q, OWNED):
                return mosaic_keys.all_gradients(inputs, scale, self.interpret)
        with counting_flops("attention_dq", q, OWNED):
            dq = _query_gradient(q, k, v, segments.query_bounds, lse, d_out, delta, scale, self.interpret)
        with counting_flops("attention_dkv", q, OWNED):
            return dq, *mosaic_keys.key_value_gradients(inputs, scale, self.interpret)


class _Softmax(NamedTuple):
    maximum: Array
    total: Array
    weights: Array
    """Of the latest block, whose values are yet to be added."""


def _forward(q: Array, k: Array, v: Array, bounds: list[Array], scale: float, interpret: bool) -> tuple[Array, Array]:
    batch, length, heads, head_dim = q.shape
    walked, stages = _FORWARD_TILINGS[head_dim]
    ring = Ring.of(stages, Slot((walked, head_dim), k.dtype))
    return pipeline.launch(
        functools.partial(_forward_kernel, walked=walked, scale=scale),
        "attention_forward",
        grid={"block": length // OWNED, "seq": batch, "head": heads},
        outputs=(jax.ShapeDtypeStruct(q.shape, q.dtype), jax.ShapeDtypeStruct((batch, heads, length), jnp.float32)),
        scratch=(
            Owned.of(Slot((ROWS, head_dim), q.dtype), *(Slot((ROWS,), x.dtype) for x in bounds)),
            ring,
            ring,
            Slot((ROWS,), jnp.float32).times(CONSUMERS),
            plgpu.Barrier(num_barriers=CONSUMERS),
        ),
        interpret=interpret,
    )(q, k, v, bounds)


def _forward_kernel(*refs: Ref, walked: int, scale: float) -> None:
    q_ref, k_ref, v_ref, bounds_refs, out_ref, lse_ref, owned, keys, values, lse_buffers, turns = refs
    _, length, heads, head_dim = q_ref.shape
    seq, head, first_query = lax.axis_index("seq"), lax.axis_index("head"), pipeline.latest_queries_first(length)
    walk = pipeline.Walk.over_keys([ref.at[seq] for ref in bounds_refs], first_query, walked)

    def produce(step: Array) -> None:
        source = (seq, walk.window(step), lax.div(head, heads // k_ref.shape[2]))
        keys.fill(step, k_ref.at[source])
        values.fill(step, v_ref.at[source])

    def consume(consumer: Array) -> None:
        first_own = first_query + consumer * ROWS
        own = pl.ds(first_own, ROWS)
        q, *bounds = owned.fetch(consumer, q_ref.at[seq, own, head], *(ref.at[seq, own] for ref in bounds_refs))
        visible = pipeline.Visible.keys(bounds, first_own)

        def multiply_in_turn(step: Array, *other_terms: pipeline.Term) -> list[Array]:
            """The scores of block `step`, and the other terms' sums."""
            (k,) = keys.acquire(step)
            plgpu.barrier_wait(turns.at[consumer])
            sums = pipeline.accumulate(
                (pipeline.zeros(walked), q, k.transpose((1, 0))),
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
        first, nothing = jnp.int32(0), pipeline.as_rows(jnp.zeros(ROWS, jnp.float32))
        (scores,) = multiply_in_turn(first)
        softmax, _ = advance(first, scores, nothing + MASKED_MAXIMUM, nothing)
        out, softmax = lax.fori_loop(1, walk.blocks, visit, (pipeline.zeros(head_dim), softmax))
        (v,) = values.acquire(walk.blocks - 1)
        (out,) = pipeline.accumulate((out, softmax.weights, v))
        pipeline.write_out(
            (out * per_row(1 / softmax.total, out), q, out_ref.at[seq, own, head]),
            (softmax.maximum + jnp.log(softmax.total) * LOG2_E, lse_buffers.at[consumer], lse_ref.at[seq, head, own]),
        )

    pipeline.specialise(walk.blocks, produce, consume)


def _query_gradient(
    q: Array,
    k: Array,
    v: Array,
    bounds: list[Array],
    lse: Array,
    d_out: Array,
    delta: Array,
    scale: float,
    interpret: bool,
) -> Array:
    batch, length, heads, head_dim = q.shape
    walked, stages = _DQ_TILINGS[head_dim]
    queries, keys = Slot((ROWS, head_dim), q.dtype), Slot((walked, head_dim), k.dtype)
    statistics = Slot((ROWS,), lse.dtype)
    return pipeline.launch(
        functools.partial(_dq_kernel, walked=walked, scale=scale),
        "attention_dq",
        grid={"block": length // OWNED, "seq": batch, "head": heads},
        outputs=jax.ShapeDtypeStruct(q.shape, q.dtype),
        scratch=(
            Owned.of(queries, queries, statistics, statistics, *(Slot((ROWS,), x.dtype) for x in bounds)),
            Ring.of(stages, keys, keys),
        ),
        interpret=interpret,
    )(q, k, v, bounds, lse, d_out, delta)


def _dq_kernel(*refs: Ref, walked: int, scale: float) -> None:
    q_ref, k_ref, v_ref, bounds_refs, lse_ref, d_out_ref, delta_ref, dq_ref, owned, ring = refs
    _, length, heads, head_dim = q_ref.shape
    seq, head, first_query = lax.axis_index("seq"), lax.axis_index("head"), pipeline.latest_queries_first(length)
    walk = pipeline.Walk.over_keys([ref.at[seq] for ref in bounds_refs], first_query, walked)

    def produce(step: Array) -> None:
        source = (seq, walk.window(step), lax.div(head, heads // k_ref.shape[2]))
        ring.fill(step, k_ref.at[source], v_ref.at[source])

    def consume(consumer: Array) -> None:
        first_own = first_query + consumer * ROWS
        own = pl.ds(first_own, ROWS)
        q, d_out, lse_buffer, delta_buffer, *bounds = owned.fetch(
            consumer,
            *(ref.at[seq, own, head] for ref in (q_ref, d_out_ref)),
            *(ref.at[seq, head, own] for ref in (lse_ref, delta_ref)),
            *(ref.at[seq, own] for ref in bounds_refs),
        )
        lse, delta = (pipeline.as_rows(ref[...]) for ref in (lse_buffer, delta_buffer))
        visible = pipeline.Visible.keys(bounds, first_own)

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
            (dq,) = pipeline.accumulate((dq, d_scores.astype(k.dtype), k))
            ring.release(step)
            return dq

        dq = lax.fori_loop(0, walk.blocks, visit, pipeline.zeros(head_dim))
        pipeline.write_out((dq * scale, q, dq_ref.at[seq, own, head]))

    pipeline.specialise(walk.blocks, produce, consume)
