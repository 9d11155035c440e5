"""The layout of a run on disk, and who may write there."""

import contextlib
import datetime
import fcntl
import json
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from jtrain import messages
from jtrain.errors import TrainingError, UserError, first_line
from jtrain.files import digest, read_json_object, replacing_folder, write_json
from jtrain.parallel import processes

FORMAT_VERSION = 1
_STAMP = "jtrain.json"
_SHARING_SECONDS = 10


class RunDirectory:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().absolute()
        self.config = self.path / "config.json"
        self.log = self.path / "training_log.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.assets = self.path / "assets"
        """The model's config and tokenizer, as trained."""
        self.final, self.best = self.path / "final", self.path / "best"
        self._unsaved_end = self.path / ".unsaved-end"
        self._date = self.path / "template_date.json"

    def holds_run(self) -> bool:
        return self.config.is_file() and "format_version" in read_json_object(self.config)

    def require_language_model(self) -> None:
        if not self.assets.is_dir():
            raise UserError(f"{self.path} holds no language model. A tabular or custom model is in its final/ folder.")

    def read_config(self) -> dict[str, Any]:
        if not self.holds_run():
            raise UserError(f"{self.path} is not a run directory. Give the training.output_dir of a run.")
        config = read_json_object(self.config)
        if (version := config.pop("format_version")) != FORMAT_VERSION:
            raise UserError(f"{self.path} has format version {version}, from a newer jtrain. Upgrade jtrain.")
        return config

    def write_config(self, config: dict[str, Any]) -> None:
        write_json(self.config, {"format_version": FORMAT_VERSION, **config})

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

    def note_unsaved_end(self, config: dict[str, Any]) -> None:
        """`final/` is written before the last checkpoint. If that never follows, the same config may train again."""
        with contextlib.suppress(OSError):  # no reason not to try final/
            self._unsaved_end.write_text(digest(config))

    def note_saved_end(self) -> None:
        self._unsaved_end.unlink(missing_ok=True)

    def has_unsaved_end(self, config: dict[str, Any]) -> bool:
        return self._unsaved_end.is_file() and self._unsaved_end.read_text() == digest(config)

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Takes the directory for this run, whose processes must all see the same one."""
        with contextlib.ExitStack() as held:
            processes.on_primary(lambda: held.enter_context(self._lock()))
            if jax.process_count() > 1:
                self._require_shared()
            yield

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
        ours = (self.config, self.log, self.checkpoints, self.assets, self.final, self.best)
        if self.holds_run():
            self.read_config()
        elif taken := [path.name for path in ours if path.exists()]:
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


@contextlib.contextmanager
def stamped_folder(folder: Path, **facts: Any) -> Iterator[Path]:
    """Replaces `final/`, `best/` or an export, and notes inside it what it holds."""
    try:
        with replacing_folder(folder) as partial:
            yield partial
            write_json(partial / _STAMP, {"format_version": FORMAT_VERSION, **facts})
    except OSError as error:
        raise TrainingError(
            f"Writing {folder} failed: {first_line(error)}\nCheck the free space, then run the same command."
        ) from error


def read_stamp(folder: Path) -> dict[str, Any]:
    return read_json_object(folder / _STAMP) if (folder / _STAMP).is_file() else {}
