"""A user's data set as rows for the feed."""

import hashlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jtrain.data.rows import NO_ROW, Work
from jtrain.errors import UserError


class ExampleBatch(NamedTuple):
    """Arrays of `[micro-step, row, ...]`. Slots without a row are cut off before the model sees them."""

    examples: Any
    serials: Any


class Examples:
    def __init__(self, data: Any, name: str, augment: Callable | None = None, seed: int = 0) -> None:
        self._data, self._name, self._augment, self._seed = data, name, augment, seed
        if isinstance(data, Mapping):
            self._data = {column: np.asarray(array) for column, array in data.items()}
            lengths = {array.shape[:1] for array in self._data.values()}
            if len(lengths) != 1 or () in lengths:
                raise UserError(f"The arrays in the task's {name} must all have the same number of rows.")
            ((self._length,),) = lengths
        elif hasattr(data, "__len__") and hasattr(data, "__getitem__"):
            self._length = len(data)
        else:
            raise UserError(f"The task's {name} must be a dict of arrays or a sequence: an iterator cannot be resumed.")
        if not self._length:
            raise UserError(f"The task's {name} is empty.")
        self._blank = jax.tree.map(np.zeros_like, self._example(0, epoch=0))

    def __len__(self) -> int:
        return self._length

    def fingerprint(self) -> str:
        """Of all arrays; of a sequence, whose items may be costly or random, only of its length and shapes."""
        arrays = self._data if isinstance(self._data, dict) else self._blank
        hashed = hashlib.sha256(str(self._length).encode())
        for array in jax.tree.leaves(arrays):
            hashed.update(np.ascontiguousarray(array).view(np.uint8).data)
        return hashed.hexdigest()[:32]

    def gather(self, rows: np.ndarray, serials: np.ndarray) -> ExampleBatch:
        serials = serials.astype(np.int64)
        if isinstance(self._data, dict) and not self._augment:
            return ExampleBatch(
                {name: x[np.maximum(rows, 0)] for name, x in self._data.items()}, serials.astype(np.uint32)
            )
        pairs = zip(rows.ravel().tolist(), (serials.ravel() // self._length).tolist(), strict=True)
        examples = [self._blank if row == NO_ROW else self._example(row, epoch) for row, epoch in pairs]
        try:
            stacked = jax.tree.map(lambda *xs: np.stack(xs).reshape(*rows.shape, *xs[0].shape), *examples)
        except ValueError as error:
            raise UserError(f"The examples of the task's {self._name} must all have one shape: {error}") from None
        return ExampleBatch(stacked, serials.astype(np.uint32))

    def work(self, rows: np.ndarray) -> Work:
        return Work(len(rows), 0)

    def _example(self, row: int, epoch: int) -> Any:
        is_table = isinstance(self._data, dict)
        example = {name: array[row].copy() for name, array in self._data.items()} if is_table else self._data[row]
        if self._augment:
            example = self._augment(example, np.random.default_rng([self._seed, epoch, row]))
        return jax.tree.map(np.asarray, example, is_leaf=lambda node: isinstance(node, list))
