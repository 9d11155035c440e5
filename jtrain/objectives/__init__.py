"""What a language model is trained to minimise. Each objective is a file here, and the step knows only this seam."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jtrain.data.packing import NO_TARGET, Batch
from jtrain.objectives.chunked_head import ChunkedHead
from jtrain.parallel.zero import largest_of_devices, sum_over_devices


class Statistics(NamedTuple):
    """Sums and maxima, never means, so that they combine over micro-batches and devices however a step is split."""

    loss: Any
    count: Any
    """Of what the loss is a mean over. Both may be arrays of parts, whose sums are the totals."""
    sums: dict[str, Any]
    maxima: dict[str, Any]

    @classmethod
    def zeros(cls, *names: str) -> "Statistics":
        return cls(jnp.float32(0), jnp.int32(0), dict.fromkeys(names, jnp.float32(0)), {})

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


class Outputs(NamedTuple):
    """What a reference model or a teacher makes of a micro-batch."""

    hidden_nd: Array
    head: ChunkedHead


class Objective(abc.ABC):
    """Single-device code for one micro-batch."""

    @property
    @abc.abstractmethod
    def identity(self) -> str | None:
        """Its name, with any setting that changes what its loss means. None for the plain cross-entropy.

        Checkpoints store it. A resume refuses another, and validation losses under two are never compared.
        """

    @property
    def needs_reference(self) -> bool:
        """Whether `loss` is to get the outputs of a second model, which does not train."""
        return False

    @property
    def extras(self) -> tuple[str, ...]:
        """The names in `Batch.extras` that a batch must bring."""
        return ()

    def prepared(self, batch: Batch) -> Batch:
        """All micro-batches of a step, with whatever `loss` needs to know of the whole step."""
        return batch

    def count(self, batch: Batch) -> Array:
        """How many things the loss is a mean over, in one micro-batch or in a stack of them."""
        return jnp.sum(batch.targets != NO_TARGET)

    @abc.abstractmethod
    def zero_statistics(self, seq_len: int) -> Statistics:
        """Those of no batch at all, shaped like those from `loss`."""

    @abc.abstractmethod
    def loss(
        self, hidden_nd: Array, head: ChunkedHead, batch: Batch, reference: Outputs | None = None
    ) -> tuple[Statistics, Array | None]:
        """The statistics, with the summed loss, and the gradient of `hidden_nd` as `head` has returned it."""

    def mean_loss(self, statistics: Statistics) -> Any:
        """From the statistics of a whole step or a whole validation."""
        return statistics.mean_loss

    @abc.abstractmethod
    def scalars(self, statistics: Statistics) -> dict[str, Any]:
        """What is logged besides the loss."""

    def cross_entropy(self, statistics: Statistics) -> Any:
        """The mean over the targets, from which a validation's perplexity is taken."""
        return statistics.sums["cross_entropy"] / statistics.count.sum().clip(1)


def reply_numbers(batch: Batch) -> Array:
    """Each token's reply, numbered through the micro-batch. A sequence's first has an even number, as in `Batch`."""
    rows, length = batch.replies.shape
    return jnp.where(batch.replies >= 0, batch.replies + 2 * length * jnp.arange(rows)[:, None], -1).ravel()


def sum_by_reply(values_n: Array, numbers_n: Array) -> Array:
    """For each of the `reply_numbers`. Most belong to no reply, and have 0."""
    return jax.ops.segment_sum(values_n, numbers_n, 2 * len(numbers_n))
