"""The reader of JSON: JSON Lines, arrays, objects that wrap an array, and objects back to back. It streams them."""

import json
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from jtrain import messages
from jtrain.data.conversations import CONVERSATION_KEYS, is_message
from jtrain.data.readers import MOST_CHARACTERS, Fields, Record, plain_name, too_long
from jtrain.errors import UserError

_Gather = Callable[[Iterator[Record]], Iterator[Record]]

_CHUNK = 1 << 18
_MOST_DEPTH = 100
_WRAPPERS = ("examples", "data")
# Beside one of these, such a list is only one more field of a record.
_OWN_CONTENT = {"text", "messages", "conversations", "completion", "response", "output", "answer", "input_ids"}
_FOR_EVERY_RECORD = (*CONVERSATION_KEYS, "system_prompt", "instruction")
_ABOUT_THE_FILE = re.compile(
    r"\$?schema|version|id|name|title|description|licen[cs]e|authors?|source|url|date|created(_at)?|count|total|split"
)
_SPACE = re.compile(r"[\s\ufeff\x1a]*")  # files joined with `cat` have a byte-order mark in the middle
_TOO_DEEP = f"nested more than {_MOST_DEPTH} deep, which is the limit."


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    twice = next((name for name, value in pairs if result[name] != value), None) if len(result) < len(pairs) else None
    if twice:
        raise UserError(f"the key {twice} appears twice in one object. Keep one.")
    return result


# pandas writes a missing value as NaN.
_DECODER = json.JSONDecoder(object_pairs_hook=_unique, parse_constant=lambda name: None, strict=False)


def looks_like_json(head: str) -> bool:
    return bool(re.match(r'[\s\ufeff]*(\[\s*){0,2}\{\s*("(\\.|[^"\\\n])*"\s*:|\})', head))


def read_json(file: IO[str], name: str, head: str, gather: _Gather) -> Iterator[Record]:
    """`head` is how the file begins. `gather` gets the records of each array by themselves."""
    first, *others = [line for line in head.split("\n") if line.strip()][:3] or [""]
    has_object_lines = any(re.match(r"\ufeff?\{.*\},?\s*$", line) for line in others)
    has_object_lines |= bool(others and re.match(r"\ufeff?\{.*\}\s*$", first))
    is_lines = has_object_lines and not re.match(r"[\s\ufeff]*\[|.*\[\s*$", first)
    return _lines(file, name) if is_lines else _Stream(file, name, gather).records()


def _lines(file: IO[str], name: str) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: file.readline(MOST_CHARACTERS + 1), ""), 1):
        place = f"{name}, line {number}"
        if len(line) > MOST_CHARACTERS:
            raise too_long(place)
        line = line.strip().strip("\ufeff\x1a").removesuffix(",")
        if line:
            try:
                yield _record(place, _DECODER.decode(line), line.count("[") + line.count("{"))
            except (ValueError, RecursionError) as error:
                yield Record(place, _explained(error))


def _explained(error: Exception) -> UserError:
    if isinstance(error, json.JSONDecodeError):
        return UserError(f"not valid JSON ({error.msg.removesuffix(' at')}, column {error.colno}). Mend the record.")
    return UserError(_TOO_DEEP if isinstance(error, RecursionError) else str(error))


def _record(place: str, value: Any, brackets: int) -> Record:
    if isinstance(value, list) and (not value or any(map(is_message, value))):
        value = {"messages": value}
    if not isinstance(value, dict) and value is not None:
        return Record(place, UserError('a record must be a JSON object, such as {"text": "..."}.'))
    level: list[Any] = [value] if brackets > _MOST_DEPTH else []
    for _ in range(_MOST_DEPTH if level else 0):
        inside = (node.values() if isinstance(node, dict) else node for node in level if node)
        level = [child for children in inside for child in children if isinstance(child, dict | list)]
    return Record(place, UserError(_TOO_DEEP) if level else value or {})


def _has_own_content(pairs: list[tuple[str, Any]]) -> bool:
    return any(plain_name(key) in _OWN_CONTENT for key, _ in pairs)


def _with_defaults(record: Record, defaults: Fields) -> Record:
    if not defaults or not isinstance(record.content, dict) or not record.content:
        return record
    own = set(map(plain_name, record.content))
    return Record(record.place, record.content | {key: value for key, value in defaults.items() if key not in own})


class _Stream:
    """Walks the outermost array or object by hand, and leaves each value in it to the decoder."""

    def __init__(self, file: IO[str], name: str, gather: _Gather) -> None:
        self._file, self._name, self._gather = file, name, gather
        self._unused_keys: dict[str, None] = {}
        self._text, self._at, self._line, self._counted = "", 0, 1, 0

    def records(self) -> Iterator[Record]:
        while self._peek():
            yield from self._gather(self._array()) if self._peek() == "[" else self._object()
            self._take(",")
        if self._unused_keys:
            messages.warn(
                f"{self._name}: these keys beside the list of records are not used: {', '.join(self._unused_keys)}. "
                "If they matter, copy them into each record."
            )

    def _array(self) -> Iterator[Record]:
        self._expect("[")
        while not self._take("]"):
            yield _record(self._place(), *self._value())
            if self._peek() != "]":
                self._expect(",")

    def _object(self) -> Iterator[Record]:
        place, brackets, is_wrapper = self._place(), 1, False
        pairs: list[tuple[str, Any]] = []
        shared: Fields = {}
        self._expect("{")
        while not self._take("}"):
            key = str(self._value()[0])
            self._expect(":")
            if plain_name(key) in _WRAPPERS and self._peek() == "[" and not _has_own_content(pairs):
                if not is_wrapper:
                    shared = {plain_name(name): item for name, item in pairs if plain_name(name) in _FOR_EVERY_RECORD}
                is_wrapper = True
                for record in self._gather(self._array()):
                    yield _with_defaults(record, shared)
            else:
                value, count = self._value()
                pairs.append((key, value))
                brackets += count
            if self._peek() != "}":
                self._expect(",")
        if is_wrapper:
            self._check_unused([(key, value) for key, value in pairs if value and plain_name(key) not in shared], place)
            return
        try:
            yield _record(place, _unique(pairs), brackets)
        except UserError as error:
            yield Record(place, error)

    def _check_unused(self, pairs: list[tuple[str, Any]], place: str) -> None:
        for key, _ in pairs:
            if plain_name(key) in _FOR_EVERY_RECORD or plain_name(key) in _OWN_CONTENT:
                raise UserError(
                    f"{place}: {key} comes after the list of records, too late to apply. Move it above the list."
                )
            if not _ABOUT_THE_FILE.fullmatch(plain_name(key)) and len(self._unused_keys) < 20:
                self._unused_keys[key] = None

    def _value(self) -> tuple[Any, int]:
        """The next value, and a bound on its depth."""
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                if end + 2 < len(self._text) or not self._read_more():  # a number may go on
                    start, self._at = self._at, end
                    return value, self._text.count("[", start, end) + self._text.count("{", start, end)
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                lines = self._text.count("\n", self._at, error.pos)
                if not is_cut or not self._read_more():
                    raise UserError(f"{self._place(lines)}: {_explained(error)}") from None
            except (ValueError, RecursionError) as error:
                raise UserError(f"{self._place()}: {_explained(error)}") from None

    def _read_more(self) -> bool:
        if len(self._text) - self._at > MOST_CHARACTERS:
            raise too_long(self._place())
        more = self._file.read(max(_CHUNK, len(self._text) - self._at))
        if more:
            self._line += self._text.count("\n", self._counted, self._at)
            self._text, self._at, self._counted = self._text[self._at :] + more, 0, 0
        return bool(more)

    def _peek(self) -> str:
        """The next character that is not a space; empty at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, character: str) -> bool:
        is_next = self._peek() == character
        self._at += int(is_next)
        return is_next

    def _expect(self, character: str) -> None:
        if not self._take(character):
            found = repr(self._peek()) if self._peek() else "the end of the file"
            raise UserError(f"{self._place()}: not valid JSON ({character} is expected, not {found}). Mend the file.")

    def _place(self, lines_on: int = 0) -> str:
        self._peek()
        self._line, self._counted = self._line + self._text.count("\n", self._counted, self._at), self._at
        return f"{self._name}, line {self._line + lines_on}"
