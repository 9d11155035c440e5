"""Which encoding a text file is in."""

import codecs
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO

import charset_normalizer

from jtrain import messages
from jtrain.errors import UserError

_LINE_BYTES, _SAMPLE_BYTES = 1 << 20, 4096
_UNICODE_FORMS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# The library needs a sample that ends on a whole character. And amid much ASCII, any code page passes for Western.
_WIDE_SAMPLE = re.compile(rb"(?s)(?:.{4})*..[\0-\x7f]{2}|.*")
_NARROW_SAMPLE = re.compile(rb"[\0-\x7f]{0,16}+[\x80-\xff]+[\0-\x7f]{0,16}")


def find_encoding(opener: Callable[[], AbstractContextManager[IO[bytes]]], name: str, remedy: str) -> str:
    """Unicode in any form, or else the Western code page of Windows. `opener` gives the file's bytes."""
    with opener() as file:
        head = file.read(_SAMPLE_BYTES)
    with opener() as file:
        lines = enumerate(iter(lambda: file.readline(_LINE_BYTES), b""), 1)
        number, text = next(((number, line) for number, line in lines if not line.isascii()), (1, b""))
        text += file.read(_SAMPLE_BYTES)
    has_mark = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    if has_mark or b"\0" in head:
        sample, encodings = head if len(head) < _SAMPLE_BYTES else _WIDE_SAMPLE.findall(head)[0], _UNICODE_FORMS
    elif text.isascii() or not text.decode("utf-8", "ignore").isascii():
        return "utf-8-sig"  # if some of it is not, reading it fails
    else:
        sample, encodings = b"".join(_NARROW_SAMPLE.findall(text)), ["cp1252"]
    match = charset_normalizer.from_bytes(sample, cp_isolation=encodings, enable_fallback=has_mark).best()
    if match is None:
        raise UserError(f"{name}, line {number}: this is not UTF-8, but binary or in an unclear encoding. {remedy}")
    if match.encoding == "cp1252":
        messages.warn(
            f"{name} is not UTF-8, and is read as Windows-1252: line {number} has {str(match)[:60]!r}. "
            f"If that is wrong: {remedy}"
        )
    return match.encoding.replace("utf_8", "utf-8-sig")
