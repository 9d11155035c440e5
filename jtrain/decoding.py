"""Which encoding a text file is in."""

import codecs
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import IO

from jtrain import messages
from jtrain.errors import UserError

_CHUNK = 1 << 20
# What Western text does not have: a run of accented letters, or a capital or a sign in the middle of a word.
_NOT_WESTERN = re.compile(r"[^\x00-\x7f]{5}|[a-z][À-ÞŒŠŸŽ¡-¬¯±µ¶¸¹¼-¿ƒˆ˜†‡‰][a-z]|(?:[À-ÿ]{3}.*?){3}|\ufffd")


def find_encoding(opener: Callable[[], AbstractContextManager[IO[bytes]]], name: str, remedy: str) -> str:
    """Unicode in any form, or else the Western code page of Windows. `opener` gives the file's bytes."""
    with opener() as file:
        chunk = file.read(_CHUNK)
        if wide := _wide_encoding(chunk[:4096]):
            return wide
        if b"\0" in chunk:
            line = chunk.count(b"\n", 0, chunk.index(0)) + 1
            raise UserError(
                f"{name}, line {line} has a zero byte. Remove it; a binary file of this kind cannot be read."
            )
        decoder, line, has_utf8 = codecs.getincrementaldecoder("utf-8")(), 1, False
        while True:
            try:
                has_utf8 |= not decoder.decode(chunk, final=not chunk).isascii()
            except UnicodeDecodeError as error:
                line += error.object.count(b"\n", 0, error.start)
                rest = error.object[max(error.start - 30, 0) :]
                has_utf8 |= not error.object[: error.start].isascii()
                break
            if not chunk:
                return "utf-8-sig"
            line, chunk = line + chunk.count(b"\n"), file.read(_CHUNK)
    guess = rest.decode("cp1252", "replace")
    if has_utf8 or not rest.decode("utf-8", "ignore").isascii() or _NOT_WESTERN.search(guess):
        raise UserError(f"{name}, line {line}: this is not UTF-8, and its encoding is not clear. {remedy}")
    messages.warn(
        f"{name} is not UTF-8, and is read as Windows-1252: line {line} has {guess[:60]!r}. If that is wrong: {remedy}"
    )
    return "cp1252"


def _wide_encoding(head: bytes) -> str | None:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows in the zero half of each ASCII character.
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 20 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
