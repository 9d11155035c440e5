"""Telling a data file's format, by its content more than by its name, and reading its records.

A new format needs a reader, and its suffix in `DATA_SUFFIXES`. A binary one is then listed in `binary.BINARY_FORMATS`,
and a text one gets a branch in `Reader._read_text`.
"""

import bz2
import contextlib
import gzip
import io
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any, TypeVar

from jtrain.data.conversations import as_conversations, is_message_header
from jtrain.data.readers import MOST_CHARACTERS, IsHeader, PlainText, Record
from jtrain.data.readers.binary import BINARY_FORMATS, Vocabulary
from jtrain.data.readers.delimited import TableLayout, find_layout, is_clearly_table, read_delimited
from jtrain.data.readers.json_records import looks_like_json, read_json
from jtrain.errors import UserError, first_line
from jtrain.files import cache_folder, find_encoding

_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_JSON_SUFFIXES, _TABLE_SUFFIXES = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv")
DATA_SUFFIXES = (*_JSON_SUFFIXES, *_TABLE_SUFFIXES, ".parquet", ".arrow", ".txt", ".md", ".bin")
"""The files of a folder that count as data."""

_T = TypeVar("_T")
_HEAD_CHARACTERS = 1 << 20
_ENCODING_REMEDY = "Save it as UTF-8, or set data.encoding, for example to cp1251 or gbk."
_REFUSED_FORMATS = {
    b"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an old Office file. Save it as CSV",
    b"%PDF-": "a PDF. Extract its text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda source: io.BufferedReader(_Zstd(source), 1 << 16),
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}


def format_suffix(path: PurePath) -> str:
    """`.csv` for `A.CSV.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in _COMPRESSED_SUFFIXES else suffix


@dataclass
class Reader:
    """The records of one file."""

    path: Path
    is_header: IsHeader | None
    encoding: str | None = None
    vocabulary: Vocabulary | None = None
    format: str = ""
    """Known once the first record is read."""
    share_done: Callable[[], float] = lambda: 0.0

    def __iter__(self) -> Iterator[Record]:
        try:
            with self._open() as file:
                head = file.read(32)
            refusal, binary_format = _by_magic(_REFUSED_FORMATS, head), _by_magic(BINARY_FORMATS, head)
            if refusal:
                raise UserError(f"{self.path} is {refusal}.")
            yield from self._gathered(self._read_binary(*binary_format)) if binary_format else self._read_text()
        except UnicodeError:
            raise self._encoding_error() from None
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise UserError(f"Cannot read {self.path}: {first_line(error)}. Check it, or copy it again.") from None

    def _encoding_error(self) -> UserError:
        with self._open() as binary:
            file = io.TextIOWrapper(binary, self.encoding, errors="replace")
            lines = enumerate(iter(lambda: file.readline(MOST_CHARACTERS), ""), 1)
            number = next((number for number, line in lines if "\ufffd" in line), 1)
        name = str(self.encoding).upper().removesuffix("-SIG").replace("_", "-")
        return UserError(f"{self.path}, line {number}: this is not {name}, as the file is read. {_ENCODING_REMEDY}")

    @property
    def _wants_conversations(self) -> bool:
        """Whether to gather bare messages. Not if other columns are named, or a transform wants them as written."""
        return self.is_header is not None and self.is_header(["messages"])

    def _gathered(self, records: Iterator[Record]) -> Iterator[Record]:
        return as_conversations(records, self.is_header) if self.is_header and self._wants_conversations else records

    def _find_layout(self, head: str) -> TableLayout | None:
        is_header = self.is_header
        if is_header and self._wants_conversations:
            return find_layout(head, lambda cells: is_header(cells) or is_message_header(cells))
        return find_layout(head, is_header)

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as raw:
            size = max(self.path.stat().st_size, 1)
            self.share_done = lambda: 1.0 if raw.closed else raw.tell() / size
            decompress = _by_magic(_DECOMPRESSORS, raw.peek(8))
            yield decompress(raw) if decompress else raw

    def _read_binary(self, format_name: str, read: Callable[..., Iterator[Record]]) -> Iterator[Record]:
        def report(share: float) -> None:
            self.share_done = lambda: share

        with contextlib.ExitStack() as stack:
            file = stack.enter_context(self._open())
            if getattr(getattr(file, "raw", None), "name", None) is None:  # compressed, and these formats must seek
                compressed, file = file, stack.enter_context(tempfile.TemporaryFile(dir=cache_folder("tokens")))
                shutil.copyfileobj(compressed, file)
                file.seek(0)
            report(0)
            self.format = format_name
            yield from read(file, str(self.path), report, self.vocabulary)

    def _read_text(self) -> Iterator[Record]:
        name, suffix = str(self.path), format_suffix(self.path)
        encoding = self.encoding = self.encoding or find_encoding(self._open, name, _ENCODING_REMEDY)
        with self._open() as binary:
            head = io.TextIOWrapper(binary, encoding).read(_HEAD_CHARACTERS)
        is_json = looks_like_json(head)
        layout = None if is_json else self._find_layout(head)
        if layout and suffix not in _TABLE_SUFFIXES and not (self.is_header and is_clearly_table(head, layout)):
            layout = None
        with self._open() as binary:
            file = io.TextIOWrapper(binary, encoding)
            if layout:
                self.format = "TSV" if layout.dialect["delimiter"] == "\t" and len(layout.names) > 1 else "CSV"
                yield from self._gathered(read_delimited(file, name, layout))
            elif is_json or suffix in _JSON_SUFFIXES:
                self.format = "JSON"
                yield from self._gathered(read_json(file, name, head, self._gathered))
            elif suffix in _TABLE_SUFFIXES and head.strip():
                first = head.strip().partition("\n")[0][:200]
                raise UserError(
                    f"{name} has no header with the columns that are needed; it begins {first!r}. "
                    "Name the columns with data.input_column and data.output_column, and add a header if there is none."
                )
            else:
                self.format = "plain text"
                yield Record(name, PlainText(iter(lambda: file.read(1 << 16), "")))


def _by_magic(table: Mapping[bytes, _T], head: bytes) -> _T | None:
    """The entry for a file that begins with `head`."""
    return next((entry for magic, entry in table.items() if head.startswith(magic)), None)


class _Zstd(io.RawIOBase):
    """A Zstandard reader that fails on a truncated file, which the library's own does not."""

    def __init__(self, source: IO[bytes]) -> None:
        try:
            import zstandard  # here, so that other files can be read without it
        except ImportError:
            raise UserError(
                f"{source.name} is compressed with Zstandard. Run `pip install zstandard`, or unpack it."
            ) from None
        self._decompressor, self._damaged = zstandard.ZstdDecompressor(), zstandard.ZstdError
        self._source, self._pending = source, memoryview(b"")
        self._frame: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._pending:
            ended = self._frame is None or self._frame.eof
            data = (self._frame.unused_data if ended and self._frame else b"") or self._source.read(1 << 12)
            if not data:
                if ended:
                    return 0
                raise EOFError("the file ends inside a frame")
            self._frame = self._decompressor.decompressobj() if ended else self._frame
            try:
                self._pending = memoryview(self._frame.decompress(data))
            except self._damaged as error:
                raise OSError(str(error)) from error
        count = min(len(buffer), len(self._pending))
        buffer[:count], self._pending = self._pending[:count], self._pending[count:]
        return count
