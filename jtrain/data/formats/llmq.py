"""llmq's token files: a header, documents back to back, and perhaps a bit for each token that is a target."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np

from jtrain import messages
from jtrain.data.record import Record
from jtrain.errors import UserError

MAGIC = b"BIN.TOK\n"

_HEADER_BYTES = 1024
_CHUNK = 1 << 24


class Vocabulary(NamedTuple):
    size: int
    """The tokenizer's."""
    end_ids: Sequence[int]
    """Tokens that may end a document, the likeliest first."""


def read_llmq(file: IO[bytes], name: str, vocabulary: Vocabulary, report: Callable[[float], None]) -> Iterator[Record]:
    size = os.fstat(file.fileno()).st_size
    version, token_bytes, count, their_size, has_mask = np.frombuffer(
        file.read(28).ljust(28, b"\0")[8:], "<i4"
    ).tolist()
    if version not in (1, 2) or token_bytes != 4:
        raise UserError(
            f"{name} has version {version} and {token_bytes} bytes a token. Only versions 1 and 2, with 4, are known."
        )
    mask_at, mask_bytes = _HEADER_BYTES + 4 * count, -(-count // 8) * (has_mask == 1)
    if count < 1 or size < mask_at + mask_bytes:
        raise UserError(f"{name} should hold {count:,} tokens, and is empty or cut short. Copy or make it again.")
    if version == 2 and their_size != vocabulary.size:
        messages.warn(
            f"{name} was made with {their_size:,} tokens, and this tokenizer has {vocabulary.size:,}. Check it."
        )
    tokens = np.memmap(file, "<i4", "r", _HEADER_BYTES, count).view(np.ndarray)
    mask = np.memmap(file, np.uint8, "r", mask_at, mask_bytes).view(np.ndarray) if mask_bytes else None
    chunks = range(0, count, _CHUNK)
    end = next((end for end in vocabulary.end_ids if any(end in tokens[at : at + _CHUNK] for at in chunks)), -1)
    if end < 0:
        messages.warn(f"{name} has no end-of-text token of this tokenizer, and is read as one document.")
    start = 0
    for at in chunks:
        stops = (at + 1 + np.flatnonzero(tokens[at : at + _CHUNK] == end)).tolist()
        for stop in dict.fromkeys([*stops, count] if at == chunks[-1] else stops):
            fields = {"input_ids": tokens[start:stop]}
            if mask is not None:
                bits = np.unpackbits(mask[start // 8 : -(-stop // 8)], bitorder="little")[start % 8 :][: stop - start]
                fields["labels"] = np.where(bits, tokens[start:stop], -100)
            yield Record(f"{name}, token {start}", fields)
            start = stop
        report(start / count)
