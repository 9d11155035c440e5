"""The order of the sequences in each epoch, and a step's batch as a pure function of a cursor."""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from jtrain.data.packing import NO_SEQUENCE, Batch, Work


class SequenceSource(Protocol):
    """Numbered sequences that batches are gathered from, such as `packing.Sequences`."""

    def __len__(self) -> int: ...

    def gather(self, numbers: np.ndarray, serials: np.ndarray, /) -> Any: ...

    def work(self, numbers: np.ndarray, /) -> Work: ...


class StepShape(NamedTuple):
    """Empty sequences pad a micro-batch to a multiple of `devices`. Only those of the `own` devices are read."""

    batch_size: int
    accumulation: int = 1
    devices: int = 1
    own: range = range(1)

    def slots(self, count: int) -> np.ndarray:
        """`[micro-batch, sequence]` of this process's devices: which of a step's sequences each holds."""
        per_device = math.ceil(self.batch_size / self.devices)
        slots = np.full((self.accumulation, self.devices * per_device), NO_SEQUENCE)
        slots[np.divmod(np.arange(count), self.batch_size)] = np.arange(count)
        return slots[:, self.own.start * per_device : self.own.stop * per_device]


class Shape(NamedTuple):
    """Of one device's share of a micro-batch."""

    sequences: int
    seq_len: int

    @property
    def positions(self) -> int:
        return self.sequences * self.seq_len

    def __str__(self) -> str:
        return f"{self.sequences} x {self.seq_len:,}"


class Fitted(NamedTuple):
    """A step's records with less padding."""

    shape: Shape
    batch: Batch
    micro_batches: int


class StepData(NamedTuple):
    batch: Any
    """`[micro-batch, sequence, position]`, of this process's devices."""
    micro_batches: int
    """How many hold a sequence: fewer than all at the end of an epoch."""
    work: Work
    epoch: int
    """From 1."""
    next_cursor: int
    new_stage: dict[str, Any] | None = None
    """Set in the first step of each later stage of a curriculum."""
    fitted: Fitted | None = None
    """Set if the step is cheaper in another shape."""


class BatchSource(Protocol):
    """Where the trainer gets its batches. A cursor starts at 0, and is all that a checkpoint keeps of the position."""

    epoch_length: int
    """The sequences in an epoch, or 1 if the cursor counts steps. It is stored, for a resume to compare."""
    sequences_per_step: int
    steps_per_epoch: int

    def at(self, cursor: int) -> StepData:
        """The step that starts at `cursor`. It has no side effect, so the trainer may read ahead or roll back."""

    def after(self, cursor: int) -> int:
        """The next step's cursor, without reading a batch."""

    def steps_until(self, epochs: int, cursor: int = 0) -> int:
        """How many steps lie between `cursor` and the end of epoch number `epochs`."""


def _shuffled(count: int, seed: int | None, *stream: int) -> np.ndarray:
    # Unlike Generator's, RandomState's stream is frozen, so a run resumes the same under a newer NumPy.
    return np.arange(count) if seed is None else np.random.RandomState([seed, *stream]).permutation(count)


@dataclass(frozen=True)
class EachOnce:
    """An epoch has every sequence once, shuffled unless `seed` is None."""

    length: int
    seed: int | None
    first_sequence: int = 0

    def sequences(self, epoch: int) -> np.ndarray:
        return self.first_sequence + _shuffled(self.length, self.seed, epoch)


@dataclass(frozen=True)
class Mixture:
    """An epoch has as many sequences as all sources together, shared out by weight.

    A source repeats a sequence only when it has given all its others, however many epochs that takes.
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

    def sequences(self, epoch: int) -> np.ndarray:
        drawn = []
        for source, (size, count) in enumerate(zip(self.sizes, self.counts, strict=True)):
            first_pass, skipped = divmod(epoch * count, size)
            passes = range(first_pass, first_pass + math.ceil((skipped + count) / size))
            stream = np.concatenate([_shuffled(size, self.seed, number, source) for number in passes])
            drawn.append(sum(self.sizes[:source]) + stream[skipped : skipped + count])
        # Each source is spread evenly over the epoch, so that every step has about the right shares.
        places = np.concatenate([(np.arange(count) + 0.5) / count for count in self.counts])
        return np.concatenate(drawn)[np.argsort(places, kind="stable")]


class EpochBatches:
    """A `BatchSource` that goes through one epoch after another. Its cursor is the number of sequences consumed."""

    def __init__(self, sequences: SequenceSource, order: EachOnce | Mixture, shape: StepShape) -> None:
        self._sequences, self._shape, self.epoch_length = sequences, shape, order.length
        self.sequences_per_step = shape.batch_size * shape.accumulation
        self.steps_per_epoch = math.ceil(self.epoch_length / self.sequences_per_step)
        self._order = functools.lru_cache(maxsize=1)(order.sequences)

    def at(self, cursor: int) -> StepData:
        """A step never reaches into the next epoch, so an epoch's last one may be short."""
        epoch, first = divmod(cursor, self.epoch_length)
        chosen = self._order(epoch)[first : first + self.sequences_per_step]
        slots = self._shape.slots(len(chosen))
        is_used, micro_batches = slots != NO_SEQUENCE, math.ceil(len(chosen) / self._shape.batch_size)
        batch = self._sequences.gather(np.where(is_used, chosen[slots], NO_SEQUENCE), is_used * (cursor + slots))
        return StepData(batch, micro_batches, self._sequences.work(chosen), epoch + 1, cursor + len(chosen))

    def after(self, cursor: int) -> int:
        return min(cursor + self.sequences_per_step, (cursor // self.epoch_length + 1) * self.epoch_length)

    def one_epoch(self) -> Iterator[StepData]:
        return map(self.at, range(0, self.epoch_length, self.sequences_per_step))

    def steps_until(self, epochs: int, cursor: int = 0) -> int:
        done, first = divmod(cursor, self.epoch_length)
        if done >= epochs:
            return 0
        in_this_epoch = math.ceil((self.epoch_length - first) / self.sequences_per_step)
        return in_this_epoch + (epochs - done - 1) * self.steps_per_epoch


class CurriculumBatches:
    """A `BatchSource` of consecutive stages. Its cursor counts steps, and `epochs` are those of the last stage."""

    epoch_length = 1

    def __init__(self, stages: Sequence[EpochBatches], names: Sequence[str], last_steps: Sequence[int]) -> None:
        self._stages, self._names, self._starts = stages, names, [0, *last_steps]
        self.sequences_per_step, self.steps_per_epoch = stages[-1].sequences_per_step, stages[-1].steps_per_epoch
        lengths = zip(np.diff(self._starts), stages, strict=False)
        epochs = [math.ceil(steps / stage.steps_per_epoch) for steps, stage in lengths]
        self._epochs_before = np.cumsum([0, *epochs]).tolist()

    def at(self, cursor: int) -> StepData:
        index = bisect.bisect_right(self._starts, cursor) - 1
        stage, steps = self._stages[index], cursor - self._starts[index]
        epochs, rest = divmod(steps, stage.steps_per_epoch)
        data = stage.at(epochs * stage.epoch_length + rest * stage.sequences_per_step)
        new_stage = {"stage": index + 1, "data": self._names[index]} if index and not steps else None
        epoch = self._epochs_before[index] + data.epoch
        return data._replace(epoch=epoch, next_cursor=cursor + 1, new_stage=new_stage)

    def after(self, cursor: int) -> int:
        return cursor + 1

    def steps_until(self, epochs: int, cursor: int = 0) -> int:
        return max(self._starts[-1] + epochs * self.steps_per_epoch - cursor, 0)


class Repeat(NamedTuple):
    batch: Any
    cursor: int
    """Of the source that is repeated."""
    iteration: int
    """From 0."""


class RepeatedBatches:
    """A `BatchSource` that takes so many steps on each batch of another. Its batches are `Repeat`s."""

    def __init__(self, source: BatchSource, times: int) -> None:
        self._source, self._times = source, times
        self.epoch_length, self.steps_per_epoch = times * source.epoch_length, times * source.steps_per_epoch
        self.sequences_per_step = source.sequences_per_step

    def at(self, cursor: int) -> StepData:
        own, iteration = divmod(cursor, self._times)
        data = self._source.at(own)
        data = data._replace(batch=Repeat(data.batch, own, iteration), next_cursor=self.after(cursor))
        return data._replace(new_stage=None) if iteration else data

    def after(self, cursor: int) -> int:
        return cursor + 1 if (cursor + 1) % self._times else self._times * self._source.after(cursor // self._times)

    def steps_until(self, epochs: int, cursor: int = 0) -> int:
        own, iteration = divmod(cursor, self._times)
        return max(self._times * self._source.steps_until(epochs, own) - iteration, 0)
