"""One record of a data file, and the limits on it."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from jtrain.errors import UserError

MOST_CHARACTERS = 64 << 20
MOST_DEPTH = 100
MOST_AT_ONCE = 8 << 20
"""Characters that the tokenizer is given as one text. It needs some hundred bytes of memory for each."""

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
