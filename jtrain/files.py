"""Reading files as people save them, and writing them so that a crash leaves the old or the new.

Which encoding a text file is in.

Checks on the places that a user names for jtrain to write to.
"""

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

_LINE_BYTES, _SAMPLE_BYTES = 1 << 20, 4096
_UNICODE_FORMS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "utf_32_le", "utf_32_be"]
# The library needs a sample that ends on a whole character. And amid much ASCII, any code page passes for Western.
_WIDE_SAMPLE = re.compile(rb"(?s)(?:.{4})*..[\0-\x7f]{2}|.*")
_NARROW_SAMPLE = re.compile(rb"[\0-\x7f]{0,16}+[\x80-\xff]+[\0-\x7f]{0,16}")


def find_encoding(opener: Callable[[], AbstractContextManager[IO[bytes]]], name: str, remedy: str) -> str:
    """Unicode in any form, or else the Western code page of Windows. `opener` gives the file's bytes."""
    with opener() as file:
        head = file.read(_SAMPLE_BYTES)
    with opener() as file:
        lines = enumerate(iter(lambda: file.readline(_LINE_BYTES), b""), 1)
        number, text = next(((number, line) for number, line in lines if not line.isascii()), (1, b""))
        text += file.read(_SAMPLE_BYTES)
    has_mark = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    if has_mark or b"\0" in head:
        sample, encodings = head if len(head) < _SAMPLE_BYTES else _WIDE_SAMPLE.findall(head)[0], _UNICODE_FORMS
    elif text.isascii() or not text.decode("utf-8", "ignore").isascii():
        return "utf-8-sig"  # if some of it is not, reading it fails
    else:
        sample, encodings = b"".join(_NARROW_SAMPLE.findall(text)), ["cp1252"]
    match = charset_normalizer.from_bytes(sample, cp_isolation=encodings, enable_fallback=has_mark).best()
    if match is None:
        raise UserError(f"{name}, line {number}: this is not UTF-8, but binary or in an unclear encoding. {remedy}")
    if match.encoding == "cp1252":
        messages.warn(
            f"{name} is not UTF-8, and is read as Windows-1252: line {number} has {str(match)[:60]!r}. "
            f"If that is wrong: {remedy}"
        )
    return match.encoding.replace("utf_8", "utf-8-sig")


# pathlib turns gs://bucket into gs:/bucket. One letter before the colon is a Windows drive.
_URL = re.compile(r"[a-z][a-z0-9+.-]+:/", re.IGNORECASE)
_ROOM_INSIDE_A_RUN = 400
"""Bytes. Orbax's names are long while it writes."""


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
    longest, longest_name = os.pathconf("/", "PC_PATH_MAX") - _ROOM_INSIDE_A_RUN, 255
    if len(os.fsencode(path)) > longest or any(len(os.fsencode(part)) > longest_name for part in path.parts):
        raise UserError(
            f"training.output_dir is too long. Choose a path of at most {longest} bytes, and names of {longest_name}."
        )


PARTIAL_SUFFIX = ".jtrain-partial"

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
    except RecursionError:
        raise UserError(f"{path} is nested too deeply. Mend or restore it.") from None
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


@contextlib.contextmanager
def partial_beside(path: Path) -> Iterator[Path]:
    """A hidden name that no other process has. Whatever is left under it at the end is deleted."""
    partial = path.with_name(f"{_partial_prefix(path)}{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
    try:
        yield partial
    finally:
        _remove(partial)


def publish(partial: Path, path: Path) -> None:
    """Puts a file in the place of `path`, or a folder where there is none, once its contents are on the disk."""
    for file in filter(Path.is_file, [partial, *partial.rglob("*")]):
        with file.open("rb") as written:
            os.fsync(written.fileno())
    partial.replace(path)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """The file or folder that the block makes under this name becomes `path` in one step, if the block succeeds."""
    with partial_beside(path) as partial:
        yield partial
        publish(partial, path)


def remove_partials(folder: Path, of: Path | None = None, idle_seconds: float = 0) -> None:
    """What killed processes left in `folder`, on their way to any path or to the one given."""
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
    """`path`, or else the first free one of `path2`, `path3` and so on."""
    numbered = (path.with_name(f"{path.name}{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))


def set_aside(path: Path, suffix: str) -> Path:
    """Renames it to `NAME.suffix`, or the next free name after that."""
    return path.rename(unused_name(path.with_name(f"{path.name}.{suffix}")))


def write_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, to_json(value, indent=2) + "\n")


def write_cached(path: Path, value: dict[str, Any]) -> None:
    """JSON with its own hash, for `read_cached`."""
    value = json.loads(to_json(value))
    write_json(path, {"value": value, "digest": digest(value)})


def read_cached(path: Path) -> dict[str, Any] | None:
    """None if the file is missing or damaged."""
    try:
        stored = read_json_object(path)
    except UserError:
        return None
    return stored.get("value") if stored.get("digest") == digest(stored.get("value")) else None


def cache_folder(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jtrain"
    for variable in ("JTRAIN_CACHE_DIR", "XDG_CACHE_HOME"):
        if value := os.environ.get(variable):
            require_local(value, variable)
            break
    folder = Path(os.environ.get("JTRAIN_CACHE_DIR") or home).expanduser() / name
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
    """`file_digest`, but that of a large file is remembered until the file changes."""
    try:
        memo = _digest_memo(path)
        if memo and (known := read_cached(memo)):
            return str(known["sha256"])
        sha256 = file_digest(path)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    _remember(memo, sha256)
    return sha256


def remember_digest(path: Path, sha256: str) -> None:
    """Spares `input_digest` a file that was hashed as it was written."""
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
