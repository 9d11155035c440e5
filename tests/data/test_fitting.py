import numpy as np
import pytest

from jtrain.data.batches import EachOnce, EpochBatches, Shape, StepShape
from jtrain.data.fitting import MOST_SHAPES, Fitter
from jtrain.data.packing import NO_SEQUENCE, NO_TARGET, Batch, Work

SEQ_LEN = 640


class Records:
    """Mostly short, and one long. All tokens of a record are its number plus 1."""

    def __init__(self, count, are_pairs=False):
        self.lengths = np.random.default_rng(0).gamma(6, 30, count).astype(int).clip(6, SEQ_LEN)
        self.lengths[0], self.are_pairs = SEQ_LEN, are_pairs

    def splits(self, number):
        return (2, self.lengths[number] // 2 + 1) if self.are_pairs else ()

    def write(self, batch, slot, column, number):
        length = self.lengths[number]
        batch.write(slot, column, np.full(length, number + 1), np.arange(length) > 1, self.splits(number))

    def gather(self, numbers, serials):
        batch = Batch.empty(serials, SEQ_LEN, self.are_pairs)
        for slot, number in np.ndenumerate(numbers):
            if number != NO_SEQUENCE:
                self.write(batch, slot, 0, number)
        return batch

    def work(self, numbers):
        return Work.of((self.lengths[number], self.splits(number)) for number in numbers)


def steps_of(records, step):
    return list(EpochBatches(records, EachOnce(len(records.lengths), 0), step).one_epoch())


@pytest.mark.parametrize(("are_pairs", "longest"), [(False, 4096), (True, 4096), (True, SEQ_LEN)])
def test_joined_records_are_as_packing_writes_them_and_stay_on_their_device(are_pairs, longest):
    records, step = Records(200, are_pairs), StepShape(9, 3, 2, range(2))
    fitter, steps = Fitter(step, SEQ_LEN, longest), steps_of(records, step)
    shapes = fitter.best_shapes([data.work for data in steps], 0)
    second = step._replace(own=range(1, 2))
    for data, of_second in zip(steps, steps_of(records, second), strict=True):
        shape, batch, micro_batches = fitter.fitted(data, shapes)
        expected = Batch.empty(batch.serials, shape.seq_len, are_pairs)
        for slot in np.ndindex(batch.serials.shape):
            for column in np.flatnonzero(np.diff(batch.tokens[slot], prepend=0) * batch.tokens[slot]):
                records.write(expected, slot, column, batch.tokens[slot][column] - 1)
        np.testing.assert_equal(batch, expected)
        assert (batch.targets[micro_batches:] == NO_TARGET).all()
        for new, old in zip(np.split(batch.tokens, 2, axis=1), np.split(data.batch.tokens, 2, axis=1), strict=True):
            assert sorted(new[new > 0]) == sorted(old[old > 0]) and {*new[0].flat, 0} == {*old[0].flat, 0}
        in_process = Fitter(second, SEQ_LEN, longest).fitted(of_second, shapes)
        assert (in_process.shape, in_process.micro_batches) == (shape, micro_batches)
        np.testing.assert_array_equal(in_process.batch.tokens, batch.tokens[:, shape.sequences :])


def test_trimming_takes_only_padding_away():
    step = StepShape(2, 2)
    fitter = Fitter(step, SEQ_LEN, None)
    for data in steps_of(Records(21), step):
        fitted = fitter.fitted(data, [Shape(2, 256)])
        assert (fitted is None) == data.batch.tokens[..., 256:].any()
        if fitted:
            np.testing.assert_equal(fitted.batch[:4], (*(x[..., :256] for x in data.batch[:3]), data.batch.serials))
            assert fitted.micro_batches == data.micro_batches


def test_a_few_shapes_leave_little_padding_and_each_must_pay():
    fitter = Fitter(step := StepShape(4), SEQ_LEN, 4096)
    sample = [data.work for data in steps_of(Records(400), step)]
    shapes = fitter.best_shapes(sample, 0)
    assert len(shapes) <= MOST_SHAPES
    assert sum(fitter.cheapest(work, shapes)[1] for work in sample) < 1.15 * sum(work.tokens for work in sample)
    assert len(fitter.best_shapes(sample, SEQ_LEN)) == 1 and not fitter.best_shapes(sample, 4 * SEQ_LEN)
    assert not fitter.best_shapes([Work.of([(SEQ_LEN - 5, ())] * 4)], 0)
