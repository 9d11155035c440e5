"""Parquet, and Arrow's own streams and files."""

import os
from collections.abc import Callable, Iterator
from typing import IO, Any

from jtrain.data.conversations import decoded
from jtrain.data.record import Fields, Record
from jtrain.errors import UserError, first_line

PARQUET_MAGIC, FILE_MAGIC, STREAM_MAGIC = b"PAR1", b"ARROW1\0\0", b"\xff\xff\xff\xff"

_BATCH_ROWS = 256


def read_parquet(file: IO[bytes], name: str, report: Callable[[float], None]) -> Iterator[Record]:
    import pyarrow.parquet  # slow to import, and most runs never need it

    try:
        table, number = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20), 0
        for batch in table.iter_batches(_BATCH_ROWS):
            for row in _rows(batch):
                number += 1
                yield Record(f"{name}, row {number}", row)
            report(number / table.metadata.num_rows)
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise UserError(f"Cannot read {name} as Parquet: {first_line(error)}. Copy or download it again.") from None


def read_arrow(file: IO[bytes], name: str, report: Callable[[float], None]) -> Iterator[Record]:
    import pyarrow.ipc

    size, number = os.fstat(file.fileno()).st_size, 0
    is_stream = file.read(len(STREAM_MAGIC)) == STREAM_MAGIC
    file.seek(0)
    try:
        if is_stream:
            batches = pyarrow.ipc.open_stream(file)
        else:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        for batch in batches:
            batch.validate(full=True)  # the format is read as it lies, with no checks of its own
            for start in range(0, len(batch), _BATCH_ROWS):
                for row in _rows(batch.slice(start, _BATCH_ROWS)):
                    number += 1
                    yield Record(f"{name}, row {number}", row)
            report(file.tell() / size)
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise UserError(f"Cannot read {name} as Arrow: {first_line(error)}. Copy or save it again.") from None


def _rows(batch: Any) -> Iterator[Fields]:
    with_json = {field.name: field.type for field in batch.schema if "arrow.json" in str(field.type)}
    for row in batch.to_pylist(maps_as_pydicts="strict"):
        yield {
            column: _with_json(value, with_json[column]) if column in with_json else _as_written(value)
            for column, value in row.items()
        }


def _as_written(value: Any) -> Any:
    """A column of structs gives each row the fields of all rows, as nulls."""
    if isinstance(value, dict):
        return {name: _as_written(item) for name, item in value.items() if item is not None}
    if isinstance(value, list) and not (value and isinstance(value[0], int | float)):
        return [_as_written(item) for item in value]
    return value


def _with_json(value: Any, kind: Any) -> Any:
    """`datasets` stores values whose shapes differ, such as tools, as JSON text in a type of its own."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return decoded(value, "a JSON column")
    if isinstance(value, list):
        return [_with_json(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        return {
            name: _with_json(item, kind.item_type if hasattr(kind, "item_type") else kind.field(name).type)
            for name, item in value.items()
            if item is not None
        }
    return value
