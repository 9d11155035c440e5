"""Fitting a step's unpacked records into a smaller shape than one padded sequence each.

A record stays in its step and on its device. The first micro-batch keeps its own records too, since the gradient noise
scale takes them for a random sample.

Axes: k devices, m micro-batches, r records of a device in a micro-batch, s sampled steps.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jtrain.data.batches import BatchSource, Fitted, Shape, StepData, StepShape
from jtrain.data.packing import LENGTH_MULTIPLE, NO_SEQUENCE, Batch, Work, pack_tightly

MOST_SHAPES = 4
"""Besides the padded one."""

_GROWTH = 17 / 16  # from one candidate's positions to the next's
_LEAST_GAIN = 0.01  # of the positions that the steps would compute without a shape


@dataclass(frozen=True)
class Fitter:
    """Decides from the lengths on all devices, so that every process comes to the same shape."""

    step: StepShape
    seq_len: int
    """Of the padded sequences."""
    joins_up_to: int | None
    """The longest sequence of records laid end to end. With None, each keeps its sequence, which is only trimmed."""

    @property
    def padded(self) -> Shape:
        return Shape(math.ceil(self.step.batch_size / self.step.devices), self.seq_len)

    def best_shapes(self, sample: Sequence[Work], least_saving: float) -> list[Shape]:
        """A few for steps like these. Each saves a device at least `least_saving` positions in the mean step."""
        steps, shapes = list(map(self._lengths, sample)), [self.padded, *self._candidates()]
        padded_s = [self._padded_positions(lengths) for lengths in steps]
        costs = np.array([padded_s, *([self._positions(x, shape) for x in steps] for shape in shapes[1:])])

        def mean_cost(chosen: list[int]) -> float:
            return float(costs[[0, *chosen]].min(0).mean())

        def with_one_more(chosen: list[int]) -> list[int]:
            return min(([*chosen, index] for index in range(len(shapes))), key=mean_cost)

        chosen: list[int] = []
        for _ in range(MOST_SHAPES):
            more = with_one_more(chosen)
            for _ in range(2 * len(more)):  # each in turn moves to where it best complements the others
                more = with_one_more(more[1:])
            if mean_cost(chosen) - mean_cost(more) < max(least_saving, _LEAST_GAIN * mean_cost(chosen)):
                break
            chosen = more
        return [shapes[index] for index in sorted(chosen)]

    def cheapest(self, work: Work, shapes: Sequence[Shape]) -> tuple[Shape | None, float]:
        """A step's shape, or None if it stays padded, and the positions that a device then computes."""
        lengths_kmr = self._lengths(work)
        options: list[tuple[Shape | None, float]] = [(None, self._padded_positions(lengths_kmr))]
        options += [(shape, self._positions(lengths_kmr, shape)) for shape in shapes]
        return min(options, key=lambda option: option[1])

    def fitted(self, data: StepData, shapes: Sequence[Shape]) -> Fitted | None:
        shape, positions = self.cheapest(data.work, shapes)
        if shape is None:
            return None
        batch = self._trimmed(data.batch, shape) if self.joins_up_to is None else self._joined(data, shape)
        return Fitted(shape, batch, int(positions) // shape.positions)

    def _candidates(self) -> Iterator[Shape]:
        padded, positions = self.padded, float(LENGTH_MULTIPLE)
        while True:
            sequences = math.ceil(positions / self.joins_up_to) if self.joins_up_to else padded.sequences
            shape = Shape(sequences, math.ceil(positions / sequences / LENGTH_MULTIPLE) * LENGTH_MULTIPLE)
            if shape.positions > padded.positions:
                return
            if shape.seq_len <= (self.joins_up_to or self.seq_len):
                yield shape
            positions = max(shape.positions + 1, shape.positions * _GROWTH - LENGTH_MULTIPLE)

    def _lengths(self, work: Work) -> np.ndarray:
        """`[k, m, r]`, with 0 where there is no record."""
        step, lengths = self.step, np.array(work.lengths)
        slots = step._replace(own=range(step.devices)).slots(len(lengths))
        in_slots = np.where(slots == NO_SEQUENCE, 0, lengths[slots])
        return in_slots.reshape(step.accumulation, step.devices, -1).swapaxes(0, 1)

    def _padded_positions(self, lengths_kmr: np.ndarray) -> int:
        return int(lengths_kmr.any(axis=(0, 2)).sum()) * self.padded.positions

    def _positions(self, lengths_kmr: np.ndarray, shape: Shape) -> float:
        """What a device computes for a step in this shape; infinite if the step does not fit."""
        if lengths_kmr.max() > shape.seq_len or lengths_kmr[:, 0].sum(1).max() > shape.positions:
            return math.inf
        if self.joins_up_to is None:
            return self._padded_positions(lengths_kmr) // self.seq_len * shape.seq_len
        places_kmr = np.array([_places(lengths_mr, shape) for lengths_mr in lengths_kmr])
        micro_batches = int(places_kmr.max()) // shape.sequences + 1
        if places_kmr[:, 0].max() >= shape.sequences or micro_batches > self.step.accumulation:
            return math.inf
        return micro_batches * shape.positions

    def _trimmed(self, batch: Batch, shape: Shape) -> Batch:
        return batch._replace(**{name: x[..., : shape.seq_len] for name, x in _by_position(batch).items()})

    def _joined(self, data: StepData, shape: Shape) -> Batch:
        own, serials = self.step.own, np.zeros((self.step.accumulation, len(self.step.own) * shape.sequences))
        joined = Batch.empty(serials, shape.seq_len, data.batch.replies is not None)
        arrays = list(zip(_by_position(joined).values(), _by_position(data.batch).values(), strict=True))
        for device, lengths_mr in enumerate(self._lengths(data.work)[own.start : own.stop]):
            places_mr = _places(lengths_mr, shape)
            columns, documents = np.zeros((2, places_mr.max() + 1), np.int64)
            for micro_batch, record in np.argwhere(lengths_mr):
                place, length = places_mr[micro_batch, record], lengths_mr[micro_batch, record]
                new_micro_batch, sequence = divmod(place, shape.sequences)
                span = slice(columns[place], columns[place] + length)
                where = new_micro_batch, device * shape.sequences + sequence, span
                for new, old in arrays:
                    new[where] = old[micro_batch, device * self.padded.sequences + record, :length]
                if joined.replies is not None:  # each pair before it has taken two numbers
                    joined.replies[where] += 2 * documents[place] * (joined.replies[where] >= 0)
                columns[place], documents[place] = span.stop, documents[place] + 1
        return joined


class FittedBatches:
    """A `BatchSource` that adds to each step of another its batch in the cheapest of some shapes."""

    def __init__(self, source: BatchSource, fitter: Fitter, shapes: Sequence[Shape]) -> None:
        self._source, self._fitter, self._shapes = source, fitter, shapes
        self.epoch_length, self.steps_per_epoch = source.epoch_length, source.steps_per_epoch
        self.sequences_per_step = source.sequences_per_step

    def at(self, cursor: int) -> StepData:
        data = self._source.at(cursor)
        return data._replace(fitted=self._fitter.fitted(data, self._shapes))

    def after(self, cursor: int) -> int:
        return self._source.after(cursor)

    def steps_until(self, epochs: int, cursor: int = 0) -> int:
        return self._source.steps_until(epochs, cursor)


def _places(lengths_mr: np.ndarray, shape: Shape) -> np.ndarray:
    """The sequence of each record of one device, numbered through its micro-batches."""
    places_mr = np.full(lengths_mr.shape, NO_SEQUENCE)
    for part, first_place in ((slice(1), 0), (slice(1, None), shape.sequences)):
        is_record = lengths_mr[part] > 0
        places_mr[part][is_record] = first_place + pack_tightly(lengths_mr[part][is_record], shape.seq_len)
    return places_mr


def _by_position(batch: Batch) -> dict[str, np.ndarray]:
    """Of a batch as `Sequences` gathers it."""
    return {name: x for name, x in batch._asdict().items() if x is not None and name != "serials"}
