"""The order of rows. A step's batch is a pure function of a cursor: the number of rows consumed before it."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from jtrain.data.rows import NO_ROW, Work


class RowSource(Protocol):
    def __len__(self) -> int: ...

    def gather(self, rows: np.ndarray, serials: np.ndarray) -> Any: ...

    def work(self, rows: np.ndarray) -> Work: ...


class StepData(NamedTuple):
    batch: Any
    """`[micro-step, row, position]`, of this process's devices."""
    micro_steps: int
    """Those that hold a row: fewer than all at the end of an epoch."""
    work: Work
    epoch: int
    """From 1."""
    next_cursor: int


class Feed:
    def __init__(
        self, rows: RowSource, batch_size: int, accumulation: int, *, seed: int | None, devices: int, own: range
    ) -> None:
        """No `seed`, no shuffling. Empty rows pad a micro-step to a multiple of `devices`; only `own` ones are read."""
        self.rows = rows
        self._batch_size, self._accumulation, self._seed = batch_size, accumulation, seed
        self.rows_per_step = batch_size * accumulation
        device_rows = -(-batch_size // devices)
        self._shape = (accumulation, devices * device_rows)
        self._own = np.s_[:, own.start * device_rows : own.stop * device_rows]
        self._order = functools.lru_cache(maxsize=1)(self._shuffle)

    def _shuffle(self, epoch: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(len(self.rows))
        # Unlike Generator's, RandomState's stream is frozen, so a run resumes the same under a newer NumPy.
        return np.random.RandomState([self._seed, epoch]).permutation(len(self.rows))

    def at(self, cursor: int) -> StepData:
        """A step never reaches into the next epoch, so an epoch's last one may be short."""
        epoch, first = divmod(cursor, len(self.rows))
        chosen = self._order(epoch)[first : first + self.rows_per_step]
        layout, serials = np.full(self._shape, NO_ROW), np.zeros(self._shape, np.int64)
        slots = np.divmod(np.arange(len(chosen)), self._batch_size)
        layout[slots], serials[slots] = chosen, cursor + np.arange(len(chosen))
        batch, work = self.rows.gather(layout[self._own], serials[self._own]), self.rows.work(chosen)
        return StepData(batch, -(-len(chosen) // self._batch_size), work, epoch + 1, cursor + len(chosen))

    def after(self, cursor: int) -> int:
        """The next step's cursor."""
        return min(cursor + self.rows_per_step, (cursor // len(self.rows) + 1) * len(self.rows))

    def one_epoch(self) -> Iterator[StepData]:
        return map(self.at, range(0, len(self.rows), self.rows_per_step))

    def steps_until(self, epochs: int, cursor: int = 0) -> int:
        """How many steps lie between `cursor` and the end of epoch number `epochs`."""
        done, first = divmod(cursor, len(self.rows))
        if done >= epochs:
            return 0
        per_epoch = -(-len(self.rows) // self.rows_per_step)
        return -(-(len(self.rows) - first) // self.rows_per_step) + (epochs - done - 1) * per_epoch
