"""The run directory: the paths in it, its config and assets, and the lock that admits one trainer at a time."""

import contextlib
import datetime
import fcntl
import json
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import jax

from jtrain import messages
from jtrain.errors import UserError
from jtrain.events import read_events
from jtrain.files import digest, read_json_object, remove_partials, write_json
from jtrain.parallel import processes
from jtrain.run import checkpoint_files, model_folders
from jtrain.run.model_folders import MANIFEST, manifest_or_empty, own_names, recover
from jtrain.run.resume import changed_training

FORMAT_VERSION = 1

_SHARED_STORAGE_SECONDS = 10
_TRACKER_FILES = ("training_state.json", "heartbeat", "metrics.sqlite")
_ELSEWHERE = "Choose another training.output_dir."
_UNVERSIONED = "first"
"""Stands for the version of the assets that the first release wrote, which name none."""


class RunDirectory:
    """The folder that `training.output_dir` names. Making this object touches nothing on disk."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.json"
        self.log = self.path / "training_log.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.assets = Assets(self.path / "assets")
        self.final, self.best = self.path / "final", self.path / "best"
        self._unsaved_end = self.path / ".unsaved-end"
        self._date = self.path / "template_date.json"

    def holds_run(self) -> bool:
        return self.config.is_file() and "format_version" in read_json_object(self.config)

    def read_config(self) -> dict[str, Any]:
        if not self.holds_run():
            raise UserError(f"{self.path} is not a run directory. Give the training.output_dir of a run.")
        config = read_json_object(self.config)
        if not checkpoint_files.is_known_version(config.pop("format_version"), FORMAT_VERSION, self.path):
            raise UserError(f"{self.config} is damaged: its format_version is not a version. Mend or restore it.")
        return config

    def write_config(self, config: dict[str, Any]) -> None:
        unsaved = self._read_unsaved_end()
        if unsaved:  # it may refer to the config that is about to go
            write_json(self._unsaved_end, unsaved)
        write_json(self.config, {"format_version": FORMAT_VERSION, **config})

    def config_event_before(self, kind: str, **fields: Any) -> dict[str, Any] | None:
        """The fields of the log's `config` event that precedes the last event of this kind with these fields."""
        start = found = None
        for event in (event for event in read_events(self.log) if isinstance(event, dict)):
            if event.get("type") == "config":
                start = {name: value for name, value in event.items() if name not in ("type", "timestamp", "step")}
            elif event.get("type") == kind and all(event.get(name) == value for name, value in fields.items()):
                found = start
        return found

    def assets_in_use(self) -> set[str | None] | None:
        """The versions of the assets that checkpoints and `best/` name. None if a checkpoint's cannot be read."""
        best = manifest_or_empty(self.best)
        versions = {best.get("assets")} if best else set()
        for folder in self.checkpoints.glob("[0-9]*/"):
            try:
                versions.add(read_json_object(folder / checkpoint_files.NAME)["metadata"].get("assets"))
            except (UserError, KeyError, AttributeError):
                return None
        return versions

    def date(self) -> datetime.date:
        """The day on which the run began, or else today. Some chat templates write it into every record."""
        if self._date.is_file():
            try:
                return datetime.date.fromisoformat(str(read_json_object(self._date).get("date")))
            except ValueError:
                raise UserError(f'{self._date} must hold the first day of the run: {{"date": "YYYY-MM-DD"}}.') from None
        # A run without the file has its first day in the log.
        with contextlib.suppress(OSError, KeyError, TypeError, ValueError), self.log.open(encoding="utf-8") as log:
            return datetime.date.fromtimestamp(json.loads(log.readline())["timestamp"] / 1000)
        return datetime.date.today()

    def write_date(self, date: datetime.date) -> None:
        write_json(self._date, {"date": date.isoformat()})

    def note_unsaved_end(self, config: dict[str, Any], identity: dict[str, Any]) -> None:
        """Records what trained `final/`, so that the same config may train again if the last checkpoint fails."""
        with contextlib.suppress(OSError):  # final/ is still worth trying
            write_json(self._unsaved_end, {"config": config, "identity": identity})

    def note_saved_end(self) -> None:
        self._unsaved_end.unlink(missing_ok=True)

    def has_unsaved_end(self, config: dict[str, Any], identity: dict[str, Any]) -> bool:
        """Whether `final/` got no checkpoint, and training anew with this config would make the same model."""
        unsaved = self._read_unsaved_end()
        if not unsaved:
            return False
        trained = unsaved.get("identity", {})
        is_same = all(identity.get(name) == value for name, value in trained.items())
        return is_same and not changed_training(unsaved["config"], config, same_identity=bool(trained))

    def _read_unsaved_end(self) -> dict[str, Any] | None:
        with contextlib.suppress(OSError, UserError):
            stored, config = self._unsaved_end.read_bytes(), self.read_config()
            if stored == digest(config).encode():  # an earlier jtrain stored only the config's hash
                return {"config": config}
            unsaved = read_json_object(self._unsaved_end)
            return unsaved if "config" in unsaved else None
        return None

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Locks the directory for this run, whose processes must all see the same one."""
        with contextlib.ExitStack() as held:
            processes.on_primary(lambda: held.enter_context(self._lock()))
            processes.on_primary(self._recover)
            if jax.process_count() > 1:
                self._require_shared()
            yield

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """Creates the directory and locks it. Refuses one where a run would overwrite another program's files."""
        if self.holds_run():
            self.read_config()  # refuses an unknown format
        else:
            for path in self._own_paths():
                if path.is_file() or any(path.glob("*")):
                    raise UserError(f"{self.path} has a {path.name}, but no config.json of a jtrain run. {_ELSEWHERE}")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. {_ELSEWHERE}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UserError(
                    f"Another trainer is using {self.path}. Stop or close it, or choose another training.output_dir."
                ) from None
            except OSError:
                messages.warn(f"{self.path} cannot be locked, so nothing stops a second trainer from using it.")
            yield

    def _own_paths(self) -> list[Path]:
        of_trackers = (self.path / name for name in _TRACKER_FILES)
        return [self.config, self.log, self.checkpoints, self.assets.folder, self.final, self.best, *of_trackers]

    def _recover(self) -> None:
        """Completes or removes the writes that a kill has cut short."""
        for path in (*self._own_paths(), self._unsaved_end, self._date):  # an export into the run may be under way
            remove_partials(self.path, of=path)
        for folder in (self.assets.folder, self.final, self.best):
            recover(folder)
            remove_partials(folder)
            if self.holds_run():
                shutil.rmtree(self.path / f".{folder.name}.partial", ignore_errors=True)  # the first release's

    def _require_shared(self) -> None:
        """Refuses a directory in which some process does not see a file that the first one has made."""
        probe = self.path / f".shared-{processes.on_primary(lambda: uuid.uuid4().hex)}"
        processes.on_primary(probe.touch)
        deadline = time.monotonic() + _SHARED_STORAGE_SECONDS
        while not probe.exists() and time.monotonic() < deadline:
            time.sleep(0.2)
            with contextlib.suppress(OSError):
                next(self.path.iterdir(), None)  # makes a network file system forget that it was missing
        seen = processes.gather(probe.exists())
        processes.on_primary(probe.unlink)
        if not all(seen):
            raise UserError(
                f"The storage is not shared: process {seen.index(False)} does not see what process 0 writes to "
                "training.output_dir. Put it on a file system that all hosts mount."
            )


class Assets:
    """`assets/` has the latest start's model config and tokenizer, and `assets.earlier/` those of older weights.

    Their version is a hash of the files. Each checkpoint, and `best/`, names the version that it was trained with.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self._earlier = folder, folder.with_name(f"{folder.name}.earlier")

    def find(self, version: str | None) -> Path:
        """The folder that has this version, or else the latest, with a warning."""
        recover(self.folder)
        version = version or _UNVERSIONED
        is_latest = version in (_version_of(self.folder), self._recorded_version())
        found = self.folder if is_latest or not (self._earlier / version).is_dir() else self._earlier / version
        if not own_names(found):
            raise UserError(
                f"{found} has lost the model's tokenizer and config. Restore it, or run the run's training command."
            )
        if found == self.folder and not is_latest:
            messages.warn(f"The tokenizer and config of these weights are gone. Using those in {found} instead.")
        return found

    def base(self) -> str | None:
        """The fingerprint of the latest start's base model."""
        return manifest_or_empty(self.folder).get("base")

    def are_intact(self) -> bool:
        if model_folders.listed_files(self.folder) is not None:
            return not model_folders.listed_faults(self.folder)
        return bool(own_names(self.folder)) and not (self.folder / MANIFEST).exists()

    def update(self, write: Callable[[Path], None], base: str | None, in_use: Collection[str | None] | None) -> str:
        """Has `write` make the files, and returns their version. Others are kept if `in_use`, or if that is None."""
        needed = None if in_use is None else {version or _UNVERSIONED for version in in_use}
        with tempfile.TemporaryDirectory() as scratch:
            write(Path(scratch))
            version = _version_of(Path(scratch))
            if (self._recorded_version(), self.base()) != (version, base) or not self.are_intact():
                self._keep_latest(version, needed)
                with model_folders.writing_folder(self.folder, version=version, base=base) as folder:
                    shutil.copytree(scratch, folder, dirs_exist_ok=True)
        for folder in self._earlier.glob("*"):
            is_unused = needed is not None and folder.name not in needed
            if is_unused and manifest_or_empty(folder).get("version") == folder.name:
                model_folders.remove_own_files(folder)
        return version

    def _keep_latest(self, new: str, needed: set[str] | None) -> None:
        if not own_names(self.folder):
            return
        if not (self.folder / MANIFEST).exists():  # the first release wrote none, and the files are its own
            write_json(self.folder / MANIFEST, {"format_version": model_folders.FORMAT_VERSION})
        for version in {_version_of(self.folder), self._recorded_version()} - {new}:
            if (needed is None or version in needed) and not (self._earlier / version).exists():
                model_folders.copy_own_files(self.folder, self._earlier / version)

    def _recorded_version(self) -> str:
        return str(manifest_or_empty(self.folder).get("version", _UNVERSIONED))


def _version_of(folder: Path) -> str:
    return digest(model_folders.describe_own_files(folder))[:12]
