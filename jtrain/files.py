"""Reading files as people save them, and writing them so that a crash leaves the old or the new."""

import contextlib
import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jtrain.decoding import find_encoding
from jtrain.errors import UserError

_REMEMBER_DIGEST_ABOVE_BYTES = 64 << 20


def read_lines(path: Path) -> Iterator[str]:
    """The lines of a text file, with any line ends turned into `\\n`."""
    try:
        with path.open(encoding=find_encoding(lambda: path.open("rb"), str(path), "Save it as UTF-8.")) as file:
            yield from file
    except UnicodeError:
        raise UserError(f"{path} is not in one encoding throughout. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    return "".join(read_lines(path))


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend or restore it.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object. Mend or restore it.")
    return value


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [finite(entry) for entry in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)


def write_json(path: Path, value: Any) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    with partial.open("w", encoding="utf-8") as file:
        file.write(to_json(value, indent=2) + "\n")
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `path` if the block succeeds."""
    partial, previous = path.with_name(f".{path.name}.partial"), path.with_name(f".{path.name}.previous")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        if path.exists():
            shutil.rmtree(previous, ignore_errors=True)
            path.rename(previous)
        partial.rename(path)
        shutil.rmtree(previous, ignore_errors=True)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def cache_folder(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jtrain"
    folder = Path(os.environ.get("JTRAIN_CACHE_DIR") or home) / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {folder}: {error.strerror}. Set JTRAIN_CACHE_DIR to another folder.") from None
    return folder


def digest(*parts: Any) -> str:
    """A short hash of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def input_digest(path: Path) -> str:
    """`file_digest` of a user's file; that of a large one is remembered until the file changes."""
    try:
        status = path.stat()
        if status.st_size < _REMEMBER_DIGEST_ABOVE_BYTES:
            return file_digest(path)
        identity = digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        memo = cache_folder("digests") / f"{identity}.json"
        if not memo.exists():
            write_json(memo, {"sha256": file_digest(path)})
        return str(read_json_object(memo)["sha256"])
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
