"""`assets/`: the model's config and tokenizer as the latest start had them, and those that older weights still need."""

import shutil
import tempfile
from collections.abc import Callable, Collection
from pathlib import Path

from jtrain import messages
from jtrain.errors import UserError
from jtrain.files import digest, write_json
from jtrain.train import stamps
from jtrain.train.stamped_folders import copy_own_files, recover, remove_own_files, stamped_folder

_FIRST = "first"
"""Stands for the version of what the first release wrote, which names none."""


class Assets:
    """A version is a hash of the files. Each checkpoint, and `best/`, names the one that it was trained with."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._earlier = folder, folder.with_name(f"{folder.name}.earlier")

    def find(self, version: str | None) -> Path:
        """The folder that has this version."""
        recover(self.folder)
        version = version or _FIRST
        is_latest = version in (_version_of(self.folder), self._stamped_version())
        found = self.folder if is_latest or not (self._earlier / version).is_dir() else self._earlier / version
        if not stamps.own_names(found):
            raise UserError(
                f"{found} has lost the model's tokenizer and config. Restore it, or run the run's training command."
            )
        if found == self.folder and not is_latest:
            messages.warn(f"The tokenizer and config of these weights are gone. Using those in {found} instead.")
        return found

    def base(self) -> str | None:
        """The fingerprint of the latest start's base model."""
        return stamps.readable_stamp(self.folder).get("base")

    def are_intact(self) -> bool:
        if (listed := stamps.listed_files(self.folder)) is not None:
            return not stamps.listed_faults(self.folder, listed)
        return bool(stamps.own_names(self.folder)) and not (self.folder / stamps.STAMP).exists()

    def update(self, write: Callable[[Path], None], base: str | None, in_use: Collection[str | None] | None) -> str:
        """Has `write` make the files, and returns their version. Others are kept if `in_use`, or if that is unknown."""
        needed = None if in_use is None else {version or _FIRST for version in in_use}
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch))
            version = _version_of(Path(scratch))
            if (self._stamped_version(), self.base()) != (version, base) or not self.are_intact():
                self._keep_latest(version, needed)
                with stamped_folder(self.folder, version=version, base=base) as folder:
                    shutil.copytree(scratch, folder, dirs_exist_ok=True)
        for folder in self._earlier.glob("*") if needed is not None else ():
            if folder.name not in (needed or ()) and stamps.readable_stamp(folder).get("version") == folder.name:
                remove_own_files(folder)
        return version

    def _keep_latest(self, new: str, needed: set[str] | None) -> None:
        if not stamps.own_names(self.folder):
            return
        if not (self.folder / stamps.STAMP).exists():  # the first release wrote none, and the files are its own
            write_json(self.folder / stamps.STAMP, {"format_version": stamps.FORMAT_VERSION})
        for version in {_version_of(self.folder), self._stamped_version()} - {new}:
            if (needed is None or version in needed) and not (self._earlier / version).exists():
                copy_own_files(self.folder, self._earlier / version)

    def _stamped_version(self) -> str:
        return str(stamps.readable_stamp(self.folder).get("version", _FIRST))


def _version_of(folder: Path) -> str:
    return digest(stamps.describe_own_files(folder))[:12]
