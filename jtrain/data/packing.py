"""Packing documents into sequences of one length, planned from their lengths alone, and gathering batches of them."""

import bisect
import contextlib
import copy
import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jtrain import messages
from jtrain.data.corpus import Corpus, Spans
from jtrain.errors import UserError
from jtrain.files import digest, replacing

NO_TARGET = -1
NO_SEQUENCE = -1
NO_REPLY, SHARED_PROMPT = -1, -2

LENGTH_MULTIPLE = 64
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
    """For each sequence, how many the run consumed before it. It has no position axis. Random keys derive from it."""
    looked_up: Any = None
    """The tokens' rows of an embedding table that is kept on the host, along a further axis."""
    replies: Any = None
    """Where prompts are shared: the number in its sequence of the reply that a token predicts.

    A pair's chosen reply has an even number, and its rejected one the next. Padding has `NO_REPLY`, and a token that
    predicts more of the prompt has `SHARED_PROMPT`.
    """
    extras: Any = None
    """Floats for each token that an objective takes, by name."""

    @classmethod
    def empty(cls, serials: np.ndarray, seq_len: int, shares_prompts: bool) -> "Batch":
        zeros = np.zeros((*serials.shape, seq_len), np.int32)
        replies = zeros + NO_REPLY if shares_prompts else None
        return cls(zeros, zeros.copy(), zeros + NO_TARGET, serials.astype(np.int32), replies=replies)

    def write(
        self, slot: tuple, column: int, ids: np.ndarray, is_target: np.ndarray, splits: Sequence[int] = ()
    ) -> None:
        """Puts a document into a sequence. With `splits`, it is a prompt and then replies that begin at those places.

        A reply's last token predicts nothing, so the prompt's last takes its place, to predict the next reply's first.
        """
        tokens, positions, targets = (x[slot][column : column + len(ids)] for x in self[:3])
        tokens[:], positions[:] = ids, np.arange(len(ids))
        targets[:-1] = np.where(is_target[1:], tokens[1:], NO_TARGET)
        if not splits:
            return
        first, replies = max(self.replies[slot].max() + 1, 0), self.replies[slot][column : column + len(ids)]
        replies[: splits[0] - 1] = SHARED_PROMPT
        for number, start in enumerate(splits):
            tokens[start - 1], replies[start - 1 :] = ids[splits[0] - 1], first + number
            positions[start - 1 :] = np.arange(splits[0] - 1, splits[0] + len(ids) - start)


class Work(NamedTuple):
    """The size of a batch, for counting FLOPs."""

    tokens: int
    """The real ones."""
    runs: tuple[tuple[int, int], ...] = ()
    """Of consecutive positions: the first, and the one after the last."""
    reply_tokens: int = 0
    """Of the replies that share a prompt."""

    @classmethod
    def of(cls, documents: Iterable[tuple[int, Sequence[int]]]) -> "Work":
        """From each document's length and splits."""
        runs, reply_tokens = [], 0
        for length, splits in documents:
            replies = [stop - start for start, stop in itertools.pairwise([*splits, length])]
            prompt, reply_tokens = length - sum(replies), reply_tokens + sum(replies)
            runs += [(0, prompt), *((prompt, prompt + size) for size in replies)]
        return cls(sum(stop - first for first, stop in runs), tuple(runs), reply_tokens)

    @property
    def lengths(self) -> list[int]:
        """Of the documents, in order. Only a document's first run begins at position 0."""
        lengths: list[int] = []
        for first, stop in self.runs:
            lengths.append(stop - first + (lengths.pop() if first else 0))
        return lengths

    def attended_pairs(self, window: int | None) -> int:
        """How often a query sees a key, in a layer with this sliding window."""

        def before(position: int) -> int:
            seen = min(position, window or position)
            return seen * (seen + 1) // 2 + (position - seen) * seen

        return sum(before(stop) - before(first) for first, stop in self.runs)


def _split_documents(starts: np.ndarray, lengths: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
    """Pieces of at most `seq_len` tokens. They overlap by one, because a piece's first token is no target."""
    counts = np.ceil((lengths - 1) / (seq_len - 1)).astype(np.int64)
    document = np.repeat(np.arange(len(lengths)), counts)
    offsets = (np.arange(len(document)) - np.repeat(np.cumsum(counts) - counts, counts)) * (seq_len - 1)
    return starts[document] + offsets, np.minimum(lengths[document] - offsets, seq_len)


def pack_in_order(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """The sequence of each piece, starting a new sequence whenever the next piece does not fit."""
    sequences, sequence, free = np.empty(len(lengths), np.int64), -1, 0
    for piece, length in enumerate(lengths.tolist()):
        if length > free:
            sequence, free = sequence + 1, seq_len
        sequences[piece], free = sequence, free - length
    return sequences


def pack_tightly(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """Each piece's sequence by best fit decreasing: longest first, each into the fullest sequence that takes it."""
    sequences, sequence_count = np.empty(len(lengths), np.int64), 0
    sequences_with_gap: defaultdict[int, list[int]] = defaultdict(list)
    gaps: list[int] = []  # the sorted keys of `sequences_with_gap`
    order = np.argsort(-lengths, kind="stable")
    for piece, length in zip(order.tolist(), lengths[order].tolist(), strict=True):
        best = bisect.bisect_left(gaps, length)
        if best == len(gaps):
            sequence, gap, sequence_count = sequence_count, seq_len, sequence_count + 1
        else:
            gap = gaps[best]
            sequence = sequences_with_gap[gap].pop()
            if not sequences_with_gap[gap]:
                del gaps[best]
        sequences[piece] = sequence
        left = gap - length
        if left:
            if not sequences_with_gap[left]:
                bisect.insort(gaps, left)
            sequences_with_gap[left].append(sequence)
    return sequences


class SourceSequences:
    """One source's pieces, and the sequence that each is in."""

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
        starts, lengths = _split_documents(spans.starts[kept], spans.lengths[kept], seq_len)
        order, counts = self._pack(lengths, seq_len, pack)
        self.starts, self.lengths = starts[order], lengths[order]
        self.first_piece = np.concatenate([[0], np.cumsum(counts)])

    def _pack(self, lengths: np.ndarray, seq_len: int, pack: Packer | None) -> tuple[np.ndarray, np.ndarray]:
        """The pieces in the order of their sequences, and how many each sequence has."""
        if pack is None:
            return np.arange(len(lengths)), np.ones(len(lengths), np.int64)
        key = digest(hashlib.sha256(lengths.data).hexdigest(), seq_len, pack.__name__)
        path = self.corpus.folder / f"rows-{key}.npz"
        cached = _read_packing(path) if path.exists() else None
        if cached:
            return cached
        sequence_of_piece = pack(lengths, seq_len)
        order, counts = np.argsort(sequence_of_piece, kind="stable"), np.bincount(sequence_of_piece)
        if len(lengths) >= _CACHED_FROM_PIECES:
            with contextlib.suppress(OSError), replacing(path) as partial, partial.open("wb") as file:
                np.savez(file, order=order, counts=counts, digest=_packing_digest(order, counts))
        return order, counts

    def __len__(self) -> int:
        return len(self.first_piece) - 1


def _read_packing(path: Path) -> tuple[np.ndarray, np.ndarray] | None:
    with contextlib.suppress(Exception), path.open("rb") as file, np.load(file) as cached:  # damage raises anything
        order, counts = cached["order"], cached["counts"]
        if cached["digest"] == _packing_digest(order, counts):
            return order, counts
    messages.warn(f"The cached packing {path} is damaged, so it is made again.")
    return None


def _packing_digest(*arrays: np.ndarray) -> str:
    return digest([(array.dtype.str, hashlib.sha256(array.data).hexdigest()) for array in arrays])


class Sequences:
    """The sequences of one or more sources, numbered consecutively."""

    def __init__(self, sources: Sequence[SourceSequences], seq_len: int) -> None:
        self.sources = list(sources)
        self.first_sequence = np.cumsum([0, *map(len, sources)])
        self.records = sum(source.records for source in sources)
        self.tokens = sum(int(source.lengths.sum()) for source in sources)
        fullest = max(int(np.add.reduceat(source.lengths, source.first_piece[:-1]).max()) for source in sources)
        self.seq_len = min(seq_len, math.ceil(fullest / LENGTH_MULTIPLE) * LENGTH_MULTIPLE)
        """`seq_len`, less the positions that would be padding in every sequence."""
        self.documents = max(int(np.diff(source.first_piece).max()) for source in sources)
        """The most documents in one sequence."""
        self._length = int(self.first_sequence[-1])

    def __len__(self) -> int:
        return self._length

    @property
    def is_chat(self) -> bool:
        return any(source.corpus.is_chat for source in self.sources)

    @property
    def shares_prompts(self) -> bool:
        return self.sources[0].corpus.holds_pairs

    @property
    def added_tokens(self) -> list[int]:
        return sorted({token for source in self.sources for token in source.corpus.added_tokens})

    @property
    def fingerprint(self) -> str:
        return digest([source.corpus.fingerprint for source in self.sources])

    def first(self, count: int) -> "Sequences":
        sequences = copy.copy(self)
        sequences._length = count
        return sequences

    def gather(self, numbers: np.ndarray, serials: np.ndarray) -> Batch:
        """The sequences with these numbers, in an array of any shape. `NO_SEQUENCE` gives padding."""
        batch = Batch.empty(serials, self.seq_len, self.shares_prompts)
        for slot, sequence in np.ndenumerate(numbers):
            column = 0
            for corpus, piece, splits in self._pieces(sequence) if sequence != NO_SEQUENCE else ():
                batch.write(slot, column, corpus.ids[piece], corpus.is_target[piece], splits)
                column += piece.stop - piece.start
        return batch

    def work(self, numbers: np.ndarray) -> Work:
        """Computed from the lengths alone, so that no tokens are read."""
        pieces = (piece for sequence in numbers for piece in self._pieces(sequence))
        return Work.of((piece.stop - piece.start, splits) for _, piece, splits in pieces)

    def _pieces(self, sequence: int) -> Iterator[tuple[Corpus, slice, Sequence[int]]]:
        index = int(self.first_sequence.searchsorted(sequence, "right")) - 1
        source, own = self.sources[index], sequence - self.first_sequence[index]
        pieces = slice(source.first_piece[own], source.first_piece[own + 1])
        for start, length in zip(source.starts[pieces].tolist(), source.lengths[pieces].tolist(), strict=True):
            splits = source.corpus.splits_at(start) if source.corpus.holds_pairs else ()
            yield source.corpus, slice(start, start + length), splits
