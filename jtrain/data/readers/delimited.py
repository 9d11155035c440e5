"""The reader of CSV and TSV, with any of the usual delimiters, and perhaps a title above the header."""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

from jtrain.data.readers import MOST_CHARACTERS, Fields, IsHeader, Record, plain_name, too_long
from jtrain.errors import UserError

_DELIMITERS = (",", "\t", ";", "|")
_MOST_TITLE_LINES = 30


class TableLayout(NamedTuple):
    header_line: int
    """From 0."""
    names: list[str]
    dialect: dict[str, Any]


def find_layout(head: str, is_header: IsHeader | None) -> TableLayout | None:
    """Finds the header: the first line that `is_header` accepts or, without that, the first with the most names."""
    lines = head.split("\n")
    readings = (layout for number, line in enumerate(lines[:_MOST_TITLE_LINES]) for layout in _readings(number, line))
    layouts = [layout for layout in readings if any(layout.names) and (is_header is None or is_header(layout.names))]
    if not layouts:
        return None
    if is_header:  # a title such as "Text" passes for a header, but has the real one right below it
        first = layouts[0].header_line
        layouts = [layout for layout in layouts if not "".join(lines[first + 1 : layout.header_line]).strip()]
    layout = max(layouts[:8], key=lambda layout: sum(map(bool, layout.names)))
    if layout.dialect["delimiter"] == "\t" and _has_stray_quotes(lines[layout.header_line : -1]):
        layout.dialect["quoting"] = csv.QUOTE_NONE
    return layout


def is_clearly_table(head: str, layout: TableLayout) -> bool:
    """Whether a file with another suffix is a table. Prose may begin with a line such as "Code, tests and docs"."""
    csv.field_size_limit(MOST_CHARACTERS)
    rows = list(itertools.islice(filter(any, csv.reader(io.StringIO(head), **layout.dialect)), 6))
    return layout.header_line == 0 and len(layout.names) > 1 and {len(row) for row in rows[1:5]} == {len(layout.names)}


def read_delimited(file: IO[str], name: str, layout: TableLayout) -> Iterator[Record]:
    named = [plain_name(cell) for cell in layout.names if cell.strip()]
    twice = next((column for column in named if named.count(column) > 1), None)
    if twice:
        raise UserError(f"{name}, line {layout.header_line + 1}: two columns are called {twice}. Rename one.")
    csv.field_size_limit(MOST_CHARACTERS)
    skipped = layout.header_line + 1
    lines = itertools.islice(iter(lambda: file.readline(MOST_CHARACTERS + 1), ""), skipped, None)
    reader, columns = csv.reader(lines, strict=True, **layout.dialect), len(layout.names)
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
        if any(map(str.strip, cells[columns:])):
            problem = f"{len(cells)} cells under {columns} columns. Put quotes around a cell that holds the delimiter."
            yield Record(place, UserError(problem))
        else:
            yield Record(place, _fields(layout.names, cells))


def _readings(number: int, line: str) -> Iterator[TableLayout]:
    # A lone column is read with tabs, so that its commas need no quotes.
    for delimiter in [delimiter for delimiter in _DELIMITERS if delimiter in line] or ["\t"]:
        is_spaced = line.count(f"{delimiter} ") == line.count(delimiter) > 0
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": is_spaced}
        yield TableLayout(number, next(csv.reader([line[:100_000]], **dialect), []), dialect)


def _has_stray_quotes(lines: list[str]) -> bool:
    """Many programs write TSV with no quoting, so that a quote is just a character."""
    try:
        csv.field_size_limit(MOST_CHARACTERS)
        list(csv.reader(io.StringIO("\n".join(lines)), delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def _fields(names: list[str], cells: list[str]) -> Fields:
    """A column with no name gets one, so that it is reported as unused. The first may be pandas' row numbers."""
    fields = {}
    for index, (name, cell) in enumerate(zip(names, cells, strict=False)):
        if name.strip():
            fields[name] = cell
        elif cell.strip() and not (index == 0 and cell.strip().isdecimal()):
            fields[f"unnamed_column_{index + 1}"] = cell
    return fields
