"""`jtrain.json`, which says what a folder holds and lists the files in it that jtrain wrote. The rest is the user's.

Writing `final/`, `best/`, `assets/` or an export, around whatever the user keeps there.

A folder that exists is never renamed: it may be a link, a mount point or somebody's working directory. The new files
are written inside it, and count from the moment that their subfolder gets the name `_PENDING`. Then they are moved
into place one by one. After a crash, whoever opens the folder next goes on with that.
"""

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from jtrain import messages
from jtrain.errors import TrainingError, UserError, first_line
from jtrain.files import (
    PARTIAL_SUFFIX,
    file_digest,
    input_digest,
    read_json_object,
    remember_digest,
    remove_partials,
    replacing,
    set_aside,
    write_json,
)
from jtrain.hf.safetensors import TensorFiles

FORMAT_VERSION = 1
STAMP = "jtrain.json"

_CARD = "README.md"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_BESIDE_WEIGHTS = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
_OTHER_NAMES = (
    *(_CARD, *_BESIDE_WEIGHTS, "config.json", "adapter_config.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_FIRST_CARD = re.compile(rb"---\n[^#]*---\n\n# .*\n\nTrained with jtrain\. Load this folder with \S+\n\n(\|.*\|\n)+")


def read_stamp(folder: Path) -> dict[str, Any]:
    return read_json_object(folder / STAMP) if (folder / STAMP).is_file() else {}


def readable_stamp(folder: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    try:
        return read_stamp(folder)
    except UserError:
        return {}


def describe_file(path: Path) -> list:
    """Its entry in a stamp's `files`. One that cannot be read matches none."""
    try:
        return [path.stat().st_size, input_digest(path)]
    except (OSError, UserError):
        return []


def listed_files(folder: Path) -> dict[str, list] | None:
    """None if there is no stamp, or one of the first release, which lists nothing."""
    files = readable_stamp(folder).get("files")
    if not isinstance(files, dict):
        return None
    paths = {name: PurePosixPath(name) for name in files}
    return {name: files[name] for name, path in paths.items() if not path.is_absolute() and ".." not in path.parts}


def own_names(folder: Path) -> list[str]:
    """The files that are there under a name that jtrain wrote, or without a list, under any that it uses."""
    if (listed := listed_files(folder)) is not None:
        return [name for name in listed if (folder / name).is_file()]
    paths = [path for pattern in _OTHER_NAMES for path in folder.glob(pattern)]
    paths += [path for path in folder.glob("*") if _WEIGHTS.fullmatch(path.name)]
    names = sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
    if not (stamp := readable_stamp(folder)):
        return names
    of_the_other_kind = ("model", "config.json") if "base" in stamp else ("adapter_",)  # such as the user's merge
    return [name for name in names if not name.startswith(of_the_other_kind)]


def describe_own_files(folder: Path) -> dict[str, list]:
    return {name: describe_file(folder / name) for name in own_names(folder)}


def holds_model(folder: Path) -> bool:
    """Or what is left of one."""
    return (folder / STAMP).exists() or any(map(_WEIGHTS.fullmatch, own_names(folder)))


def unchanged_names(folder: Path) -> set[str]:
    """The files that are known to be as jtrain wrote them. Only these may be deleted."""
    names = [name for name in own_names(folder) if not (folder / name).is_symlink()]
    if (listed := listed_files(folder)) is not None:
        return {name for name in names if describe_file(folder / name) == listed[name]}
    if not readable_stamp(folder):
        return set()
    written = (folder / STAMP).stat().st_mtime_ns  # after the other files

    def is_unchanged(name: str) -> bool:
        if name == _CARD:
            return bool(_FIRST_CARD.fullmatch((folder / name).read_bytes()))
        return bool(_WEIGHTS.fullmatch(name)) or (folder / name).stat().st_mtime_ns <= written

    return set(filter(is_unchanged, names))


def find_faults(folder: Path) -> dict[str, str]:
    """Each file of a model's folder that is `missing`, `damaged`, or `changed` as an edit would. Cards may change."""
    if "step" not in readable_stamp(folder):
        return {STAMP: "damaged" if (folder / STAMP).exists() else "missing"}
    listed = listed_files(folder)
    return _unlisted_faults(folder) if listed is None else listed_faults(folder, listed)


def listed_faults(folder: Path, listed: dict[str, list]) -> dict[str, str]:
    faults = {}
    for name, entry in listed.items():
        if not (folder / name).is_file():
            faults[name] = "missing"
        elif name != _CARD and describe_file(folder / name) != entry:
            faults[name] = "damaged" if _WEIGHTS.fullmatch(name) or _is_bad_json(folder / name) else "changed"
    return faults


def _unlisted_faults(folder: Path) -> dict[str, str]:
    """Without hashes, only what cannot be read is found."""
    names = own_names(folder)
    is_adapter = "base" in readable_stamp(folder)
    faults = {name: "damaged" for name in names if _is_bad_json(folder / name)}
    if is_adapter or set(_BESIDE_WEIGHTS) & set(names):  # a task's model has only weights
        needed = (*_BESIDE_WEIGHTS, "adapter_config.json" if is_adapter else "config.json")
        faults |= {name: "missing" for name in needed if name not in names}
    stem = "adapter_model" if is_adapter else "model"
    with contextlib.suppress(UserError):
        TensorFiles(folder, stem)
        return faults
    return faults | {f"{stem}.safetensors": "damaged" if any(map(_WEIGHTS.fullmatch, names)) else "missing"}


def _is_bad_json(path: Path) -> bool:
    try:
        return path.suffix == ".json" and not read_json_object(path)
    except UserError:
        return True


def is_broken(faults: dict[str, str]) -> bool:
    return any(fault != "changed" and name != _CARD for name, fault in faults.items())


def in_words(faults: dict[str, str]) -> str:
    return ", ".join(f"{name} is {fault}" for name, fault in faults.items())


def warn_of_changes(folder: Path) -> None:
    """For a folder that is about to be read, whoever wrote it."""
    faults = listed_faults(folder, listed_files(folder) or {})
    faults.pop(_CARD, None)
    if faults:
        messages.warn(f"{folder} is not as jtrain wrote it: {in_words(faults)}.")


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
    unfinished = {Path(name).parts[0] for name in listed_files(folder / _PENDING) or {}}
    harmless = {*unfinished, _PENDING, "lost+found"}
    return all(path.name in harmless or path.name.endswith(PARTIAL_SUFFIX) for path in folder.iterdir())


def copy_own_files(folder: Path, copy: Path) -> None:
    """Into a new folder. Where the file system has hard links, this takes no room."""
    with _explaining_failure(copy), _staging(copy) as partial:
        for name in filter(lambda name: (folder / name).is_file(), [*own_names(folder), STAMP]):
            (partial / name).parent.mkdir(exist_ok=True)
            try:
                os.link((folder / name).resolve(), partial / name)
            except OSError:
                shutil.copy2(folder / name, partial / name)


def remove_own_files(folder: Path, *, are_copied: bool = False) -> None:
    """And the folder, if that empties it. Files that have changed stay, unless they `are_copied`."""
    with _explaining_failure(folder):
        for name in [*(own_names(folder) if are_copied else unchanged_names(folder)), STAMP]:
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
        if (new := listed_files(pending)) is not None:
            waiting = sorted((name for name in new if (pending / name).exists()), key=_MOVED_LAST.__contains__)
            _make_room(folder, new, waiting)
            for name in [*waiting, STAMP]:
                (folder / name).parent.mkdir(exist_ok=True)
                (pending / name).replace(folder / name)
        shutil.rmtree(pending, ignore_errors=True)


def _make_room(folder: Path, new: dict[str, list], waiting: list[str]) -> None:
    unchanged = unchanged_names(folder)
    stale = set(own_names(folder) if readable_stamp(folder) else ()) - new.keys()
    if _INDEX in new:
        stale.add("model.safetensors")  # loaders would prefer it to the shards
    for name in sorted({*waiting, *stale} - unchanged):
        path = folder / name
        is_same = path.is_file() and not path.is_symlink() and describe_file(path) == new.get(name)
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
    if stamp := readable_stamp(partial):
        write_json(partial / STAMP, stamp | {"files": describe_own_files(partial)})
        shutil.move(partial, previous / _PENDING)
    previous.rename(folder)
    messages.note(f"Restored {folder}, which a crash had left as {previous.name}.")
