"""Which encoding a text file is in."""

import codecs
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO, NamedTuple

import charset_normalizer

from jtrain import messages
from jtrain.errors import UserError

_CHUNK = 1 << 20
_SAMPLE_BYTES = 2048
_UNICODE_FORMS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
_AROUND_NON_ASCII = re.compile(rb"[^\x80-\xff]{0,16}+[\x80-\xff]+[^\x80-\xff]{0,16}")
# The library rejects a sample that ends inside a character.
_WHOLE_CHARACTERS = re.compile(rb"(?s)(?:(?:.{4})*..[\0-\x7f]{2})?")


class _Fault(NamedTuple):
    """The first place where a file is not UTF-8."""

    line: int
    onward: bytes
    """From a little before it."""
    is_mixed: bool
    """Whether the file also has UTF-8 beyond ASCII, which a code page would garble."""


def find_encoding(opener: Callable[[], AbstractContextManager[IO[bytes]]], name: str, remedy: str) -> str:
    """Unicode in any form, or else the Western code page of Windows. `opener` gives the file's bytes."""
    with opener() as file:
        head = file.read(_SAMPLE_BYTES)
        fault = _first_fault(head, file)
    # UTF-16 of ASCII is valid UTF-8 too, with more than a stray zero byte.
    if head.count(0) > 1 + len(head) // 50 or head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        sample = head if len(head) < _SAMPLE_BYTES else _WHOLE_CHARACTERS.findall(head)[0] or head
        candidates, problem = _UNICODE_FORMS, f"{name} is binary, or has zero bytes. Remove them if it is text."
    elif fault:
        # Amid much ASCII, such as JSON's, any code page would pass for Western.
        sample = b"".join(_AROUND_NON_ASCII.findall(fault.onward))[:_SAMPLE_BYTES]
        candidates = ["cp1252"]
        problem = f"{name}, line {fault.line}: this is not UTF-8, but binary or in an encoding that is not clear."
        if fault.is_mixed:
            raise UserError(f"{problem} {remedy}")
    else:
        return "utf-8-sig"
    match = charset_normalizer.from_bytes(sample, cp_isolation=candidates, enable_fallback=bool(fault)).best()
    if match is None or (fault and match.encoding == "utf_8"):
        raise UserError(f"{problem} {remedy}")
    if fault and match.encoding == "cp1252":
        messages.warn(
            f"{name} is not UTF-8, and is read as Windows-1252: line {fault.line} has {str(match)[:60]!r}. "
            f"If that is wrong: {remedy}"
        )
    return "utf-8-sig" if match.encoding == "utf_8" else match.encoding


def _first_fault(head: bytes, rest: IO[bytes]) -> _Fault | None:
    decoder, line, has_utf8 = codecs.getincrementaldecoder("utf-8")(), 1, False
    chunk = head + rest.read(_CHUNK)
    try:
        while chunk:
            has_utf8 |= not decoder.decode(chunk).isascii()
            line += chunk.count(b"\n")
            chunk = rest.read(_CHUNK)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        data = error.object + rest.read(_CHUNK)
        has_utf8 |= not data.decode("utf-8", "ignore").isascii()
        return _Fault(line + data.count(b"\n", 0, error.start), data[max(error.start - 16, 0) :], has_utf8)
    return None
