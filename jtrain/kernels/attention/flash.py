"""What the flash attention backends share: documents' bounds, padding, and the gradient from the log-sum-exp."""

import contextlib
import functools
import math
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from jtrain.kernels import hints

SAVED_NAME = "attention"
"""A gradient checkpointing policy that saves this name does not run the forward kernel twice."""
MASKED_MAXIMUM = -1e30
"""Starts the running maximum. From minus infinity, a query that sees nothing in its first block would get NaN."""
LOG2_E = math.log2(math.e)
MATMULS = {"attention_forward": 2, "attention_dq": 3, "attention_dkv": 4, "attention_backward": 5}
"""Of each Pallas kernel, for a block of queries and a block of keys."""

_ENOUGH_PROGRAMS = 512  # about four waves on an H100, whose multiprocessors hold one Mosaic program each


class SharedPrompts(NamedTuple):
    """Query `q` also sees the keys from `starts[q]` up to `ends[q]`, which is at most its own segment's start."""

    starts: Array
    ends: Array


class WindowedPrompts(SharedPrompts):
    """Each reply's window slides off the prompt anew. So `starts` may fall, and `Segments.ends` is only a bound."""


class Segments(NamedTuple):
    """Where the documents of packed sequences begin and end.

    Query `q` sees key `k` when `starts[q] <= k <= q`, which is the same as `k <= q < ends[k]`. All arrays are
    `[batch, length]` and never fall along a sequence, so a block's first and last token bound the blocks that it meets.

    With `prompts`, a document may be a prompt and then several replies, each of which sees only the prompt and itself.
    The rule by `ends` still holds, but `ends` then falls after each prompt.
    """

    starts: Array
    ends: Array
    prompts: SharedPrompts | None = None

    @classmethod
    def from_positions(
        cls, positions_bt: Array, shares_prompts: bool = False, window: Array | int | None = None
    ) -> "Segments":
        """A document begins wherever the position is 0. Padding is a run of one-token documents.

        With `shares_prompts`, a further reply begins wherever the position falls back to the prompt's length.
        With a sliding `window`, a query sees only so many positions, its own among them.
        """
        index = jnp.arange(positions_bt.shape[1], dtype=jnp.int32)
        if not shares_prompts:
            starts, ends = index - positions_bt, _next_beginning(positions_bt == 0)
            if window is None:
                return cls(starts, ends)
            return cls(jnp.maximum(starts, index - window + 1), jnp.minimum(ends, index + window))
        begins = (positions_bt != jnp.roll(positions_bt, 1, axis=1) + 1) | (index == 0)
        starts, first = (jax.lax.cummax(jnp.where(x, index, 0), axis=1) for x in (begins, positions_bt == 0))
        ends = _next_beginning(begins)
        at_start, at_end = (jnp.take_along_axis(positions_bt, x, 1, mode="fill", fill_value=0) for x in (starts, ends))
        is_shared, prompts = positions_bt < at_end, SharedPrompts(first, first + at_start)
        if window is not None:
            starts, ends = jnp.maximum(starts, index - window + 1), jnp.minimum(ends, index + window)
            is_shared &= at_end < positions_bt + window
            prompts = WindowedPrompts(first + jnp.clip(positions_bt - window + 1, 0, at_start), prompts.ends)
        return cls(starts, jnp.where(is_shared, _next_beginning(positions_bt == 0), ends), prompts)

    @property
    def query_bounds(self) -> list[Array]:
        """What a kernel needs to know of each query."""
        return [self.starts, *(self.prompts or ())]

    def visible(self, first_query: Array | int, queries: int, keys_k: Array) -> Array:
        """`[batch, query, key]`: whether each of so many consecutive queries sees each of these keys."""

        def of_queries(bounds_bt: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(bounds_bt, first_query, queries, axis=1)[:, :, None]

        visible_bqk = (of_queries(self.starts) <= keys_k) & (keys_k <= first_query + jnp.arange(queries)[:, None])
        if self.prompts is None:
            return visible_bqk
        return visible_bqk | (of_queries(self.prompts.starts) <= keys_k) & (keys_k < of_queries(self.prompts.ends))

    def offsets(self, count: int) -> tuple[Array, Array]:
        """Where each sequence's documents begin, and their lengths: both `[batch, count]`, and filled up with -1.

        A run of padding counts as one document, so that `count` need not grow with it.
        """
        length = self.starts.shape[1]
        is_alone = self.ends - self.starts == 1
        follows_alone = jnp.pad(is_alone[:, :-1], ((0, 0), (1, 0)))
        begins = (self.starts == jnp.arange(length)) & ~(is_alone & follows_alone)
        number_bt = jnp.cumsum(begins, axis=1) - 1
        lengths = jnp.sum(number_bt[:, None] == jnp.arange(count)[:, None], axis=2, dtype=jnp.int32)
        firsts = jnp.cumsum(lengths, axis=1) - lengths
        return jnp.where(lengths > 0, firsts, -1), jnp.where(lengths > 0, lengths, -1)

    def padded(self, length: int) -> "Segments":
        batch, present = self.starts.shape
        index = jnp.broadcast_to(jnp.arange(present, length, dtype=jnp.int32), (batch, length - present))
        starts, prompts = jax.tree.map(lambda x: jnp.concatenate([x, index], 1), (self.starts, self.prompts))
        return Segments(starts, jnp.concatenate([self.ends, index + 1], 1), prompts)


def _next_beginning(begins_bt: Array) -> Array:
    length = begins_bt.shape[1]
    after = jnp.where(jnp.roll(begins_bt, -1, axis=1), jnp.arange(1, length + 1, dtype=jnp.int32), length)
    return jax.lax.cummin(after, axis=1, reverse=True)


class Backend(Protocol):
    """`q` is `[batch, length, heads, head_dim]`; `k` and `v` have fewer heads; `lse` is `[batch, heads, length]`."""

    def padded_shape(self, length: int, head_dim: int, dtype: jnp.dtype) -> tuple[int, int]: ...

    def forward(self, q: Array, k: Array, v: Array, segments: Segments, scale: float) -> tuple[Array, Array]:
        """The output and `lse`."""

    def backward(
        self, q: Array, k: Array, v: Array, segments: Segments, scale: float, lse: Array, d_out: Array, delta: Array
    ) -> tuple[Array, Array, Array]:
        """The gradients of `q`, `k` and `v`. `delta` is each query's `out . d_out`, shaped like `lse`."""


def attention(backend: Backend, q: Array, k: Array, v: Array, segments: Segments) -> Array:
    """Differentiable attention by a backend, on inputs padded to the shape that it takes."""
    _, length, _, head_dim = q.shape
    padded_length, padded_dim = backend.padded_shape(length, head_dim, q.dtype)
    q, k, v = (jnp.pad(x, ((0, 0), (0, padded_length - length), (0, 0), (0, padded_dim - head_dim))) for x in (q, k, v))
    return _flash(backend, head_dim**-0.5, q, k, v, segments.padded(padded_length))[:, :length, :, :head_dim]


def counting_flops(kernel: str, q: Array, block: int) -> contextlib.AbstractContextManager:
    """Around a kernel's call: a hint of its FLOPs, for all pairs of blocks on or below the diagonal."""
    return hints.flops(MATMULS[kernel] * q.size * (q.shape[1] + block))


def query_head_shares(q: Array, k: Array, block: int) -> int:
    """Among how many dkv programs a key head's query heads are split. Few key heads would make too few programs."""
    batch, length, groups, _ = k.shape
    repeats, programs = q.shape[2] // groups, groups * batch * length // block
    return next((n for n in range(1, repeats) if repeats % n == 0 and n * programs >= _ENOUGH_PROGRAMS), repeats)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _flash(backend: Backend, scale: float, q: Array, k: Array, v: Array, segments: Segments) -> Array:
    return backend.forward(q, k, v, segments, scale)[0]


def _forward(backend: Backend, scale: float, q: Array, k: Array, v: Array, segments: Segments) -> tuple[Array, tuple]:
    out, lse = (checkpoint_name(x, SAVED_NAME) for x in backend.forward(q, k, v, segments, scale))
    return out, (q, k, v, segments, out, lse)


def _backward(backend: Backend, scale: float, saved: tuple, d_out: Array) -> tuple:
    q, k, v, segments, out, lse = saved
    delta = jnp.sum(out.astype(jnp.float32) * d_out.astype(jnp.float32), axis=-1).transpose(0, 2, 1)
    return *backend.backward(q, k, v, segments, scale, lse, d_out, delta), None


_flash.defvjp(_forward, _backward)
