"""CSV and TSV, with any of the usual delimiters, and perhaps a title above the header."""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from jtrain.data.record import MOST_CHARACTERS, IsHeader, Record, plain_name, too_long
from jtrain.errors import UserError

_DELIMITERS = (",", "\t", ";", "|")
_MOST_TITLE_LINES = 30


class Layout(NamedTuple):
    header_line: int
    """From 0."""
    names: list[str]
    dialect: dict[str, Any]


def find_layout(head: str, is_header: IsHeader | None) -> Layout | None:
    """The first line that `is_header` accepts; without one, the first with as many names as any."""
    lines, layouts = head.split("\n"), []
    for number, line in enumerate(lines[:_MOST_TITLE_LINES]):
        for delimiter in (
            (delimiter for delimiter in _DELIMITERS if delimiter in line) if any(map(line.count, _DELIMITERS)) else "\t"
        ):
            dialect: dict[str, Any] = {
                "delimiter": delimiter,
                "skipinitialspace": line.count(f"{delimiter} ") == line.count(delimiter) > 0,
            }
            names = next(csv.reader([line[:100_000]], **dialect), [])
            if any(names) and (is_header is None or is_header(names)):
                layouts.append(Layout(number, names, dialect))
    if not layouts:
        return None
    # A title such as "Text" could pass for a header, but has fewer cells than the real one.
    layout = max(layouts if is_header else layouts[:8], key=lambda layout: sum(map(bool, layout.names)))
    if layout.dialect["delimiter"] == "\t" and _has_stray_quotes(lines[layout.header_line : -1]):
        layout.dialect["quoting"] = csv.QUOTE_NONE
    return layout


def _has_stray_quotes(lines: list[str]) -> bool:
    """Many programs write TSV with no quoting, so that a quote is just a character."""
    try:
        csv.field_size_limit(MOST_CHARACTERS)
        list(csv.reader(io.StringIO("\n".join(lines)), delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def read_delimited(file: IO[str], name: str, layout: Layout) -> Iterator[Record]:
    named = [plain_name(cell) for cell in layout.names if cell.strip()]
    if twice := next((column for column in named if named.count(column) > 1), None):
        raise UserError(f"{name}, line {layout.header_line + 1}: two columns are called {twice}. Rename one.")
    csv.field_size_limit(MOST_CHARACTERS)
    skipped = layout.header_line + 1
    lines = itertools.islice(iter(lambda: file.readline(MOST_CHARACTERS + 1), ""), skipped, None)
    reader, width = csv.reader(lines, strict=True, **layout.dialect), len(layout.names)
    while True:
        place = f"{name}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_long(place) from None
            raise UserError(
                f"{place}: a quote is not closed, or not doubled inside a cell ({error}). Mend it."
            ) from None
        if not "".join(cells).strip("\x1a \t\xa0") or [cell.lstrip("\ufeff") for cell in cells] == layout.names:
            continue
        if any(map(str.strip, cells[width:])):
            yield Record(
                place,
                UserError(
                    f"{len(cells)} cells under {width} columns. Put quotes around a cell that holds the delimiter."
                ),
            )
        else:
            yield Record(
                place, {column: cell for column, cell in zip(layout.names, cells, strict=False) if column.strip()}
            )
