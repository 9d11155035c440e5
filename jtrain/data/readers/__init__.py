"""Readers of data files, and the `Record` that they all yield. `formats.Reader` picks the reader for a file."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from jtrain.errors import UserError

MOST_CHARACTERS = 64 << 20  # in one record

Fields = dict[str, Any]
IsHeader = Callable[[list[str]], bool]
"""Whether a row of cells names the columns that are wanted."""


class PlainText(NamedTuple):
    """A whole file as one document, read a stretch at a time."""

    stretches: Iterator[str]


class Record(NamedTuple):
    place: str
    """The file and line, for messages."""
    content: Fields | PlainText | UserError
    """An error, if the record is bad but the file can be read on."""


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """The same for `Input IDs`, `input-ids` and `input_ids`."""
    return re.sub(r"[\s-]+", "_", name.replace("\ufeff", "").strip().lower())


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list | dict) and not value)


def too_long(place: str) -> UserError:
    return UserError(
        f"{place}: a record is over the limit of {MOST_CHARACTERS:,} characters. Split it, or close its quote."
    )
