"""Readers of the binary formats: Parquet, Arrow, and llmq's token files. `BINARY_FORMATS` lists them."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import numpy as np

from jtrain import messages
from jtrain.data.conversations import decoded
from jtrain.data.readers import Fields, Record
from jtrain.errors import UserError, first_line

_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"
_BATCH_ROWS = 256
_LLMQ_HEADER_BYTES = 1024
_CHUNK = 1 << 24


class Vocabulary(NamedTuple):
    size: int
    """The tokenizer's."""
    end_ids: Sequence[int]
    """Tokens that may end a document, the likeliest first."""


Report = Callable[[float], None]
"""Takes the share of the file that has been read."""


def _read_parquet(file: IO[bytes], name: str, report: Report, _: Vocabulary | None) -> Iterator[Record]:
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


def _read_arrow(file: IO[bytes], name: str, report: Report, _: Vocabulary | None) -> Iterator[Record]:
    import pyarrow.ipc

    size, number = os.fstat(file.fileno()).st_size, 0
    is_stream = file.read(len(_ARROW_STREAM_MAGIC)) == _ARROW_STREAM_MAGIC
    file.seek(0)
    try:
        if is_stream:
            batches = pyarrow.ipc.open_stream(file)
        else:
            reader = pyarrow.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        for batch in batches:
            batch.validate(full=True)  # reading alone checks nothing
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


def _read_llmq(file: IO[bytes], name: str, report: Report, vocabulary: Vocabulary | None) -> Iterator[Record]:
    """The file has a header, documents back to back, and perhaps a bit for each token that is a target."""
    if not vocabulary:
        raise UserError(f"{name} holds tokens, which only a language model can use.")
    size, header = os.fstat(file.fileno()).st_size, file.read(28).ljust(28, b"\0")
    version, token_bytes, count, their_size, has_mask = np.frombuffer(header[8:], "<i4").tolist()
    if version not in (1, 2) or token_bytes != 4:
        raise UserError(
            f"{name} has version {version} and {token_bytes} bytes a token. Only versions 1 and 2, with 4, are known."
        )
    mask_at, mask_bytes = _LLMQ_HEADER_BYTES + 4 * count, math.ceil(count / 8) if has_mask == 1 else 0
    if count < 1 or size < mask_at + mask_bytes:
        raise UserError(f"{name} should hold {count:,} tokens, and is empty or cut short. Copy or make it again.")
    if version == 2 and their_size != vocabulary.size:
        messages.warn(
            f"{name} was made with {their_size:,} tokens, and this tokenizer has {vocabulary.size:,}. Check it."
        )
    tokens = np.memmap(file, "<i4", "r", _LLMQ_HEADER_BYTES, count).view(np.ndarray)
    mask = np.memmap(file, np.uint8, "r", mask_at, mask_bytes).view(np.ndarray) if mask_bytes else None
    chunks = range(0, count, _CHUNK)
    end = next((end for end in vocabulary.end_ids if any(end in tokens[at : at + _CHUNK] for at in chunks)), -1)
    if end < 0:
        messages.warn(f"{name} has no end-of-text token of this tokenizer, and is read as one document.")
    start = 0
    for at in chunks:
        stops = (at + 1 + np.flatnonzero(tokens[at : at + _CHUNK] == end)).tolist()
        for stop in dict.fromkeys([*stops, count] if at == chunks[-1] else stops):
            fields = {"input_ids": tokens[start:stop]}
            if mask is not None:
                bits = np.unpackbits(mask[start // 8 : math.ceil(stop / 8)], bitorder="little")
                fields["labels"] = np.where(bits[start % 8 :][: stop - start], tokens[start:stop], -100)
            yield Record(f"{name}, token {start}", fields)
            start = stop
        report(start / count)


BINARY_FORMATS = {
    b"PAR1": ("Parquet", _read_parquet),
    b"ARROW1\0\0": ("Arrow", _read_arrow),
    _ARROW_STREAM_MAGIC: ("Arrow", _read_arrow),
    b"BIN.TOK\n": ("llmq tokens", _read_llmq),
}
"""The name and the reader of each format, by the bytes that its files begin with."""
