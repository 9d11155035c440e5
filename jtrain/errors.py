"""The two kinds of failure that get a message instead of a traceback."""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """Bad input. The message names the key, or the file and line, and the remedy."""


class TrainingError(RuntimeError):
    """A run that cannot go on, such as one that has diverged or filled its disk."""


def suggest(word: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest known word, or lists them all."""
    known = list(known)
    nearest = difflib.get_close_matches(word, known, n=1, cutoff=0.7)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(known)}."


def first_line(error: BaseException) -> str:
    """Returns the start of a library's error, short enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__


def how_to_install(extra: str) -> str:
    return (
        f"Run `pip install '.[{extra}]'` in jtrain's folder, or `pip install 'jtrain[{extra}] @ URL'` with its git URL."
    )
