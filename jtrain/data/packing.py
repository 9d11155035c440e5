"""Planning rows from lengths alone.

Holding out a share of a corpus for validation.

Corpora laid out in rows of one width.
"""

import bisect
import contextlib
import copy
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jtrain import messages
from jtrain.data.cache import Corpus
from jtrain.data.preprocess import Kind
from jtrain.errors import UserError
from jtrain.files import digest, replacing


def split_documents(starts: np.ndarray, lengths: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Pieces of at most `width` tokens. They overlap by one, because a piece's first token is no target."""
    counts = -(-(lengths - 1) // (width - 1))
    document = np.repeat(np.arange(len(lengths)), counts)
    offsets = (np.arange(len(document)) - np.repeat(np.cumsum(counts) - counts, counts)) * (width - 1)
    return starts[document] + offsets, np.minimum(lengths[document] - offsets, width)


def pack_in_order(lengths: np.ndarray, width: int) -> np.ndarray:
    """The row of each piece, starting a new row whenever the next piece does not fit."""
    rows, row, free = np.empty(len(lengths), np.int64), -1, 0
    for piece, length in enumerate(lengths.tolist()):
        if length > free:
            row, free = row + 1, width
        rows[piece], free = row, free - length
    return rows


def pack_tightly(lengths: np.ndarray, width: int) -> np.ndarray:
    """The row of each piece by best fit decreasing: longest first, each into the fullest row that takes it."""
    rows, row_count = np.empty(len(lengths), np.int64), 0
    rows_with_gap: defaultdict[int, list[int]] = defaultdict(list)
    gaps: list[int] = []  # the sorted keys of `rows_with_gap`
    order = np.argsort(-lengths, kind="stable")
    for piece, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        best = bisect.bisect_left(gaps, length)
        if best == len(gaps):
            row, gap, row_count = row_count, width, row_count + 1
        else:
            gap = gaps[best]
            row = rows_with_gap[gap].pop()
            if not rows_with_gap[gap]:
                del gaps[best]
        rows[piece] = row
        if left := gap - length:
            if not rows_with_gap[left]:
                bisect.insort(gaps, left)
            rows_with_gap[left].append(row)
    return rows


class Spans(NamedTuple):
    """Documents, or parts of them, in a corpus."""

    starts: np.ndarray
    lengths: np.ndarray
    may_split: np.ndarray

    @classmethod
    def of(cls, corpus: Corpus) -> "Spans":
        return cls(np.cumsum(corpus.lengths) - corpus.lengths, corpus.lengths, corpus.kinds == Kind.DOCUMENT)

    def where(self, chosen: np.ndarray) -> "Spans":
        return Spans(*(array[chosen] for array in self))


def split(corpus: Corpus, fraction: float, seq_len: int, source: str) -> tuple[Spans, Spans]:
    """For training and for validation. A record's side depends on its content alone, so twins stay together.

    A document that is itself more than the share, such as a book in one file, gives up its end instead.
    """
    spans = Spans.of(corpus)
    is_book = spans.may_split & (spans.lengths > max(fraction * spans.lengths.sum(), seq_len))
    held = (_uniform(corpus.keys) < fraction) & ~is_book if is_book.any() else hold_out(corpus.keys, fraction, source)
    tails = np.where(is_book, np.clip(np.rint(fraction * spans.lengths), 1, spans.lengths - 2), 0).astype(np.int64)
    train = spans._replace(lengths=spans.lengths - tails)
    # A tail begins one token early, because its first is no target.
    cut = np.where(is_book, spans.lengths - tails - 1, 0)
    return train.where(~held), Spans(spans.starts + cut, spans.lengths - cut, spans.may_split).where(held | is_book)


def hold_out(keys: np.ndarray, fraction: float, source: str) -> np.ndarray:
    """Which records to validate on, by their hashes: at least one, and not all."""
    draws = _uniform(keys)
    held = (draws < fraction) | (draws == draws.min())
    if held.all():
        raise UserError(f"{source} has too few different records for data.val_fraction. Add some, or set data.val.")
    return held


def _uniform(keys: np.ndarray) -> np.ndarray:
    """From 0 to 1. Checksums of similar texts are related, which multiplying and folding undoes."""
    mixed = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    return (mixed >> np.uint64(11)) / 2.0**53


NO_TARGET = -1
NO_SEQUENCE = -1

_WIDTH_MULTIPLE = 64
_CACHED_FROM_PIECES = 20_000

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
    looked_up: Any = None
    """The tokens' rows of an embedding table that is kept on the host, along a further axis."""


class Work(NamedTuple):
    tokens: int
    attended_pairs: int


class SourceSequences:
    """One source's pieces, and the row that each is in."""

    def __init__(self, name: str, corpus: Corpus, spans: Spans, seq_len: int, pack: Packer | None) -> None:
        self.name, self.corpus, self.record_lengths = name, corpus, spans.lengths
        # Cutting a conversation would teach the model not to stop, or to answer half a question.
        kept = (spans.lengths <= seq_len) | spans.may_split
        self.records, self.too_long = int(kept.sum()), int((~kept).sum())
        if not self.records:
            raise UserError(
                f"{name}: all {self.too_long} records are longer than data.seq_len ({seq_len}); they have "
                f"{spans.lengths.min()} to {spans.lengths.max()} tokens. Raise data.seq_len."
            )
        starts, lengths = split_documents(spans.starts[kept], spans.lengths[kept], seq_len)
        order, counts = self._plan(lengths, seq_len, pack)
        self.starts, self.lengths = starts[order], lengths[order]
        self.first_piece = np.concatenate([[0], np.cumsum(counts)])

    def _plan(self, lengths: np.ndarray, seq_len: int, pack: Packer | None) -> tuple[np.ndarray, np.ndarray]:
        """The pieces in the order of their rows, and how many each row has."""
        if pack is None:
            return np.arange(len(lengths)), np.ones(len(lengths), np.int64)
        key = digest(hashlib.sha256(lengths.data).hexdigest(), seq_len, pack.__name__)
        path = self.corpus.folder / f"rows-{key}.npz"
        if path.exists() and (cached := _read_plan(path)):
            return cached
        row_of_piece = pack(lengths, seq_len)
        order, counts = np.argsort(row_of_piece, kind="stable"), np.bincount(row_of_piece)
        if len(lengths) >= _CACHED_FROM_PIECES:
            with contextlib.suppress(OSError), replacing(path) as partial, partial.open("wb") as file:
                np.savez(file, order=order, counts=counts, digest=_plan_digest(order, counts))
        return order, counts

    def __len__(self) -> int:
        return len(self.first_piece) - 1


def _read_plan(path: Path) -> tuple[np.ndarray, np.ndarray] | None:
    with contextlib.suppress(Exception), path.open("rb") as file, np.load(file) as cached:  # damage raises anything
        order, counts = cached["order"], cached["counts"]
        if cached["digest"] == _plan_digest(order, counts):
            return order, counts
    messages.warn(f"The cached packing {path} is damaged, so it is made again.")
    return None


def _plan_digest(*arrays: np.ndarray) -> str:
    return digest([(array.dtype.str, hashlib.sha256(array.data).hexdigest()) for array in arrays])


class Sequences:
    """The rows of one or more sources, numbered through."""

    def __init__(self, sources: Sequence[SourceSequences], seq_len: int) -> None:
        self.sources = list(sources)
        self.first_sequence = np.cumsum([0, *map(len, sources)])
        self.records = sum(source.records for source in sources)
        self.tokens = sum(int(source.lengths.sum()) for source in sources)
        fullest = max(int(np.add.reduceat(source.lengths, source.first_piece[:-1]).max()) for source in sources)
        self.seq_len = min(seq_len, -(-fullest // _WIDTH_MULTIPLE) * _WIDTH_MULTIPLE)
        """`seq_len`, less the columns that would be padding in every row."""
        self.documents = max(int(np.diff(source.first_piece).max()) for source in sources)
        """The most that share a row."""
        self._length = int(self.first_sequence[-1])

    def __len__(self) -> int:
        return self._length

    @property
    def is_chat(self) -> bool:
        return any(source.corpus.is_chat for source in self.sources)

    @property
    def added_tokens(self) -> list[int]:
        return sorted({token for source in self.sources for token in source.corpus.added_tokens})

    @property
    def fingerprint(self) -> str:
        return digest([source.corpus.fingerprint for source in self.sources])

    def first(self, count: int) -> "Sequences":
        rows = copy.copy(self)
        rows._length = count
        return rows

    def gather(self, rows: np.ndarray, serials: np.ndarray) -> Batch:
        """The rows with these numbers, in an array of any shape. `NO_SEQUENCE` gives padding."""
        zeros = np.zeros((*rows.shape, self.seq_len), np.int32)
        batch = Batch(zeros, zeros.copy(), zeros + NO_TARGET, serials.astype(np.int32))
        for slot, row in np.ndenumerate(rows):
            column = 0
            for corpus, start, length in self._pieces(row) if row != NO_SEQUENCE else ():
                ids = corpus.ids[start : start + length].astype(np.int32)
                is_target = corpus.is_target[start + 1 : start + length]
                batch.tokens[slot][column : column + length] = ids
                batch.positions[slot][column : column + length] = np.arange(length)
                batch.targets[slot][column : column + length - 1] = np.where(is_target, ids[1:], NO_TARGET)
                column += length
        return batch

    def work(self, rows: np.ndarray) -> Work:
        """From the lengths alone, so that no tokens are read."""
        lengths = [length for row in rows for _, _, length in self._pieces(row)]
        return Work(sum(lengths), sum(length * (length + 1) // 2 for length in lengths))

    def _pieces(self, row: int) -> Iterator[tuple[Corpus, int, int]]:
        index = int(self.first_sequence.searchsorted(row, "right")) - 1
        source, own = self.sources[index], row - self.first_sequence[index]
        pieces = slice(source.first_piece[own], source.first_piece[own + 1])
        for start, length in zip(source.starts[pieces].tolist(), source.lengths[pieces].tolist(), strict=True):
            yield source.corpus, start, length
