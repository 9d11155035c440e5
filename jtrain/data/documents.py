"""What preprocessing gives a corpus: documents of tokens, and counts of what was read and left out."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Kind(enum.IntEnum):
    """The numbers are stored, and are part of a run's data fingerprint."""

    DOCUMENT = 0  # may be split over sequences
    COMPLETION = 1
    CONVERSATION = 2


class Document(NamedTuple):
    ids: np.ndarray
    is_target: bytes | bytearray
    """0 or 1 for each token."""
    kind: Kind
    key: int
    is_first: bool = True
    is_last: bool = True
    splits: tuple[int, int] = (0, 0)
    """In a preference pair, where its chosen and its rejected reply begin."""


@dataclass
class RecordCounts:
    """What was read and left out. The field names are stored in the cache, and are keys of `prepare --json`."""

    formats: Counter[str] = field(default_factory=Counter)
    forms: Counter[str] = field(default_factory=Counter)
    unused_columns: Counter[str] = field(default_factory=Counter)
    """Also keys of messages and of their parts."""
    dropped: Counter[str] = field(default_factory=Counter)
    first_bad_record: str | None = None
    quoting_special_tokens: int = 0
    empty_prompts: int = 0
    empty_replies: int = 0
    """In conversations that have others to train on."""
    starting_inside_token: int = 0
    several_examples: int = 0
