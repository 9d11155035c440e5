"""Which rows an epoch has, and in what order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


def _shuffled(count: int, seed: int | None, *stream: int) -> np.ndarray:
    # Unlike Generator's, RandomState's stream is frozen, so a run resumes the same under a newer NumPy.
    return np.arange(count) if seed is None else np.random.RandomState([seed, *stream]).permutation(count)


@dataclass(frozen=True)
class EachOnce:
    """No `seed`, no shuffling."""

    length: int
    seed: int | None
    first_row: int = 0

    def rows(self, epoch: int) -> np.ndarray:
        return self.first_row + _shuffled(self.length, self.seed, epoch)


@dataclass(frozen=True)
class Mixture:
    """An epoch has as many rows as all sources together, shared out by weight.

    A source repeats a row only when it has given all its others, however many epochs that takes.
    """

    sizes: Sequence[int]
    weights: Sequence[float]
    seed: int | None

    @property
    def length(self) -> int:
        return sum(self.counts)

    @property
    def counts(self) -> list[int]:
        return [max(round(sum(self.sizes) * weight / sum(self.weights)), 1) for weight in self.weights]

    def rows(self, epoch: int) -> np.ndarray:
        drawn = []
        for source, (size, count) in enumerate(zip(self.sizes, self.counts, strict=True)):
            first_pass, skipped = divmod(epoch * count, size)
            passes = range(first_pass, first_pass + -(-(skipped + count) // size))
            stream = np.concatenate([_shuffled(size, self.seed, number, source) for number in passes])
            drawn.append(sum(self.sizes[:source]) + stream[skipped : skipped + count])
        # Each source is spread evenly over the epoch, so that every step has about the right shares.
        places = np.concatenate([(np.arange(count) + 0.5) / count for count in self.counts])
        return np.concatenate(drawn)[np.argsort(places, kind="stable")]


Order = EachOnce | Mixture
