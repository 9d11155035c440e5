"""A corpus laid out in rows of one width."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jtrain.data.corpus import Corpus
from jtrain.data.encoding import Kind
from jtrain.data.packing import split_documents
from jtrain.errors import UserError

NO_TARGET = -1
NO_ROW = -1
_WIDTH_MULTIPLE = 64

Packer = Callable[[np.ndarray, int], np.ndarray]


class Batch(NamedTuple):
    """Arrays whose last axis is the position. Padding has position 0 and no target, whatever its token."""

    tokens: Any
    positions: Any
    """Within the document."""
    targets: Any
    """The next token, or `NO_TARGET`."""
    serials: Any
    """One for each row, with no position axis: how many rows the run consumed before it. Random keys follow it."""


class Work(NamedTuple):
    tokens: int
    attended_pairs: int


class Rows:
    def __init__(self, corpus: Corpus, seq_len: int, pack: Packer | None, source: str) -> None:
        self.corpus = corpus
        # Cutting a conversation would teach the model not to stop, or to answer half a question.
        kept = (corpus.lengths <= seq_len) | (corpus.kinds == Kind.DOCUMENT)
        self.records, self.too_long = int(kept.sum()), int((~kept).sum())
        if not self.records:
            raise UserError(
                f"{source}: all {self.too_long} records are longer than data.seq_len ({seq_len}); they have "
                f"{corpus.lengths.min()} to {corpus.lengths.max()} tokens. Raise data.seq_len."
            )
        document_starts = np.cumsum(corpus.lengths) - corpus.lengths
        starts, lengths = split_documents(document_starts[kept], corpus.lengths[kept], seq_len)
        row_of_piece = pack(lengths, seq_len) if pack else np.arange(len(lengths))
        order = np.argsort(row_of_piece, kind="stable")
        self._starts, self._lengths = starts[order], lengths[order]
        self._first_piece = np.concatenate([[0], np.cumsum(np.bincount(row_of_piece))])
        self.tokens = int(lengths.sum())
        fullest = int(np.add.reduceat(self._lengths, self._first_piece[:-1]).max())
        self.width = min(seq_len, -(-fullest // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE)
        """`seq_len`, less the columns that would be padding in every row."""

    def __len__(self) -> int:
        return len(self._first_piece) - 1

    def first(self, count: int) -> "Rows":
        rows = copy.copy(self)
        rows._first_piece = self._first_piece[: count + 1]
        return rows

    def gather(self, rows: np.ndarray, serials: np.ndarray) -> Batch:
        """The rows with these numbers, in an array of any shape. `NO_ROW` gives padding."""
        shape = (*rows.shape, self.width)
        zeros = np.zeros(shape, np.int32)
        batch = Batch(zeros, zeros.copy(), zeros + NO_TARGET, serials.astype(np.int32))
        for slot, row in np.ndenumerate(rows):
            if row == NO_ROW:
                continue
            pieces, column = slice(self._first_piece[row], self._first_piece[row + 1]), 0
            for start, length in zip(self._starts[pieces].tolist(), self._lengths[pieces].tolist(), strict=True):
                ids = self.corpus.ids[start : start + length].astype(np.int32)
                is_target = self.corpus.is_target[start + 1 : start + length]
                batch.tokens[slot][column : column + length] = ids
                batch.positions[slot][column : column + length] = np.arange(length)
                batch.targets[slot][column : column + length - 1] = np.where(is_target, ids[1:], NO_TARGET)
                column += length
        return batch

    def work(self, rows: np.ndarray) -> Work:
        """From the lengths alone, so that no tokens are read."""
        lengths = np.concatenate([self._lengths[self._first_piece[row] : self._first_piece[row + 1]] for row in rows])
        return Work(int(lengths.sum()), int(np.sum(lengths * (lengths + 1) // 2)))
