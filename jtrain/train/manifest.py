"""The manifest that proves a checkpoint's files all arrived: each one's size and SHA-256."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from jtrain.errors import UserError, first_line
from jtrain.files import digest, file_digest, read_json_object

FORMAT_VERSION = 1
NAME = "manifest.json"

_HASHING_THREADS = 8

Files = dict[str, list]
"""The size and the hash of each, by its path inside the checkpoint."""


class Damaged(Exception):
    pass


def file_names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def hash_files(folder: Path, names: Iterable[str]) -> Files:
    def entry(name: str) -> tuple[str, list]:
        return name, [(folder / name).stat().st_size, file_digest(folder / name)]

    with ThreadPoolExecutor(_HASHING_THREADS, "hashing") as threads:
        return dict(threads.map(entry, names))


def contents(metadata: dict[str, Any], files: Files) -> dict[str, Any]:
    return {"format_version": FORMAT_VERSION, "metadata": metadata, "files": files, "digest": digest(metadata, files)}


def read(folder: Path) -> dict[str, Any]:
    """The manifest, if it is itself intact."""
    try:
        manifest = read_json_object(folder / NAME)
    except UserError:
        raise Damaged(f"{NAME} is missing or unreadable") from None
    if isinstance(version := manifest.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}, from a newer jtrain. Upgrade jtrain.")
    if manifest.get("digest") != digest(manifest.get("metadata"), manifest.get("files")):
        raise Damaged(f"{NAME} has changed")
    return manifest


def verify(folder: Path) -> dict[str, Any]:
    """Reads all of a checkpoint, and returns its metadata."""
    manifest = read(folder)
    try:
        for name in manifest["files"]:
            if not (folder / name).is_file():
                raise Damaged(f"{name} is missing")
        found = hash_files(folder, manifest["files"])
    except OSError as error:
        raise Damaged(f"a file cannot be read ({first_line(error)})") from error
    for name, entry in found.items():
        if entry != manifest["files"][name]:
            raise Damaged(f"{name} is cut short or has changed")
    return manifest["metadata"]
