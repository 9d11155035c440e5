"""What the backends share: padding, and a gradient that recomputes the scores from their log-sum-exp.

Where the documents of a packed row begin and end.
"""

import contextlib
import functools
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jtrain.kernels import hints


class Segments(NamedTuple):
    """Query `q` sees key `k` when `starts[q] <= k <= q`, which is the same as `k <= q < ends[k]`.

    Both arrays are `[batch, length]` and never fall along a row, so the first and last token of a block bound
    the blocks that it meets.
    """

    starts: jax.Array
    ends: jax.Array

    @classmethod
    def from_positions(cls, positions_bt: jax.Array) -> "Segments":
        """A document begins wherever the position is 0. Padding is a run of one-token documents."""
        length = positions_bt.shape[1]
        index = jnp.arange(length, dtype=jnp.int32)
        is_last = jnp.roll(positions_bt == 0, -1, axis=1)
        return cls(index - positions_bt, jax.lax.cummin(jnp.where(is_last, index + 1, length), axis=1, reverse=True))

    def offsets(self, count: int) -> tuple[jax.Array, jax.Array]:
        """Where each row's documents begin, and their lengths: both `[batch, count]`, and filled up with -1.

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
        return Segments(jnp.concatenate([self.starts, index], 1), jnp.concatenate([self.ends, index + 1], 1))


SAVED_NAME = "attention"
"""A recompute policy that saves this name does not run the forward kernel twice."""

MASKED_MAXIMUM = -1e30
"""Starts the running maximum. From minus infinity, a query that sees nothing in its first block would get NaN."""

Array = jax.Array


class Backend(Protocol):
    """`q` is `[batch, length, heads, head_dim]`; `k` and `v` have fewer heads; `lse` is `[batch, heads, length]`."""

    def padded_shape(self, length: int, head_dim: int, dtype: jnp.dtype) -> tuple[int, int]: ...

    def forward(self, q: Array, k: Array, v: Array, segments: Segments, scale: float) -> tuple[Array, Array]:
        """The output and `lse`."""
        ...

    def backward(
        self, q: Array, k: Array, v: Array, segments: Segments, scale: float, lse: Array, d_out: Array, delta: Array
    ) -> tuple[Array, Array, Array]:
        """The gradients of `q`, `k` and `v`. `delta` is each query's `out . d_out`, shaped like `lse`."""
        ...


def counting_flops(q: Array, matmuls: int, block: int) -> contextlib.AbstractContextManager:
    """Around a kernel that does so many matmuls for each pair of blocks on or below the diagonal."""
    return hints.flops(matmuls * q.size * (q.shape[1] + block))


def attention(backend: Backend, q: Array, k: Array, v: Array, segments: Segments) -> Array:
    _, length, _, head_dim = q.shape
    padded_length, padded_dim = backend.padded_shape(length, head_dim, q.dtype)
    q, k, v = (jnp.pad(x, ((0, 0), (0, padded_length - length), (0, 0), (0, padded_dim - head_dim))) for x in (q, k, v))
    return _flash(backend, head_dim**-0.5, q, k, v, segments.padded(padded_length))[:, :length, :, :head_dim]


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
