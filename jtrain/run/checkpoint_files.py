"""The files of checkpoints: verifying them against their manifest, and choosing and deleting old ones.

A manifest has each file's size and SHA-256. Only the files that it lists are deleted, so the user's own stay.
"""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from jtrain import messages
from jtrain.config.schema import TrainingSettings
from jtrain.errors import UserError, first_line
from jtrain.files import digest, file_digest, read_json_object, remove_partials, set_aside

FORMAT_VERSION = 1
NAME = "manifest.json"

_HASHING_THREADS = 8
_STEP = re.compile(r"0|[1-9][0-9]*")
_PARTIAL = re.compile(r"\.[0-9]+\.partial")
_DELETING = ".jtrain-deleting.json"
"""The manifest's name while its files are deleted."""
# Orbax's files, for a folder that has no manifest. A name that is missing here only leaves a file behind.
_ORBAX_FILE = re.compile(
    r"arrays[^/]*/(.*/)?(_CHECKPOINT_METADATA|_METADATA|_sharding|orbax\.checkpoint|commit_success\.txt"
    r"|process_[0-9]+|manifest\.ocdbt|[0-9a-f]{32})(\.__lock.*)?"
)
_MANIFEST_FILE = re.compile(r"manifest\.json|\.manifest\.json\.[0-9]+")  # the latter: as the first release wrote it

_Files = dict[str, list]
"""The size and the hash of each file, by its path inside the folder."""
_MetadataByStep = Mapping[int, Mapping[str, Any]]


class Damaged(Exception):
    """A checkpoint is not as it was written. The message says how."""


def is_known_version(version: Any, newest: int, folder: Path) -> bool:
    """Whether a stored format version is one from 1 to `newest`. A later one raises, since it is not damage."""
    if type(version) is int and version > newest:
        raise UserError(f"{folder} has format version {version}, from a newer jtrain. Upgrade jtrain.")
    return type(version) is int and version >= 1


def file_names(folder: Path) -> list[str]:
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def hash_files(folder: Path, names: Iterable[str]) -> _Files:
    def entry(name: str) -> tuple[str, list]:
        return name, [(folder / name).stat().st_size, file_digest(folder / name)]

    with ThreadPoolExecutor(_HASHING_THREADS, "hashing") as threads:
        return dict(threads.map(entry, names))


def contents(metadata: dict[str, Any], files: _Files) -> dict[str, Any]:
    """What a new manifest holds."""
    return {"format_version": FORMAT_VERSION, "metadata": metadata, "files": files, "digest": digest(metadata, files)}


def read(folder: Path) -> dict[str, Any]:
    """The manifest, if it is itself intact."""
    try:
        manifest = read_json_object(folder / NAME)
    except UserError:
        raise Damaged(f"{NAME} is missing or unreadable") from None
    if not is_known_version(manifest.get("format_version"), FORMAT_VERSION, folder):
        raise Damaged(f"the format_version in {NAME} is not a version")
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


def numbered_steps(parent: Path) -> list[int]:
    return sorted(int(path.name) for path in parent.glob("*") if _STEP.fullmatch(path.name))


def is_checkpoint(folder: Path) -> bool:
    """Whether the folder is a checkpoint, perhaps a damaged one, and not the user's own."""
    if os.path.lexists(folder / _DELETING):
        return False
    return os.path.lexists(folder / NAME) or any(map(_ORBAX_FILE.fullmatch, file_names(folder)))


def has_no_files(folder: Path) -> bool:
    """Whether it may be a checkpoint of which no file has arrived, or a link to a drive that is not mounted."""
    return not folder.is_file() and not file_names(folder)


def has_links(folder: Path) -> bool:
    """Whether the user has put the checkpoint, or some of it, elsewhere."""
    real = folder.parent.resolve() / folder.name
    return any((folder / name).resolve() != real / name for name in read(folder)["files"])


def delete(folder: Path) -> None:
    """Deletes the files that the manifest lists. That is renamed first, so a kill leaves no half of a checkpoint."""
    (folder / NAME).rename(folder / _DELETING)
    _finish_deleting(folder)


def remove_leftovers(parent: Path) -> None:
    """Removes what a killed save or a killed deletion left."""
    for folder in sorted(parent.glob("*")):
        if _PARTIAL.fullmatch(folder.name):
            remove_partial(folder)
        elif _STEP.fullmatch(folder.name) and not folder.is_symlink() and os.path.lexists(folder / _DELETING):
            _finish_deleting(folder)


def remove_partial(folder: Path) -> None:
    if folder.is_symlink():
        return
    remove_partials(folder, of=folder / NAME)
    names = file_names(folder)
    _remove(folder, (name for name in names if _ORBAX_FILE.fullmatch(name) or _MANIFEST_FILE.fullmatch(name)))
    remove_if_empty(folder)


def move_out_of_the_way(path: Path) -> None:
    if os.path.lexists(path):
        messages.note(f"{path} is in the way of a checkpoint, and is kept as {set_aside(path, 'kept')}.")


def remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


class Retention(NamedTuple):
    """Keeps the `newest` checkpoints (0: all), and those at multiples of `interval`."""

    newest: int
    interval: int

    def keeps(self, step: int, newer: int) -> bool:
        return not self.newest or newer < self.newest or bool(self.interval and step % self.interval == 0)

    def when_saved(self, metadata: Mapping[str, Any]) -> "Retention":
        """What still holds of the settings under which a checkpoint was saved."""
        training = metadata.get("config", {}).get("training", {})
        newest = training.get("max_checkpoints", self.newest)
        # A lower number is a request for space, unless it is the default: then a flag may have been forgotten.
        if newest and self.newest != TrainingSettings().max_checkpoints:
            newest = self.newest
        return Retention(newest, training.get("keep_interval", 0))


def choose_to_delete(
    saved: _MetadataByStep, retention: Retention, is_intact: Callable[[int], bool]
) -> tuple[list[int], list[int]]:
    """The steps to delete, and those that are kept only by the settings under which they were saved.

    A damaged checkpoint is neither deleted nor the reason why another is. `is_intact` may read all of one.
    """
    steps = sorted(saved, reverse=True)
    if all(retention.keeps(step, newer) for newer, step in enumerate(steps)):
        return [], []
    best, newer = _best_steps(saved, is_intact), 0
    to_delete, kept_as_saved = [], []
    for step in steps:
        if step in best or retention.keeps(step, newer):
            if newer >= retention.newest or is_intact(step):
                newer += 1
        elif retention.when_saved(saved[step]).keeps(step, newer):
            kept_as_saved.append(step)
            newer += 1
        elif is_intact(step):
            to_delete.append(step)
    return to_delete, kept_as_saved


def _best_steps(saved: _MetadataByStep, is_intact: Callable[[int], bool]) -> set[int]:
    """The best step on each validation set and by each criterion, since different ones cannot be compared."""
    best: dict[str, int] = {}
    costs = {step: cost_of(saved[step]) for step in saved}
    for _, step in sorted((cost, step) for step, cost in costs.items() if cost is not None):
        measure = digest(saved[step].get("progress", {}).get("val_data"), saved[step].get("criterion"))
        if measure not in best and is_intact(step):
            best[measure] = step
    return set(best.values())


def cost_of(facts: Mapping[str, Any]) -> float | None:
    """How good a checkpoint or `best/` is, by its metadata or its manifest. Lower is better."""
    return facts.get("cost" if "criterion" in facts else "val_loss")


def _finish_deleting(folder: Path) -> None:
    listed = read_json_object(folder / _DELETING)["files"]
    _remove(folder, (name for name in file_names(folder) if name in listed))
    (folder / _DELETING).unlink()
    remove_if_empty(folder)


def _remove(folder: Path, names: Iterable[str]) -> None:
    """Removes those files, and then Orbax's folders if they are empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    for path in sorted(folder.rglob("*"), reverse=True):
        if re.fullmatch(r"arrays(\.(partial_save|orbax-checkpoint-tmp).*)?", path.relative_to(folder).parts[0]):
            remove_if_empty(path)
