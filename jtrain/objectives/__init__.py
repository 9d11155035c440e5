"""What a language model is trained to minimise. Each objective is a file here, and the step knows only this seam."""

from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jtrain.data.packing import Batch
from jtrain.objectives.chunked_head import ChunkedHead
from jtrain.parallel.zero import largest_of_devices, sum_over_devices


class Statistics(NamedTuple):
    """Sums and maxima, never means, so that they combine over micro-batches and devices however a step is split."""

    loss: Any
    count: Any
    """Of what the loss is a mean over. Both may be arrays of parts, whose sums are the totals."""
    sums: dict[str, Any]
    maxima: dict[str, Any]

    @property
    def mean_loss(self) -> Any:
        return self.loss.sum() / self.count.sum().clip(1)

    def plus(self, other: "Statistics") -> "Statistics":
        maximum = jnp.maximum if isinstance(other.loss, jax.Array) else max
        maxima = jax.tree.map(maximum, self.maxima, other.maxima)
        loss, count, sums = jax.tree.map(lambda a, b: a + b, self[:3], other[:3])
        return Statistics(loss, count, sums, maxima)

    def over_devices(self) -> "Statistics":
        return Statistics(*sum_over_devices(self[:3]), largest_of_devices(self.maxima))


class Objective(Protocol):
    """Single-device code for one micro-batch."""

    @property
    def identity(self) -> str | None:
        """Its name, with any setting that changes what its loss means. None for the plain cross-entropy.

        Checkpoints store it. A resume refuses another, and validation losses under two are never compared.
        """

    def count(self, batch: Batch) -> Array:
        """How many things the loss is a mean over, in one micro-batch or in a stack of them."""

    def zero_statistics(self, seq_len: int) -> Statistics:
        """Those of no batch at all, shaped like those from `loss`."""

    def loss(self, hidden_nd: Array, head: ChunkedHead, batch: Batch) -> tuple[Statistics, Array | None]:
        """The statistics, with the summed loss, and the gradient of `hidden_nd` as `head` has returned it."""

    def scalars(self, statistics: Statistics) -> dict[str, Any]:
        """What is logged besides the loss, from the statistics of a whole step or a whole validation."""

    def cross_entropy(self, statistics: Statistics) -> Any:
        """The mean over the targets, from which a validation's perplexity is taken."""
