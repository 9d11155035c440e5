"""Writing `final/`, `best/`, `assets/` or an export, around whatever the user keeps there.

A folder that exists is never renamed: it may be a link, a mount point or somebody's working directory. The new files
are written inside it, and count from the moment that their subfolder gets the name `_PENDING`. Then they are moved
into place one by one. After a crash, whoever opens the folder next goes on with that.
"""

import contextlib
import fcntl
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jtrain import messages
from jtrain.errors import TrainingError, UserError, first_line
from jtrain.files import (
    PARTIAL_SUFFIX,
    file_digest,
    remember_digest,
    remove_partials,
    replacing,
    set_aside,
    write_json,
)
from jtrain.train import stamps
from jtrain.train.stamps import FORMAT_VERSION, STAMP

_PENDING = ".jtrain-pending"
_INDEX = "model.safetensors.index.json"
_MOVED_LAST = ("config.json", "adapter_config.json", _INDEX)
"""Other programs take a folder for a model by these."""


@contextlib.contextmanager
def stamped_folder(folder: Path, **facts: Any) -> Iterator[Path]:
    """Yields an empty folder. If the block succeeds, its files take the place of those that jtrain wrote before."""
    with _explaining_failure(folder):
        place = folder.resolve()
        _move_in(place)
        with _staging(place) as partial:
            yield partial
            files = _describe_files(partial)
            write_json(partial / STAMP, {"format_version": FORMAT_VERSION, **facts, "files": files})
        _move_in(place)
        for name, (_, sha256) in files.items():
            remember_digest(place / name, sha256)


def _describe_files(folder: Path) -> dict[str, list]:
    """The size and SHA-256 of each, by its path inside the folder."""
    paths = sorted(filter(Path.is_file, folder.rglob("*")))
    return {path.relative_to(folder).as_posix(): [path.stat().st_size, file_digest(path)] for path in paths}


def recover(folder: Path) -> None:
    """Completes a write that a crash has cut short."""
    try:
        _undo_swap(folder)
        _move_in(folder)
    except OSError as error:
        raise UserError(
            f"A write of {folder} was cut short, and cannot be completed: {error.strerror}. Make the folder writable, "
            "or work on a copy."
        ) from None


def is_vacant(folder: Path) -> bool:
    """Whether it is missing or empty, but for what an unfinished write left, and a new file system's `lost+found`."""
    if not folder.is_dir():
        return not folder.exists()
    unfinished = {Path(name).parts[0] for name in stamps.listed_files(folder / _PENDING) or {}}
    harmless = {*unfinished, _PENDING, "lost+found"}
    return all(path.name in harmless or path.name.endswith(PARTIAL_SUFFIX) for path in folder.iterdir())


def copy_own_files(folder: Path, copy: Path) -> None:
    """Into a new folder. Where the file system has hard links, this takes no room."""
    with _explaining_failure(copy), _staging(copy) as partial:
        for name in filter(lambda name: (folder / name).is_file(), [*stamps.own_names(folder), STAMP]):
            (partial / name).parent.mkdir(exist_ok=True)
            try:
                os.link((folder / name).resolve(), partial / name)
            except OSError:
                shutil.copy2(folder / name, partial / name)


def remove_own_files(folder: Path, *, are_copied: bool = False) -> None:
    """And the folder, if that empties it. Files that have changed stay, unless they `are_copied`."""
    with _explaining_failure(folder):
        for name in [*(stamps.own_names(folder) if are_copied else stamps.unchanged_names(folder)), STAMP]:
            _delete(folder, name)
    with contextlib.suppress(OSError):
        folder.rmdir()


@contextlib.contextmanager
def _explaining_failure(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TrainingError(
            f"Writing {folder} failed: {first_line(error)}\n"
            "Check the free space and the permissions, then run the same command."
        ) from error


@contextlib.contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    folder.parent.mkdir(parents=True, exist_ok=True)
    target = folder / _PENDING if folder.exists() else folder
    with contextlib.suppress(PermissionError):  # the parent of a mount point may be closed to us
        remove_partials(folder.parent, of=folder)
    remove_partials(folder, of=folder / _PENDING)
    with replacing(target) as partial:
        partial.mkdir()
        yield partial


def _move_in(folder: Path) -> None:
    """Any part of this can be done again. The old stamp says what may be deleted, so it goes last."""
    pending = folder / _PENDING
    if not pending.is_dir():
        return
    with _locked(folder):
        if (new := stamps.listed_files(pending)) is not None:
            waiting = sorted((name for name in new if (pending / name).exists()), key=_MOVED_LAST.__contains__)
            _make_room(folder, new, waiting)
            for name in [*waiting, STAMP]:
                (folder / name).parent.mkdir(exist_ok=True)
                (pending / name).replace(folder / name)
        shutil.rmtree(pending, ignore_errors=True)


def _make_room(folder: Path, new: dict[str, list], waiting: list[str]) -> None:
    unchanged = stamps.unchanged_names(folder)
    stale = set(stamps.own_names(folder) if stamps.readable_stamp(folder) else ()) - new.keys()
    if _INDEX in new:
        stale.add("model.safetensors")  # loaders would prefer it to the shards
    for name in sorted({*waiting, *stale} - unchanged):
        path = folder / name
        is_same = path.is_file() and not path.is_symlink() and stamps.describe_file(path) == new.get(name)
        if os.path.lexists(path) and not is_same:
            kept = set_aside(path, "kept")
            messages.note(f"{path} is not what jtrain wrote there, so it is kept as {kept.name}.")
    # Without an index, no program loads a mixture of old and new shards.
    for name in sorted(stale & unchanged | {_INDEX} & {*waiting}, key=lambda name: name != _INDEX):
        _delete(folder, name)


def _delete(folder: Path, name: str) -> None:
    (folder / name).unlink(missing_ok=True)
    if "/" in name:
        with contextlib.suppress(OSError):
            (folder / name).parent.rmdir()


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """A reader may come upon the files that a trainer is moving."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # not every file system has locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _undo_swap(folder: Path) -> None:
    """The first release swapped whole folders with two renames, and could be killed between them."""
    previous, partial = (folder.parent / f".{folder.name}.{state}" for state in ("previous", "partial"))
    is_ours = (previous / STAMP).is_file() or (folder.name == "assets" and previous.is_dir())
    if os.path.lexists(folder) or not is_ours:
        return
    if stamp := stamps.readable_stamp(partial):
        write_json(partial / STAMP, stamp | {"files": stamps.describe_own_files(partial)})
        shutil.move(partial, previous / _PENDING)
    previous.rename(folder)
    messages.note(f"Restored {folder}, which a crash had left as {previous.name}.")
