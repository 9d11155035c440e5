"""Model folders (`final/`, `best/`, `assets/` or an export): writing and checking them around the user's own files.

A folder's manifest, `jtrain.json`, says what it holds and lists the files that jtrain wrote. The rest is the user's.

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

from jtrain import files, messages
from jtrain.errors import TrainingError, UserError, first_line
from jtrain.hf.safetensors import TensorFiles
from jtrain.run.checkpoint_files import file_names, remove_if_empty

FORMAT_VERSION = 1
MANIFEST = "jtrain.json"

_PENDING = ".jtrain-pending"
_INDEX = "model.safetensors.index.json"
_MOVED_LAST = ("config.json", "adapter_config.json", _INDEX)
"""Other programs take a folder for a model by these."""
_MODEL_CARD = "README.md"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_BESIDE_WEIGHTS = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
_OTHER_NAMES = (
    *(_MODEL_CARD, *_BESIDE_WEIGHTS, "config.json", "adapter_config.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_FIRST_CARD = re.compile(rb"---\n[^#]*---\n\n# .*\n\nTrained with jtrain\. Load this folder with \S+\n\n(\|.*\|\n)+")
"""The model card as the first release wrote it."""


@contextlib.contextmanager
def writing_folder(folder: Path, **facts: Any) -> Iterator[Path]:
    """Yields an empty folder. If the block succeeds, its files take the place of those that jtrain wrote before."""
    with _explaining_failure(folder):
        place = folder.resolve()
        _move_in(place)
        with _staging(place) as partial:
            yield partial
            paths = {name: partial / name for name in file_names(partial)}
            written = {name: (path.stat().st_size, files.file_digest(path)) for name, path in paths.items()}
            files.write_json(partial / MANIFEST, {"format_version": FORMAT_VERSION, **facts, "files": written})
        _move_in(place)
        for name, (_, sha256) in written.items():
            files.remember_digest(place / name, sha256)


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


def read_manifest(folder: Path) -> dict[str, Any]:
    return files.read_json_object(folder / MANIFEST) if (folder / MANIFEST).is_file() else {}


def manifest_or_empty(folder: Path) -> dict[str, Any]:
    """The manifest, which is empty if it is missing or damaged."""
    try:
        return read_manifest(folder)
    except UserError:
        return {}


def describe_file(path: Path) -> list:
    """A file's size and hash, as a manifest lists them. Empty if it cannot be read, so that it matches no entry."""
    try:
        return [path.stat().st_size, files.input_digest(path)]
    except (OSError, UserError):
        return []


def listed_files(folder: Path) -> dict[str, list] | None:
    """The manifest's files. None if there is no manifest, or one of the first release, which lists nothing."""
    listed = manifest_or_empty(folder).get("files")
    if not isinstance(listed, dict):
        return None
    paths = {name: PurePosixPath(name) for name in listed}
    return {name: listed[name] for name, path in paths.items() if not path.is_absolute() and ".." not in path.parts}


def own_names(folder: Path) -> list[str]:
    """The files that are there under a name that jtrain wrote, or without a list, under any that it uses."""
    listed = listed_files(folder)
    if listed is not None:
        return [name for name in listed if (folder / name).is_file()]
    paths = [path for pattern in _OTHER_NAMES for path in folder.glob(pattern)]
    paths += [path for path in folder.glob("*") if _WEIGHTS.fullmatch(path.name)]
    names = sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
    manifest = manifest_or_empty(folder)
    of_the_other_kind = ("model", "config.json") if "base" in manifest else ("adapter_",)  # such as the user's merge
    return [name for name in names if not (manifest and name.startswith(of_the_other_kind))]


def describe_own_files(folder: Path) -> dict[str, list]:
    return {name: describe_file(folder / name) for name in own_names(folder)}


def holds_model(folder: Path) -> bool:
    """Whether the folder holds a model, or what is left of one."""
    return (folder / MANIFEST).exists() or any(map(_WEIGHTS.fullmatch, own_names(folder)))


def find_faults(folder: Path) -> dict[str, str]:
    """Each file that is `missing`, `damaged`, or `changed` as by an edit. The model card is free to change."""
    if "step" not in manifest_or_empty(folder):
        return {MANIFEST: "damaged" if (folder / MANIFEST).exists() else "missing"}
    return _unlisted_faults(folder) if listed_files(folder) is None else listed_faults(folder)


def listed_faults(folder: Path) -> dict[str, str]:
    faults = {}
    for name, entry in (listed_files(folder) or {}).items():
        if not (folder / name).is_file():
            faults[name] = "missing"
        elif name != _MODEL_CARD and describe_file(folder / name) != entry:
            faults[name] = "damaged" if _WEIGHTS.fullmatch(name) or _is_bad_json(folder / name) else "changed"
    return faults


def is_broken(faults: dict[str, str]) -> bool:
    return any(fault != "changed" and name != _MODEL_CARD for name, fault in faults.items())


def describe_faults(faults: dict[str, str]) -> str:
    return ", ".join(f"{name} is {fault}" for name, fault in faults.items())


def warn_of_changes(folder: Path) -> None:
    """Warns if a folder that is about to be read differs from its manifest, if it has one."""
    faults = listed_faults(folder)
    faults.pop(_MODEL_CARD, None)
    if faults:
        messages.warn(f"{folder} is not as jtrain wrote it: {describe_faults(faults)}.")


def is_vacant(folder: Path) -> bool:
    """Whether it is missing or empty, but for what an unfinished write left, and a new file system's `lost+found`."""
    if not folder.is_dir():
        return not folder.exists()
    unfinished = {Path(name).parts[0] for name in listed_files(folder / _PENDING) or {}}
    harmless = {*unfinished, _PENDING, "lost+found"}
    return all(path.name in harmless or path.name.endswith(files.PARTIAL_SUFFIX) for path in folder.iterdir())


def copy_own_files(folder: Path, copy: Path) -> None:
    """Copies jtrain's files into a new folder. Where the file system has hard links, this takes no room."""
    with _explaining_failure(copy), _staging(copy) as partial:
        for name in filter(lambda name: (folder / name).is_file(), [*own_names(folder), MANIFEST]):
            (partial / name).parent.mkdir(exist_ok=True)
            try:
                os.link((folder / name).resolve(), partial / name)
            except OSError:
                shutil.copy2(folder / name, partial / name)


def remove_own_files(folder: Path, *, are_copied: bool = False) -> None:
    """Removes jtrain's files, and the folder if that empties it. Changed files stay, unless they `are_copied`."""
    with _explaining_failure(folder):
        for name in [*(own_names(folder) if are_copied else _unchanged_names(folder)), MANIFEST]:
            _delete(folder, name)
    remove_if_empty(folder)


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
        files.remove_partials(folder.parent, of=folder)
    files.remove_partials(folder, of=folder / _PENDING)
    with files.replacing(target) as partial:
        partial.mkdir()
        yield partial


def _move_in(folder: Path) -> None:
    """Moves pending files into place, and can be repeated. The old manifest says what to delete, so it goes last."""
    pending = folder / _PENDING
    if not pending.is_dir():
        return
    with _locked(folder):
        new = listed_files(pending)
        if new is not None:
            waiting = sorted((name for name in new if (pending / name).exists()), key=lambda name: name in _MOVED_LAST)
            _make_room(folder, new, waiting)
            for name in [*waiting, MANIFEST]:
                (folder / name).parent.mkdir(exist_ok=True)
                (pending / name).replace(folder / name)
        shutil.rmtree(pending, ignore_errors=True)


def _make_room(folder: Path, new: dict[str, list], waiting: list[str]) -> None:
    """Deletes jtrain's old files that have no successor, and renames the user's that are in the way."""
    unchanged = _unchanged_names(folder)
    stale = set(own_names(folder) if manifest_or_empty(folder) else ()) - new.keys()
    if _INDEX in new:
        stale.add("model.safetensors")  # loaders would prefer it to the shards
    for name in sorted({*waiting, *stale} - unchanged):
        path = folder / name
        is_same = path.is_file() and not path.is_symlink() and describe_file(path) == new.get(name)
        if os.path.lexists(path) and not is_same:
            kept = files.set_aside(path, "kept")
            messages.note(f"{path} is not what jtrain wrote there, so it is kept as {kept.name}.")
    # Without an index, no program loads a mixture of old and new shards.
    for name in sorted((stale & unchanged) | ({_INDEX} & {*waiting}), key=lambda name: name != _INDEX):
        _delete(folder, name)


def _delete(folder: Path, name: str) -> None:
    (folder / name).unlink(missing_ok=True)
    if "/" in name:
        remove_if_empty((folder / name).parent)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locks the folder, since a reader may come upon the files that a trainer is moving."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # not every file system has locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _undo_swap(folder: Path) -> None:
    """Restores a folder that the first release, which swapped folders with two renames, left between the two."""
    previous, partial = (folder.parent / f".{folder.name}.{state}" for state in ("previous", "partial"))
    is_ours = (previous / MANIFEST).is_file() or (folder.name == "assets" and previous.is_dir())
    if os.path.lexists(folder) or not is_ours:
        return
    manifest = manifest_or_empty(partial)
    if manifest:
        files.write_json(partial / MANIFEST, manifest | {"files": describe_own_files(partial)})
        shutil.move(partial, previous / _PENDING)
    previous.rename(folder)
    messages.note(f"Restored {folder}, which a crash had left as {previous.name}.")


def _unchanged_names(folder: Path) -> set[str]:
    """The files that are known to be as jtrain wrote them. Only these may be deleted."""
    names = [name for name in own_names(folder) if not (folder / name).is_symlink()]
    listed = listed_files(folder)
    if listed is not None:
        return {name for name in names if describe_file(folder / name) == listed[name]}
    if not manifest_or_empty(folder):
        return set()
    written = (folder / MANIFEST).stat().st_mtime_ns  # after the other files

    def is_unchanged(name: str) -> bool:
        if name == _MODEL_CARD:
            return bool(_FIRST_CARD.fullmatch((folder / name).read_bytes()))
        return bool(_WEIGHTS.fullmatch(name)) or (folder / name).stat().st_mtime_ns <= written

    return set(filter(is_unchanged, names))


def _unlisted_faults(folder: Path) -> dict[str, str]:
    """The faults of a folder whose manifest has no hashes: only what is missing or cannot be read is found."""
    names = own_names(folder)
    is_adapter = "base" in manifest_or_empty(folder)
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
        return path.suffix == ".json" and not files.read_json_object(path)
    except UserError:
        return True
