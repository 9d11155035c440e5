"""The records of a data file."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jtrain.errors import UserError
from jtrain.files import read_lines, read_text

_JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".zip", ".bin", ".xlsx", ".pdf", ".docx")


class Record(NamedTuple):
    place: str
    """The file and line, for messages."""
    fields: dict[str, Any]


def is_plain_text(path: Path) -> bool:
    if path.suffix.lower() in _OTHER_FORMATS:
        raise UserError(f"{path}: {path.suffix} files cannot be read. Convert it to JSON Lines or plain text.")
    if path.suffix.lower() in _JSON_SUFFIXES:
        return False
    try:
        return not isinstance(json.loads(_first_line(path)), dict)
    except (ValueError, RecursionError):
        return True


def read_records(path: Path) -> Iterator[Record]:
    """A plain text file is one record. JSON may be lines or an array, whatever its name says."""
    if path.suffix.lower() == ".parquet":
        import pyarrow.parquet

        rows = pyarrow.parquet.read_table(path).to_pylist()
        yield from (Record(f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
        return
    if is_plain_text(path):
        text = read_text(path)
        if "\0" in text:
            raise UserError(f"{path} is a binary file. Give JSON Lines or plain text.")
        yield Record(str(path), {"text": text})
        return
    for place, value in _array_items(path) if _first_line(path).startswith("[") else _line_items(path):
        if isinstance(value, dict) and isinstance(value.get("examples"), list):
            yield from (Record(f"{path}, record {n}", row) for n, row in enumerate(value["examples"], 1))
            continue
        if not isinstance(value, dict):
            raise UserError(f'{place}: a record must be a JSON object, such as {{"text": "..."}}.')
        yield Record(place, value)


def _first_line(path: Path) -> str:
    return next(filter(None, map(str.strip, read_lines(path))), "")


def _line_items(path: Path) -> Iterator[tuple[str, Any]]:
    for number, line in enumerate(read_lines(path), 1):
        # Files that were joined with `cat` have a byte-order mark in the middle.
        if line := line.lstrip("\ufeff").strip():
            yield f"{path}, line {number}", _parse(line, path, number)


def _array_items(path: Path) -> Iterator[tuple[str, Any]]:
    places = (f"{path}, record {number}" for number in itertools.count(1))
    return zip(places, _parse(read_text(path), path, 1), strict=False)


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg}, column {error.colno}). "
            "The file must hold one JSON object on each line, or one array of them."
        ) from None
    except (RecursionError, ValueError):
        raise UserError(f"{path}, line {first_line}: nested too deeply, or a number is too long. Mend it.") from None
