"""Text for the user. Notes, warnings and errors go to standard error, so that standard output can be parsed."""

import contextlib
import datetime
import re
import sys
import unicodedata
from collections.abc import Mapping

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_JOINERS = "\u200c\u200d"  # part of the spelling of Persian words and of emoji
_muted = False


def note(text: str) -> None:
    _say("note", text)


def warn(text: str) -> None:
    _say("warning", text)


def error(text: str) -> None:
    _say("error", text)


def print_table(facts: Mapping[str, str]) -> None:
    width = max(map(len, facts))
    if not _muted:
        with contextlib.suppress(BrokenPipeError):
            print("".join(f"{name:<{width}}  {printable(text)}\n" for name, text in facts.items()), flush=True)


def mute(muted: bool) -> None:
    """Turns off all but errors, so that only one of a run's processes prints."""
    global _muted
    _muted = muted


def printable(text: str) -> str:
    """Spells out control characters, so that text from a file cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def one_line(text: str) -> str:
    """Makes a name safe to publish: one line, with invisible characters such as direction overrides spelled out."""

    def shown(character: str) -> str:
        is_hidden = unicodedata.category(character) in ("Cc", "Cf", "Cs") and character not in _JOINERS
        return ascii(character)[1:-1] if is_hidden else character

    return "".join(map(shown, " ".join(text.split())))


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {plural or noun + 's'}"


def gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=round(seconds)))


def number(value: float | None) -> str:
    """Formats a metric with four significant digits, or as a whole number from a thousand to a billion."""
    if value is None:
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"


def _say(label: str, text: str) -> None:
    if not _muted or label == "error":
        with contextlib.suppress(OSError):  # the reader may have gone
            print(f"{label}: {printable(text)}", file=sys.stderr, flush=True)
