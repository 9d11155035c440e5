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

    def padded(self, length: int) -> "Segments":
        batch, present = self.starts.shape
        index = jnp.broadcast_to(jnp.arange(present, length, dtype=jnp.int32), (batch, length - present))
        return Segments(jnp.concatenate([self.starts, index], 1), jnp.concatenate([self.ends, index + 1], 1))
