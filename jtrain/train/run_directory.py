"""The layout of a run on disk, and who may write there."""

import contextlib
import datetime
import fcntl
import json
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jtrain import messages
from jtrain.config.changes import changed_training
from jtrain.errors import UserError
from jtrain.files import digest, read_json_object, remove_partials, write_json
from jtrain.parallel import processes
from jtrain.trackers.log import read_events
from jtrain.train import manifest
from jtrain.train.assets import Assets
from jtrain.train.stamped_folders import recover
from jtrain.train.stamps import readable_stamp

FORMAT_VERSION = 1
_SHARING_SECONDS = 10
_TRACKERS_FILES = ("training_state.json", "heartbeat", "metrics.sqlite")


class RunDirectory:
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
        if (version := config.pop("format_version")) != FORMAT_VERSION:
            raise UserError(f"{self.path} has format version {version}, from a newer jtrain. Upgrade jtrain.")
        return config

    def write_config(self, config: dict[str, Any]) -> None:
        if unsaved := self._read_unsaved_end():  # it may refer to the config that is about to go
            write_json(self._unsaved_end, unsaved)
        write_json(self.config, {"format_version": FORMAT_VERSION, **config})

    def start_before(self, kind: str, **fields: Any) -> dict[str, Any] | None:
        """The fields of the `config` event under which the last such event was logged."""
        start = found = None
        for event in (event for event in read_events(self.log) if isinstance(event, dict)):
            if event.get("type") == "config":
                start = {name: value for name, value in event.items() if name not in ("type", "timestamp", "step")}
            elif event.get("type") == kind and all(event.get(name) == value for name, value in fields.items()):
                found = start
        return found

    def assets_in_use(self) -> set[str | None] | None:
        """The versions that checkpoints and `best/` name. None if a checkpoint's cannot be read."""
        best = readable_stamp(self.best)
        versions = {best.get("assets")} if best else set()
        for folder in self.checkpoints.glob("[0-9]*/"):
            try:
                versions.add(read_json_object(folder / manifest.NAME)["metadata"].get("assets"))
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
        """`final/` is written before the last checkpoint. If that never follows, the same config may train again."""
        with contextlib.suppress(OSError):  # no reason not to try final/
            write_json(self._unsaved_end, {"config": config, "identity": identity})

    def note_saved_end(self) -> None:
        self._unsaved_end.unlink(missing_ok=True)

    def has_unsaved_end(self, config: dict[str, Any], identity: dict[str, Any]) -> bool:
        """Whether training anew would make the model that `final/` holds."""
        if not (unsaved := self._read_unsaved_end()):
            return False
        trained = unsaved.get("identity", {})
        is_same = all(identity.get(name) == value for name, value in trained.items())
        return is_same and not changed_training(unsaved["config"], config, same_identity=bool(trained))

    def _read_unsaved_end(self) -> dict[str, Any] | None:
        with contextlib.suppress(OSError, UserError):
            if self._unsaved_end.read_bytes() == digest(config := self.read_config()).encode():  # its earlier form
                return {"config": config}
            unsaved = read_json_object(self._unsaved_end)
            return unsaved if "config" in unsaved else None
        return None

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Takes the directory for this run, whose processes must all see the same one."""
        with contextlib.ExitStack() as held:
            processes.on_primary(lambda: held.enter_context(self._lock()))
            processes.on_primary(self._recover)
            if jax.process_count() > 1:
                self._require_shared()
            yield

    def _own_paths(self) -> list[Path]:
        of_trackers = (self.path / name for name in _TRACKERS_FILES)
        return [self.config, self.log, self.checkpoints, self.assets.folder, self.final, self.best, *of_trackers]

    def _recover(self) -> None:
        """From a kill in the middle of a write."""
        for path in (*self._own_paths(), self._unsaved_end, self._date):  # an export into the run may be under way
            remove_partials(self.path, of=path)
        for folder in (self.assets.folder, self.final, self.best):
            recover(folder)
            remove_partials(folder)
            if self.holds_run():
                shutil.rmtree(self.path / f".{folder.name}.partial", ignore_errors=True)  # the first release's

    def _require_shared(self) -> None:
        probe = self.path / f".shared-{processes.on_primary(lambda: uuid.uuid4().hex)}"
        processes.on_primary(probe.touch)
        deadline = time.monotonic() + _SHARING_SECONDS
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

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        """Creates the directory and locks it. Refuses one where we would overwrite what is not ours."""
        if self.holds_run():
            self.read_config()
        elif taken := [path.name for path in self._own_paths() if path.is_file() or any(path.glob("*"))]:
            raise UserError(
                f"{self.path} has a {taken[0]}, but no config.json of a jtrain run. Choose another training.output_dir."
            )
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = (self.path / ".lock").open("a")
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path}: {error.strerror}. Choose another training.output_dir."
            ) from None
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
