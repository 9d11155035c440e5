"""The records of a data file, whose kind is told by its content more than by its name."""

import bz2
import contextlib
import gzip
import io
import lzma
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

from jtrain.data.readers import binary as arrow
from jtrain.data.readers import binary as llmq
from jtrain.data.readers.delimited import Layout, find_layout, is_clearly_table, read_delimited
from jtrain.data.readers.json_records import as_conversations, is_message_header, looks_like_json, read_json
from jtrain.data.record import MOST_CHARACTERS, IsHeader, PlainText, Record
from jtrain.errors import UserError, first_line
from jtrain.files import cache_folder, find_encoding

COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
JSON_SUFFIXES, TABLE_SUFFIXES = (".jsonl", ".json", ".ndjson"), (".csv", ".tsv")

_HEAD_CHARACTERS = 1 << 20
_ENCODING_REMEDY = "Save it as UTF-8, or set data.encoding, for example to cp1251 or gbk."
_BINARY_KINDS = (arrow.PARQUET_MAGIC, arrow.FILE_MAGIC, arrow.STREAM_MAGIC, llmq.MAGIC)
_OTHER_KINDS = {
    b"PK\x03\x04": "a zip archive or an Office file. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an old Office file. Save it as CSV",
    b"%PDF-": "a PDF. Extract its text",
    b"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull`",
}


class _Zstd(io.RawIOBase):
    """The library's own reader takes a file that is cut short for a shorter one."""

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


_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\x28\xb5\x2f\xfd": lambda source: io.BufferedReader(_Zstd(source), 1 << 16),
    b"\xfd7zXZ\0": lzma.open,
    **{b"BZh%d1AY" % level: bz2.open for level in range(1, 10)},
}


def kind_suffix(path: PurePath) -> str:
    """`.csv` for `A.CSV.gz`."""
    suffix = path.suffix.lower()
    return Path(path.stem).suffix.lower() if suffix in COMPRESSED_SUFFIXES else suffix


@dataclass
class Reader:
    path: Path
    is_header: IsHeader | None
    encoding: str | None = None
    vocabulary: llmq.Vocabulary | None = None
    kind: str = ""
    """Known once the first record is read."""
    _share_done: Callable[[], float] = lambda: 0.0

    @property
    def share_done(self) -> float:
        return self._share_done()

    def __iter__(self) -> Iterator[Record]:
        try:
            with self._open() as file:
                magic = file.read(32)
            if kind := next((kind for start, kind in _OTHER_KINDS.items() if magic.startswith(start)), None):
                raise UserError(f"{self.path} is {kind}.")
            yield from self._gathered(self._binary(magic)) if magic.startswith(_BINARY_KINDS) else self._text()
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
        """Not if the user names other columns, or has a transform, which gets the records as they are written."""
        return self.is_header is not None and self.is_header(["messages"])

    def _gathered(self, records: Iterator[Record]) -> Iterator[Record]:
        return as_conversations(records, self.is_header) if self.is_header and self._wants_conversations else records

    def _find_layout(self, head: str) -> Layout | None:
        is_header = self.is_header
        if is_header and self._wants_conversations:
            return find_layout(head, lambda cells: is_header(cells) or is_message_header(cells))
        return find_layout(head, is_header)

    @contextlib.contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with self.path.open("rb") as raw:
            magic, size = raw.peek(8), max(self.path.stat().st_size, 1)
            self._share_done = lambda: 1.0 if raw.closed else raw.tell() / size
            decompress = next((open_ for start, open_ in _DECOMPRESSORS.items() if magic.startswith(start)), None)
            yield decompress(raw) if decompress else raw

    def _binary(self, magic: bytes) -> Iterator[Record]:
        def report(share: float) -> None:
            self._share_done = lambda: share

        with contextlib.ExitStack() as stack:
            file = stack.enter_context(self._open())
            if getattr(getattr(file, "raw", None), "name", None) is None:  # compressed, and these formats must seek
                shutil.copyfileobj(
                    file, file := stack.enter_context(tempfile.TemporaryFile(dir=cache_folder("tokens")))
                )
                file.seek(0)
            report(0)
            if magic.startswith(arrow.PARQUET_MAGIC):
                self.kind = "Parquet"
                yield from arrow.read_parquet(file, str(self.path), report)
            elif not magic.startswith(llmq.MAGIC):
                self.kind = "Arrow"
                yield from arrow.read_arrow(file, str(self.path), report)
            elif self.vocabulary:
                self.kind = "llmq tokens"
                yield from llmq.read_llmq(file, str(self.path), self.vocabulary, report)
            else:
                raise UserError(f"{self.path} holds tokens, which only a language model can use.")

    def _text(self) -> Iterator[Record]:
        name, suffix = str(self.path), kind_suffix(self.path)
        encoding = self.encoding = self.encoding or find_encoding(self._open, name, _ENCODING_REMEDY)
        with self._open() as binary:
            head = io.TextIOWrapper(binary, encoding).read(_HEAD_CHARACTERS)
        is_json = looks_like_json(head)
        layout = None if is_json else self._find_layout(head)
        if layout and suffix not in TABLE_SUFFIXES and not (self.is_header and is_clearly_table(head, layout)):
            layout = None
        with self._open() as binary:
            file = io.TextIOWrapper(binary, encoding)
            if layout:
                self.kind = "TSV" if layout.dialect["delimiter"] == "\t" and len(layout.names) > 1 else "CSV"
                yield from self._gathered(read_delimited(file, name, layout))
            elif is_json or suffix in JSON_SUFFIXES:
                self.kind = "JSON"
                yield from self._gathered(read_json(file, name, head, self._gathered))
            elif suffix in TABLE_SUFFIXES and head.strip():
                first = head.strip().partition("\n")[0][:200]
                raise UserError(
                    f"{name} has no header with the columns that are needed; it begins {first!r}. "
                    "Name the columns with data.input_column and data.output_column, and add a header if there is none."
                )
            else:
                self.kind = "plain text"
                yield Record(name, PlainText(iter(lambda: file.read(1 << 16), "")))
