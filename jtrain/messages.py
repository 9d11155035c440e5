"""Remarks to the user. They go to standard error, so that standard output can be parsed."""

import re
import sys

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out control characters, so that text from a file cannot drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def _say(label: str, text: str) -> None:
    print(f"{label}: {printable(text)}", file=sys.stderr, flush=True)


def note(text: str) -> None:
    _say("note", text)


def warn(text: str) -> None:
    _say("warning", text)


def error(text: str) -> None:
    _say("error", text)
