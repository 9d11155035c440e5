"""Where the documents of a packed row begin and end."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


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
