"""Parquet."""

from collections.abc import Callable, Iterator
from typing import IO, Any

from jtrain.data.record import Record
from jtrain.errors import UserError, first_line

_BATCH_ROWS = 256


def read_parquet(file: IO[bytes], name: str, report: Callable[[float], None]) -> Iterator[Record]:
    import pyarrow.parquet  # slow to import, and most runs never need it

    try:
        table, number = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20), 0
        for batch in table.iter_batches(_BATCH_ROWS):
            for row in batch.to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield Record(f"{name}, row {number}", {column: _as_written(value) for column, value in row.items()})
            report(number / table.metadata.num_rows)
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise UserError(f"Cannot read {name} as Parquet: {first_line(error)}. Copy or download it again.") from None


def _as_written(value: Any) -> Any:
    """A column of structs gives each row the fields of all rows, as nulls."""
    if isinstance(value, dict):
        return {name: _as_written(item) for name, item in value.items() if item is not None}
    if isinstance(value, list) and not (value and isinstance(value[0], int | float)):
        return [_as_written(item) for item in value]
    return value
