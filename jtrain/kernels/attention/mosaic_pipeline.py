"""The warp-specialised pipeline of the Mosaic attention kernels: shared memory, barriers, and the walk over blocks.

A program has three warpgroups: a producer that copies blocks to shared memory, and two consumers that multiply them.
A barrier remembers only the parity of its phase, so a warpgroup that skipped a step would hang or read a stale block.
All three therefore take the same steps, and there is always at least one.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

Ref = Any
Term = tuple[Array, Array | Ref, Ref]

CONSUMERS = 2
ROWS = 64
"""Tokens that one consumer owns: the height of a `wgmma`."""
OWNED = CONSUMERS * ROWS

# The three warpgroups start with 168 registers a thread. A consumer waits forever for more than the producer gives up.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240
_THREAD_BITS = 0b110  # of an accumulator's column: four threads hold two columns each out of every eight


class Tiling(NamedTuple):
    walked: int
    """Tokens in each block that a program reads. It divides `OWNED`."""
    stages: int
    """Such blocks in shared memory at once."""


class Slot(NamedTuple):
    """The shape of one array in shared memory."""

    shape: tuple[int, ...]
    dtype: Any

    def times(self, count: int) -> Any:
        tile = 8, 128 // jnp.dtype(self.dtype).itemsize
        swizzled = (plgpu.TilingTransform(tile), plgpu.SwizzleTransform(128))  # as `wgmma` reads a matrix
        return plgpu.SMEM((count, *self.shape), self.dtype, transforms=swizzled if len(self.shape) == 2 else ())


class Ring(NamedTuple):
    """Stages that the producer fills in turn, and refills once both consumers have released them."""

    buffers: Sequence[Ref]
    filled: Ref
    released: Ref

    @classmethod
    def of(cls, stages: int, *slots: Slot) -> "Ring":
        return cls(
            [slot.times(stages) for slot in slots],
            plgpu.Barrier(num_arrivals=len(slots), num_barriers=stages),
            plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=stages),
        )

    def fill(self, step: Array, *sources: Ref) -> None:
        stage = self._stage(step)
        pl.when(step != stage)(lambda: plgpu.barrier_wait(self.released.at[stage]))
        for source, buffer in zip(sources, self.buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer.at[stage], self.filled.at[stage])

    def acquire(self, step: Array) -> list[Ref]:
        stage = self._stage(step)
        plgpu.barrier_wait(self.filled.at[stage])
        return [buffer.at[stage] for buffer in self.buffers]

    def release(self, step: Array) -> None:
        """Every `wgmma` on the stage must have finished, and plain loads from it need a `commit_smem` first."""
        plgpu.barrier_arrive(self.released.at[self._stage(step)])

    def _stage(self, step: Array) -> Array:
        return lax.rem(step, self.buffers[0].shape[0])


class Owned(NamedTuple):
    """Each consumer's own rows, which stay in shared memory for the whole program."""

    buffers: Sequence[Ref]
    filled: Ref

    @classmethod
    def of(cls, *slots: Slot) -> "Owned":
        filled = plgpu.Barrier(num_arrivals=len(slots), num_barriers=CONSUMERS)
        return cls([slot.times(CONSUMERS) for slot in slots], filled)

    def fetch(self, consumer: Array, *sources: Ref) -> list[Ref]:
        buffers = [buffer.at[consumer] for buffer in self.buffers]
        for source, buffer in zip(sources, buffers, strict=True):
            plgpu.copy_gmem_to_smem(source, buffer, self.filled.at[consumer])
        plgpu.barrier_wait(self.filled.at[consumer])
        return buffers


class Walk(NamedTuple):
    """Blocks of `size` tokens from the token `first`. They include the owned block, so there is always one."""

    first: Array
    blocks: Array
    size: int
    gap: tuple[Array, Array] | None = None
    """The first token and the length of a stretch that is passed over."""

    @classmethod
    def over_keys(cls, bounds_refs: Sequence[Ref], first_query: Array, size: int) -> "Walk":
        """`bounds_refs` are the segments' starts, and then the starts and ends of any shared prompts."""

        def block_of(starts_ref: Ref) -> Array:
            return lax.div(jnp.clip(starts_ref[first_query], 0, first_query), size) * size

        own = block_of(bounds_refs[0])
        if len(bounds_refs) == 1:
            return cls(own, lax.div(first_query + OWNED - own, size), size)
        first = jnp.minimum(block_of(bounds_refs[1]), own)
        gap = jnp.clip(lax.div(bounds_refs[2][first_query + OWNED - 1] + size - 1, size) * size, first, own)
        return cls(first, lax.div(first_query + OWNED - own + gap - first, size), size, (gap, own - gap))

    @classmethod
    def over_queries(cls, most_ends_ref: Ref, first_key: Array, size: int) -> "Walk":
        """At the last of a program's keys, `most_ends_ref` has the largest of their ends."""
        end = jnp.clip(most_ends_ref[first_key + OWNED - 1], first_key + OWNED, most_ends_ref.shape[0])
        return cls(first_key, lax.div(end - first_key + size - 1, size), size)

    def start(self, block: Array) -> Array:
        start = self.first + block * self.size
        return start if self.gap is None else start + jnp.where(start >= self.gap[0], self.gap[1], 0)

    def window(self, block: Array) -> pl.Slice | slice:
        return pl.ds(self.start(block), self.size)


class Visible(NamedTuple):
    """Each of a consumer's rows sees the columns in `[low, high)`, and all of them see `[shared_low, shared_high)`."""

    low: Array
    high: Array
    shared_low: Array
    shared_high: Array
    gap_refs: Sequence[Ref] = ()
    """The bounds of what each row does not see after all: the other replies between its prompt and its own."""

    @classmethod
    def keys(cls, own_bounds_refs: Sequence[Ref], first_query: Array) -> "Visible":
        (starts_ref, *prompt_refs), first_end = own_bounds_refs, first_query + 1
        low_ref, gap_refs = (prompt_refs[0], (prompt_refs[1], starts_ref)) if prompt_refs else (starts_ref, ())
        return cls(as_rows(low_ref[...]), _count_from(first_end), low_ref[ROWS - 1], first_end, gap_refs)

    @classmethod
    def queries(cls, own_ends_ref: Ref, first_key: Array, least_end: Array) -> "Visible":
        return cls(_count_from(first_key), as_rows(own_ends_ref[...]), first_key + ROWS - 1, least_end)

    def mask(self, block: Array, first_column: Array, hidden: float) -> Array:
        def is_within(low: Array, high: Array) -> Array:
            columns = plgpu.broadcasted_iota(jnp.int32, block.shape, 1, layout=plgpu.Layout.WGMMA)
            # With the thread's part of a column moved to the bounds, the rest is a constant and needs no register.
            # The barrier keeps LLVM from putting the parts together again.
            bounds = lax.optimization_barrier((low - first_column, high - first_column))
            of_thread, constant = columns & _THREAD_BITS, columns & ~_THREAD_BITS
            low, high = (per_row(bound, block) - of_thread for bound in bounds)
            return (low <= constant) & (constant < high)

        stop = first_column + block.shape[1]
        all_visible = (self.shared_low <= first_column) & (stop <= self.shared_high)
        masked = lax.cond(all_visible, lambda: block, lambda: jnp.where(is_within(self.low, self.high), block, hidden))
        if not self.gap_refs:
            return masked
        # In a branch of its own: together, the two masks would spill registers.
        gap_low, gap_high = self.gap_refs
        meets_no_gap = (stop <= gap_low[0]) | (gap_high[ROWS - 1] <= first_column)
        return lax.cond(
            meets_no_gap,
            lambda: masked,
            lambda: jnp.where(is_within(as_rows(gap_low[...]), as_rows(gap_high[...])), hidden, masked),
        )


def write_out(*results: tuple[Array, Ref, Ref]) -> None:
    """Sends each value, through a shared buffer that nothing reads any more, to its place in global memory."""
    for value, buffer, _ in results:
        buffer[...] = value.astype(buffer.dtype)
    plgpu.commit_smem()
    for _, buffer, destination in results:
        plgpu.copy_smem_to_gmem(buffer, destination)
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # shared memory is given away when the program ends


def specialise(steps: Array, produce: Callable[[Array], None], consume: Callable[[Array], None]) -> None:
    """Calls `produce(step)` for each step on the producer, and `consume(consumer)` once on each consumer."""
    warpgroup = lax.axis_index("warpgroup")

    def producer() -> None:
        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        pl.loop(0, steps)(produce)

    def consumer() -> None:
        plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        consume(warpgroup)

    lax.cond(warpgroup == CONSUMERS, producer, consumer)


def launch(
    kernel: Callable[..., None], name: str, grid: dict[str, int], outputs: Any, scratch: Any, interpret: bool
) -> Callable[..., Any]:
    """The kernel as a function. Programs start in the order of `grid`, with its last axis moving fastest."""
    return plgpu.kernel(
        kernel,
        out_type=outputs,
        scratch_types=scratch,
        grid=tuple(grid.values()),
        grid_names=tuple(grid),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        interpret=interpreter() if interpret else None,
    )


def latest_queries_first(length: int) -> Array:
    """This program's first query. Late queries have the most work, so their programs start first."""
    return length - OWNED * (lax.axis_index("block") + 1)


def as_rows(vector: Array) -> Array:
    """Gives each thread the entries for the rows of an accumulator that it holds."""
    return plgpu.layout_cast(vector, plgpu.Layout.WGMMA.reduce(1))


def per_row(vector: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(vector, like.shape, [0])


def in_every_row(vector: Array) -> Array:
    return lax.broadcast_in_dim(plgpu.layout_cast(vector, plgpu.Layout.WGMMA.reduce(0)), (ROWS, len(vector)), [1])


def zeros(columns: int) -> Array:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), plgpu.Layout.WGMMA)


def accumulate(*terms: Term, once_started: Callable[[], None] = lambda: None) -> list[Array]:
    """`total + left @ right` for each `(total, left, right)`. No `wgmma` is running when it returns."""

    def multiply(total_refs: list[Ref]) -> None:
        for total_ref, (_, left, right) in zip(total_refs, terms, strict=True):
            plgpu.wgmma(total_ref, left, right)
        once_started()

    return pl.run_state(multiply)([plgpu.ACC.init(total) for total, _, _ in terms])


def interpreter() -> Any:
    if not hasattr(plgpu, "InterpretGPUParams"):
        raise ValueError("A Mosaic kernel needs an H100 or H200 on this version of JAX, which cannot interpret it.")
    return plgpu.InterpretGPUParams(detect_races=True)


def _count_from(first: Array) -> Array:
    return first + plgpu.broadcasted_iota(jnp.int32, (ROWS,), 0, layout=plgpu.Layout.WGMMA.reduce(1))
