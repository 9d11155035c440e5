"""Local files: reading text in any common encoding, writing atomically, checking output paths, caching and hashing."""

import codecs
import contextlib
import hashlib
import itertools
import json
import math
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

import charset_normalizer

from jtrain import messages
from jtrain.errors import UserError

PARTIAL_SUFFIX = ".jtrain-partial"

_LINE_BYTES, _SAMPLE_BYTES = 1 << 20, 4096
_UNICODE_FORMS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# The library needs a sample that ends on a whole character. And amid much ASCII, any code page passes for Western.
_WIDE_SAMPLE = re.compile(rb"(?s)(?:.{4})*..[\0-\x7f]{2}|.*")
_NARROW_SAMPLE = re.compile(rb"[\0-\x7f]{0,16}+[\x80-\xff]+[\0-\x7f]{0,16}")
# pathlib turns gs://bucket into gs:/bucket. One letter before the colon is a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)
_PATH_BYTES_INSIDE_A_RUN = 400  # Orbax's names are long while it writes
_REMEMBER_DIGEST_ABOVE_BYTES = 64 << 20


def read_text(path: Path) -> str:
    """Returns the text of a file in any encoding that `find_encoding` knows, with its line ends turned into `\\n`."""
    try:
        return path.read_text(encoding=find_encoding(lambda: path.open("rb"), str(path), "Save it as UTF-8."))
    except UnicodeError:
        raise UserError(f"{path} is not in one encoding throughout. Save it as UTF-8.") from None
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Mend or restore it.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. Mend or restore it.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} must hold a JSON object. Mend or restore it.")
    return value


def find_encoding(opener: Callable[[], AbstractContextManager[IO[bytes]]], name: str, remedy: str) -> str:
    """Returns a text file's encoding: any form of Unicode, or else Windows-1252. `opener` opens it as bytes."""
    with opener() as file:
        head = file.read(_SAMPLE_BYTES)
    with opener() as file:
        lines = enumerate(iter(lambda: file.readline(_LINE_BYTES), b""), 1)
        number, text = next(((number, line) for number, line in lines if not line.isascii()), (1, b""))
        text += file.read(_SAMPLE_BYTES)
    has_bom = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    if has_bom or b"\0" in head:
        sample, encodings = head if len(head) < _SAMPLE_BYTES else _WIDE_SAMPLE.findall(head)[0], _UNICODE_FORMS
    elif text.isascii() or not text.decode("utf-8", "ignore").isascii():
        return "utf-8-sig"  # reading fails if a later part is not UTF-8
    else:
        sample, encodings = b"".join(_NARROW_SAMPLE.findall(text)), ["cp1252"]
    match = charset_normalizer.from_bytes(sample, cp_isolation=encodings, enable_fallback=has_bom).best()
    if match is None:
        raise UserError(f"{name}, line {number}: this is not UTF-8, but binary or in an unclear encoding. {remedy}")
    if match.encoding == "cp1252":
        messages.warn(
            f"{name} is not UTF-8, and is read as Windows-1252: line {number} has {str(match)[:60]!r}. "
            f"If that is wrong: {remedy}"
        )
    return match.encoding.replace("utf_8", "utf-8-sig")


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def to_json(value: Any, indent: int | None = None) -> str:
    """Returns strict JSON, in which a number that is not finite is null."""

    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: finite(entry) for key, entry in item.items()}
        if isinstance(item, list | tuple):
            return [finite(entry) for entry in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent)


@contextlib.contextmanager
def partial_beside(path: Path) -> Iterator[Path]:
    """Yields a unique hidden path beside `path`. Whatever is left there at the end is deleted."""
    partial = path.with_name(f"{_partial_prefix(path)}{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield partial
    finally:
        _remove(partial)


def publish(partial: Path, path: Path) -> None:
    """Syncs `partial` to disk and renames it to `path`. A file replaces an old one; a folder needs `path` free."""
    for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
        with file.open("rb") as written:
            os.fsync(written.fileno())
    partial.replace(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, which atomically becomes `path` if the block succeeds."""
    with partial_beside(path) as partial:
        yield partial
        publish(partial, path)


def remove_partials(folder: Path, of: Path | None = None, idle_seconds: float = 0) -> None:
    """Deletes the partial files that killed processes left in `folder`: all of them, or only those of `of`."""
    for partial in folder.glob(f".*{PARTIAL_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # another process may be clearing up too
            is_idle = not idle_seconds or time.time() - partial.stat().st_mtime > idle_seconds
            if is_idle and (of is None or partial.name.startswith(_partial_prefix(of))):
                _remove(partial)


def _partial_prefix(path: Path) -> str:
    return f".{digest(path.name)[:8]}-"  # the name itself may leave no room for more


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        path.unlink()


def unused_name(path: Path) -> Path:
    """Returns `path`, or else the first free one of `path2`, `path3` and so on."""
    numbered = (path.with_name(f"{path.name}{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))


def set_aside(path: Path, suffix: str) -> Path:
    """Renames `path` to `NAME.suffix`, or the next free name after that."""
    return path.rename(unused_name(path.with_name(f"{path.name}.{suffix}")))


def require_local(value: str, what: str) -> None:
    """Refuses a URL, which would become a local folder such as `gs:`. `what` is the key, flag or variable."""
    if _URL.match(value):
        raise UserError(
            f"{what} is a URL ({value}), and jtrain writes only to folders of this machine. Give a local path, or "
            "mount the storage and give a path under the mount: gcsfuse for Google Cloud Storage, mountpoint-s3 for "
            "S3, `rclone mount` for most others, or drive.mount('/content/drive') in Colab."
        )


def require_run_path(value: str) -> None:
    """Refuses a `training.output_dir` under which some of a run's files could not be written."""
    require_local(value, "training.output_dir")
    try:
        path = Path(value).expanduser().absolute()
    except RuntimeError:
        raise UserError(f"training.output_dir starts with the home of an unknown user. Write ./{value}.") from None
    longest, longest_name = os.pathconf("/", "PC_PATH_MAX") - _PATH_BYTES_INSIDE_A_RUN, 255
    if len(os.fsencode(path)) > longest or any(len(os.fsencode(part)) > longest_name for part in path.parts):
        raise UserError(
            f"training.output_dir is too long. Choose a path of at most {longest} bytes, and names of {longest_name}."
        )


def cache_folder(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jtrain"
    variable = "JTRAIN_CACHE_DIR" if os.environ.get("JTRAIN_CACHE_DIR") else "XDG_CACHE_HOME"
    require_local(os.environ.get(variable, ""), variable)
    folder = Path(os.environ.get("JTRAIN_CACHE_DIR") or home).expanduser() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"Cannot create {folder}: {error.strerror}. Set JTRAIN_CACHE_DIR to another folder.") from None
    return folder


def write_cached(path: Path, value: dict[str, Any]) -> None:
    """Writes JSON with its own hash, so that `read_cached` can detect damage."""
    value = json.loads(to_json(value))
    write_json(path, {"value": value, "digest": digest(value)})


def read_cached(path: Path) -> dict[str, Any] | None:
    """Returns what `write_cached` wrote, or None if the file is missing or damaged."""
    try:
        stored = read_json_object(path)
    except UserError:
        return None
    return stored.get("value") if stored.get("digest") == digest(stored.get("value")) else None


def digest(*parts: Any) -> str:
    """Returns a short hash of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def input_digest(path: Path) -> str:
    """Returns a file's SHA-256. That of a large file is cached until the file changes."""
    try:
        memo = _digest_memo(path)
        known = read_cached(memo) if memo else None
        if known:
            return str(known["sha256"])
        sha256 = file_digest(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    _remember(memo, sha256)
    return sha256


def remember_digest(path: Path, sha256: str) -> None:
    """Caches the hash of a file that was hashed as it was written, so that `input_digest` need not read it."""
    _remember(_digest_memo(path), sha256)


def _digest_memo(path: Path) -> Path | None:
    status = path.stat()
    if status.st_size < _REMEMBER_DIGEST_ABOVE_BYTES:
        return None
    identity = digest(str(path.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    try:
        return cache_folder("digests") / f"{identity}.json"
    except UserError:  # without a cache, the file is only read again
        return None


def _remember(memo: Path | None, sha256: str) -> None:
    if memo:
        with contextlib.suppress(OSError):
            write_cached(memo, {"sha256": sha256})
