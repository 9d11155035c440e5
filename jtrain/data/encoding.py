"""From texts to tokens and their targets."""

import array
import enum
import itertools
import os
import re
import zlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from jtrain.data.chat import Span
from jtrain.data.record import MOST_AT_ONCE
from jtrain.data.tokenizer import Tokenizer

_BATCH_CHARACTERS = (1 << 17) * min(os.cpu_count() or 1, 16)  # the tokenizer spreads a batch over all cores
_PIECE_CHARACTERS = 1 << 15
_FORCED_PIECE_CHARACTERS = 1 << 19
_SEAM = re.compile(r"(?<=\w)(?= \w)|(?<=\n)(?=\S)|(?<=\w)(?=[^\w\s])")
_SEAM_CONTEXT = 256


class Kind(enum.IntEnum):
    DOCUMENT = 0
    """May be split over rows."""
    COMPLETION = 1
    CONVERSATION = 2


class Rendered(NamedTuple):
    text: str
    targets: list[Span] | None
    """None: all of it."""
    kind: Kind
    key: int
    """A hash of the record."""
    is_first: bool = True
    is_last: bool = True
    """A long document comes in pieces."""


class Document(NamedTuple):
    ids: np.ndarray
    is_target: bytes | bytearray
    """0 or 1 for each token."""
    kind: Kind
    key: int
    is_first: bool = True
    is_last: bool = True


def pieces_of(stretches: Iterable[str], tokenizer: Tokenizer) -> Iterator[Rendered]:
    """Cuts a long text where that changes no token, so that it need not be whole in memory and can use all cores.

    One with no such place in `MOST_AT_ONCE` characters is cut anywhere, which may split a token.
    """
    held, key, is_first, most = "", 0, True, MOST_AT_ONCE
    for stretch in stretches:
        held, key = held + stretch, zlib.crc32(stretch.encode(), key)
        if len(held) > _PIECE_CHARACTERS and (seam := _find_seam(held, tokenizer)):
            yield Rendered(held[:seam], None, Kind.DOCUMENT, key, is_first, is_last=False)
            held, is_first = held[seam:], False
        while len(held) > most:
            most = _FORCED_PIECE_CHARACTERS
            yield Rendered(held[:most], None, Kind.DOCUMENT, key, is_first, is_last=False)
            held, is_first = held[most:], False
    yield Rendered(held, None, Kind.DOCUMENT, key, is_first)


def _find_seam(text: str, tokenizer: Tokenizer) -> int | None:
    for match in itertools.islice(_SEAM.finditer(text, len(text) - 16 * _SEAM_CONTEXT, len(text) - _SEAM_CONTEXT), 8):
        at = match.start()
        before, after = text[at - _SEAM_CONTEXT : at], text[at : at + _SEAM_CONTEXT]
        if tokenizer.encode(before) + tokenizer.encode(after) == tokenizer.encode(before + after):
            return at
    return None


def encode(items: Iterable[Rendered | Document], tokenizer: Tokenizer) -> Iterator[Document]:
    """The tokenizer works on one batch while the next is being read."""
    with ThreadPoolExecutor(1, "tokenizer") as pool:
        waiting: deque[tuple[list, Future]] = deque()
        for batch in _batches(items):
            texts = [item.text for item in batch if isinstance(item, Rendered)]
            waiting.append((batch, pool.submit(tokenizer.backend.encode_batch_fast, texts)))
            if len(waiting) > 2:
                yield from _documents(*waiting.popleft(), tokenizer)
        while waiting:
            yield from _documents(*waiting.popleft(), tokenizer)


def _batches(items: Iterable[Rendered | Document]) -> Iterator[list[Rendered | Document]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + 64 + len(item[0])) > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _documents(batch: list[Rendered | Document], encoded: Future, tokenizer: Tokenizer) -> Iterator[Document]:
    """Each text was tokenised whole: its parts, tokenised apart, would give other ids at the seams."""
    encodings, eos = iter(encoded.result()), tokenizer.decode([tokenizer.eos_id])
    for item in batch:
        if isinstance(item, Document):
            yield item
            continue
        own = next(encodings).ids
        is_framed = item.kind != Kind.CONVERSATION and (own or not item.is_first)
        # A text that was saved with its BOS or EOS gets no second one.
        has_start = own[: len(tokenizer.start_ids)] == tokenizer.start_ids
        start = tokenizer.start_ids if is_framed and item.is_first and not has_start else []
        end = [tokenizer.eos_id] if is_framed and item.is_last and not item.text.rstrip().endswith(eos) else []
        framed = start + own + end
        ids = np.frombuffer(array.array("I", framed), np.uint32)
        is_target = (
            bytearray(len(start))
            + bytes([item.targets is None]) * len(own)
            + b"\1" * (len(ids) - len(start) - len(own))
        )
        if item.targets:
            for first, stop in tokenizer.tokens_over(item.text, ids[len(start) : len(start) + len(own)], item.targets):
                is_target[len(start) + first : len(start) + stop] = b"\1" * (stop - first)
        yield Document(ids, is_target, *item[2:])
