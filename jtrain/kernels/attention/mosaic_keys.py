"""The Mosaic kernels whose programs own a block of keys, and walk over the queries that see it.

One makes the gradients of the keys and the values. The other also adds each block's part of the queries' gradient to a
sum in fp32, as in FlashAttention-3. It is then the whole backward pass, in five matmuls instead of seven, but programs
add in any order, so its last bits do not repeat.

Scores are transposed here, keys by queries, because `wgmma` takes only its left side from registers.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jtrain.kernels.attention import mosaic_pipeline as pipeline
from jtrain.kernels.attention.flash import LOG2_E, Segments, query_head_shares
from jtrain.kernels.attention.mosaic_pipeline import CONSUMERS, OWNED, ROWS, Owned, Ref, Ring, Slot, Tiling, Walk

# By head size. In one pass, a block's dq must make one square of `ROWS` for each consumer.
_DKV_TILINGS = {64: Tiling(128, 3), 128: Tiling(64, 3)}
_ONE_PASS_TILINGS = {64: Tiling(128, 2), 128: Tiling(64, 2)}

_SECTION_PROGRAMS = 256  # two waves on an H100, so that short programs can even out the long ones


class Inputs(NamedTuple):
    """Arrays, or in a kernel their refs."""

    q: Ref
    k: Ref
    v: Ref
    bounds: Sequence[Ref]
    """From `key_bounds`."""
    lse: Ref
    d_out: Ref
    delta: Ref


def key_bounds(segments: Segments) -> list[Array]:
    """The ends. If they fall, also the least among each consumer's keys, and the largest among each program's."""
    if segments.prompts is None:
        return [segments.ends]
    least, most = (segments.ends.reshape(len(segments.ends), -1, size) for size in (ROWS, OWNED))
    return [segments.ends, jnp.repeat(least.min(2), ROWS, axis=1), jnp.repeat(most.max(2), OWNED, axis=1)]


def key_value_gradients(inputs: Inputs, scale: float, interpret: bool) -> tuple[Array, Array]:
    batch, length, _, head_dim = inputs.k.shape
    tiling, share = _DKV_TILINGS[head_dim], _shares_of_gradient(inputs)
    dk, dv = pipeline.launch(
        functools.partial(_dkv_kernel, walked=tiling.walked, scale=scale),
        "attention_dkv",
        grid={"block": length // OWNED, "seq": batch, "share": share.shape[2]},
        outputs=[share, share],
        scratch=_buffers(inputs, tiling),
        interpret=interpret,
    )(inputs)
    return _summed(dk, inputs.k), _summed(dv, inputs.v)


def all_gradients(inputs: Inputs, scale: float, interpret: bool) -> tuple[Array, Array, Array]:
    """Programs start a section of the batch at a time, so that those which add to the same dq find it in the cache."""
    batch, length, _, head_dim = inputs.k.shape
    tiling, share = _ONE_PASS_TILINGS[head_dim], _shares_of_gradient(inputs)
    blocks, all_shares = length // OWNED, batch * share.shape[2]
    members = next(
        (n for n in range(1, all_shares) if all_shares % n == 0 and n * blocks >= _SECTION_PROGRAMS), all_shares
    )
    # Unless the zero is tied to this layer, XLA keeps one array of zeros for all layers, and copies it for each.
    zero, delta = lax.optimization_barrier((jnp.float32(0), inputs.delta))
    dq_ref = jax.new_ref(jnp.full(inputs.q.shape, zero))
    dk, dv = pipeline.launch(
        functools.partial(_one_pass_kernel, walked=tiling.walked, members=members, scale=scale),
        "attention_backward",
        grid={"section": all_shares // members, "block": blocks, "member": members},
        outputs=[share, share],
        scratch=(*_buffers(inputs, tiling), _Exchange.of(tiling.walked, inputs.q.dtype)),
        interpret=interpret,
    )(inputs._replace(delta=delta), dq_ref)
    return (jax.freeze(dq_ref) * scale).astype(inputs.q.dtype), _summed(dk, inputs.k), _summed(dv, inputs.v)


def _shares_of_gradient(inputs: Inputs) -> jax.ShapeDtypeStruct:
    """Like the keys, with a head for each share of a key head's query heads."""
    batch, length, groups, head_dim = inputs.k.shape
    shares = query_head_shares(inputs.q, inputs.k, OWNED)
    return jax.ShapeDtypeStruct((batch, length, groups * shares, head_dim), inputs.k.dtype)


def _summed(shares: Array, like: Array) -> Array:
    return shares.reshape(*like.shape[:3], -1, like.shape[3]).sum(3, jnp.float32).astype(like.dtype)


def _buffers(inputs: Inputs, tiling: Tiling) -> tuple[Owned, Ring]:
    head_dim = inputs.k.shape[3]
    queries, keys = Slot((tiling.walked, head_dim), inputs.q.dtype), Slot((ROWS, head_dim), inputs.k.dtype)
    statistics = Slot((tiling.walked,), inputs.lse.dtype)
    return (
        Owned.of(keys, keys, Slot((ROWS,), inputs.bounds[0].dtype)),
        Ring.of(tiling.stages, queries, queries, statistics, statistics),
    )


class _Keys(NamedTuple):
    """One consumer's keys and values, in shared memory."""

    k: Ref
    v: Ref
    visible: pipeline.Visible
    place: tuple
    """Of their gradients."""


class _Program(NamedTuple):
    """Each step visits one block of queries in one of the share's heads."""

    inputs: Inputs
    seq: Array
    share: Array
    heads_in_share: int
    walk: Walk
    scale: float
    from_last: bool

    @classmethod
    def of(
        cls, inputs: Inputs, dk_ref: Ref, seq: Array, share: Array, walked: int, scale: float, from_last: bool = False
    ) -> "_Program":
        walk = Walk.over_queries(inputs.bounds[-1].at[seq], lax.axis_index("block") * OWNED, walked)
        return cls(inputs, seq, share, inputs.q.shape[2] // dk_ref.shape[2], walk, scale, from_last)

    @property
    def steps(self) -> Array:
        return self.walk.blocks * self.heads_in_share

    def first_query(self, step: Array) -> Array:
        block = lax.div(step, self.heads_in_share)
        return self.walk.start(self.walk.blocks - 1 - block if self.from_last else block)

    def head(self, step: Array) -> Array:
        return self.share * self.heads_in_share + lax.rem(step, self.heads_in_share)

    def produce(self, ring: Ring, step: Array) -> None:
        inputs, window, head = self.inputs, pl.ds(self.first_query(step), self.walk.size), self.head(step)
        ring.fill(
            step,
            *(ref.at[self.seq, window, head] for ref in (inputs.q, inputs.d_out)),
            *(ref.at[self.seq, head, window] for ref in (inputs.lse, inputs.delta)),
        )

    def fetch(self, owned: Owned, consumer: Array) -> _Keys:
        inputs, seq, first_own = self.inputs, self.seq, self.walk.first + consumer * ROWS
        own = pl.ds(first_own, ROWS)
        group = lax.div(self.share, inputs.q.shape[2] // inputs.k.shape[2] // self.heads_in_share)
        sources = inputs.k.at[seq, own, group], inputs.v.at[seq, own, group], inputs.bounds[0].at[seq, own]
        k, v, ends = owned.fetch(consumer, *sources)
        least_end = ends[0] if len(inputs.bounds) == 1 else inputs.bounds[1][seq, first_own]
        return _Keys(k, v, pipeline.Visible.queries(ends, first_own, least_end), (seq, own, self.share))

    def weigh(self, keys: _Keys, step: Array, q: Ref, d_out: Ref, lse: Ref, delta: Ref) -> tuple[Array, Array]:
        """The weights, and the scores' gradient."""
        # The sums start from what must be subtracted, which then needs no registers of its own.
        scores, d_weights = pipeline.accumulate(
            (pipeline.in_every_row(lse[...] * (-1 / (self.scale * LOG2_E))), keys.k, q.transpose((1, 0))),
            (pipeline.in_every_row(-delta[...]), keys.v, d_out.transpose((1, 0))),
        )
        weights = jnp.exp2(keys.visible.mask(scores, self.first_query(step), -jnp.inf) * (self.scale * LOG2_E))
        return weights.astype(q.dtype), (weights * d_weights).astype(q.dtype)

    def write_out(self, keys: _Keys, dk: Array, dv: Array, dk_ref: Ref, dv_ref: Ref) -> None:
        pipeline.write_out((dk * self.scale, keys.k, dk_ref.at[keys.place]), (dv, keys.v, dv_ref.at[keys.place]))


def _dkv_kernel(inputs: Inputs, *refs: Ref, walked: int, scale: float) -> None:
    dk_ref, dv_ref, owned, ring = refs
    program = _Program.of(inputs, dk_ref, lax.axis_index("seq"), lax.axis_index("share"), walked, scale)

    def consume(consumer: Array) -> None:
        keys = program.fetch(owned, consumer)

        def visit(step: Array, carry: list[Array]) -> list[Array]:
            dk, dv = carry
            q, d_out, lse, delta = ring.acquire(step)
            weights, d_scores = program.weigh(keys, step, q, d_out, lse, delta)
            carry = pipeline.accumulate((dk, d_scores, q), (dv, weights, d_out))
            plgpu.commit_smem()  # orders the loads of `lse` and `delta` before the copy that replaces them
            ring.release(step)
            return carry

        dk, dv = lax.fori_loop(0, program.steps, visit, [pipeline.zeros(dk_ref.shape[3]) for _ in range(2)])
        program.write_out(keys, dk, dv, dk_ref, dv_ref)

    pipeline.specialise(program.steps, functools.partial(program.produce, ring), consume)


class _Exchange(NamedTuple):
    """The consumers pool their scores' gradients, and each makes half of a block's dq from all the program's keys.

    That halves what is added to global memory. Steps use two sets of buffers in turn, so one meeting a step is enough:
    whoever is past it knows that the other has finished with the set of the step before.
    """

    d_scores: Ref
    dq: Ref
    meeting: Ref

    @classmethod
    def of(cls, walked: int, dtype: Any) -> "_Exchange":
        return cls(
            Slot((ROWS, walked), dtype).times(2 * CONSUMERS),
            Slot((ROWS, ROWS), jnp.float32).times(CONSUMERS),
            plgpu.Barrier(num_arrivals=CONSUMERS),
        )

    def buffer(self, step: Array, consumer: Array | int) -> Ref:
        return self.d_scores.at[lax.rem(step, 2) * CONSUMERS + consumer]

    def offer(self, step: Array, consumer: Array, d_scores: Array) -> None:
        self.buffer(step, consumer)[...] = d_scores
        plgpu.commit_smem()
        plgpu.barrier_arrive(self.meeting)

    def multiply(self, step: Array, all_keys: Ref, first_row: Array | int, first_column: Array | int) -> Array:
        """A square of the block's dq, once both consumers have made their offers."""

        def over_all_keys(dq_ref: Ref) -> None:
            for owner in range(CONSUMERS):
                d_scores = self.buffer(step, owner).at[:, pl.ds(first_row, ROWS)]
                plgpu.wgmma(dq_ref, d_scores.transpose((1, 0)), all_keys.at[owner, :, pl.ds(first_column, ROWS)])

        plgpu.barrier_wait(self.meeting)
        return pl.run_state(over_all_keys)(plgpu.ACC.init(pipeline.zeros(ROWS)))

    def add(self, consumer: Array, dq: Array, destination: Ref) -> None:
        buffer = self.dq.at[consumer]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # for the step before
        buffer[...] = dq
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, destination, reduction_op="add")


def _one_pass_kernel(inputs: Inputs, *refs: Ref, walked: int, members: int, scale: float) -> None:
    dq_ref, dk_ref, dv_ref, owned, ring, exchange = refs
    index, shares = lax.axis_index("section") * members + lax.axis_index("member"), dk_ref.shape[2]
    # From a document's last queries, its programs keep in step, and so add to the same blocks at about the same time.
    program = _Program.of(inputs, dk_ref, lax.div(index, shares), lax.rem(index, shares), walked, scale, from_last=True)

    def consume(consumer: Array) -> None:
        keys, (all_k, all_v, _) = program.fetch(owned, consumer), owned.buffers

        def visit(step: Array, carry: list[Array]) -> list[Array]:
            dk, dv = carry
            # Tied to the step, the consumer's addresses are worked out anew. Kept in registers, they would spill.
            own, _ = lax.optimization_barrier((consumer, step))
            q, d_out, lse, delta = ring.acquire(step)
            own_keys = keys._replace(k=all_k.at[own], v=all_v.at[own])
            weights, d_scores = program.weigh(own_keys, step, q, d_out, lse, delta)
            exchange.offer(step, own, d_scores)  # its commit also covers the loads of `lse` and `delta`
            carry = pipeline.accumulate((dk, d_scores, q), (dv, weights, d_out))
            ring.release(step)
            first_row, first_column = (own * ROWS, 0) if walked > ROWS else (0, own * ROWS)
            dq = exchange.multiply(step, all_k, first_row, first_column)
            rows, columns = pl.ds(program.first_query(step) + first_row, ROWS), pl.ds(first_column, ROWS)
            exchange.add(own, dq, dq_ref.at[program.seq, rows, program.head(step), columns])
            return carry

        dk, dv = lax.fori_loop(0, program.steps, visit, [pipeline.zeros(dk_ref.shape[3]) for _ in range(2)])
        # The other consumer may still be reading these keys, through whose buffer dk goes out.
        plgpu.barrier_arrive(exchange.meeting)
        plgpu.barrier_wait(exchange.meeting)
        program.write_out(keys, dk, dv, dk_ref, dv_ref)

    pipeline.specialise(program.steps, functools.partial(program.produce, ring), consume)
