"""Which folders under `checkpoints/` are checkpoints, and how to remove one without a file of the user's."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from jtrain import messages
from jtrain.files import read_json_object, remove_partials, set_aside
from jtrain.train import manifest

_STEP = re.compile(r"0|[1-9][0-9]*")
_PARTIAL = re.compile(r"\.[0-9]+\.partial")
_DELETING = ".jtrain-deleting.json"
"""The manifest's name while its files are deleted."""
# For where no manifest tells. A name that is missing here only leaves a file behind.
_ORBAX_FILE = re.compile(
    r"arrays[^/]*/(.*/)?(_CHECKPOINT_METADATA|_METADATA|_sharding|orbax\.checkpoint|commit_success\.txt"
    r"|process_[0-9]+|manifest\.ocdbt|[0-9a-f]{32})(\.__lock.*)?"
)
_MANIFEST_FILE = re.compile(r"manifest\.json|\.manifest\.json\.[0-9]+")  # the latter: as the first release wrote it


def numbered(parent: Path) -> list[int]:
    return sorted(int(path.name) for path in parent.glob("*") if _STEP.fullmatch(path.name))


def is_checkpoint(folder: Path) -> bool:
    """Whether it is one or what is left of a damaged one, and not a folder of the user's."""
    if os.path.lexists(folder / _DELETING):
        return False
    return os.path.lexists(folder / manifest.NAME) or any(map(_ORBAX_FILE.fullmatch, manifest.file_names(folder)))


def is_hollow(folder: Path) -> bool:
    """Whether it may be one of which no file has arrived, or a link to a drive that is not mounted."""
    return not folder.is_file() and not manifest.file_names(folder)


def has_links(folder: Path) -> bool:
    """Whether the user has put the checkpoint, or some of it, elsewhere."""
    real = folder.parent.resolve() / folder.name
    return any((folder / name).resolve() != real / name for name in manifest.read(folder)["files"])


def delete(folder: Path) -> None:
    """Deletes the files that the manifest lists. From the first rename on it is no checkpoint, should a kill come."""
    (folder / manifest.NAME).rename(folder / _DELETING)
    _finish_deleting(folder)


def remove_leftovers(parent: Path) -> None:
    """What a killed save or a killed deletion left."""
    for folder in sorted(parent.glob("*")):
        if _PARTIAL.fullmatch(folder.name):
            remove_partial(folder)
        elif _STEP.fullmatch(folder.name) and not folder.is_symlink() and os.path.lexists(folder / _DELETING):
            _finish_deleting(folder)


def remove_partial(folder: Path) -> None:
    if folder.is_symlink():
        return
    remove_partials(folder, of=folder / manifest.NAME)
    names = manifest.file_names(folder)
    _remove(folder, (name for name in names if _ORBAX_FILE.fullmatch(name) or _MANIFEST_FILE.fullmatch(name)))
    _remove_if_empty(folder)


def make_way(path: Path) -> None:
    if os.path.lexists(path):
        messages.note(f"{path} is in the way of a checkpoint, and is kept as {set_aside(path, 'kept')}.")


def _finish_deleting(folder: Path) -> None:
    listed = read_json_object(folder / _DELETING)["files"]
    _remove(folder, (name for name in manifest.file_names(folder) if name in listed))
    (folder / _DELETING).unlink()
    _remove_if_empty(folder)


def _remove(folder: Path, names: Iterable[str]) -> None:
    """Those files, and then Orbax's folders if they are empty."""
    for name in names:
        (folder / name).unlink(missing_ok=True)
    for path in sorted(folder.rglob("*"), reverse=True):
        if re.fullmatch(r"arrays(\.(partial_save|orbax-checkpoint-tmp).*)?", path.relative_to(folder).parts[0]):
            _remove_if_empty(path)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
