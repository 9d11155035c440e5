"""A run's checkpoints: saving them, finding an intact one, and deleting old ones.

A checkpoint is written under a hidden name and renamed when whole, so `checkpoints/STEP` is never half written. It
may still lose files later, as on a drive that uploads lazily; the manifest's sizes and hashes find that.
Only files that a manifest lists are ever deleted from a checkpoint, and only once it has been found intact.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jtrain import messages
from jtrain.errors import TrainingError, UserError, first_line
from jtrain.files import set_aside, to_json, write_json
from jtrain.parallel import processes
from jtrain.run import arrays as array_files
from jtrain.run import arrays as orbax_paths
from jtrain.run import checkpoint_files

_ARRAYS = "arrays"


class Checkpoint(NamedTuple):
    folder: Path
    metadata: dict[str, Any]

    @property
    def rounds_to_nearest(self) -> bool:
        """Whether its run computed with the nearest 16-bit value of each weight, as the first release did."""
        return "rounding" not in self.metadata

    def restore(self, wanted: Any, *, alone: bool = False) -> Any:
        """A tree like `wanted`, whose leaves give shapes and shardings. It may be a part of what was saved."""
        try:
            with _reading(self.folder, checkpoint_files.read(self.folder)["files"]) as path:
                return array_files.read(path, wanted, alone=alone)
        except checkpoint_files.Damaged as damage:
            raise UserError(
                f"The checkpoint {self.folder} cannot be loaded: {damage}. Restore it from a copy, or move it out of "
                f"{self.folder.parent} to use the one before."
            ) from damage


class Checkpoints:
    def __init__(self, folder: Path, keep: int = 0, keep_interval: int = 0) -> None:
        """Keeps the newest `keep` (0: all), the best, and those at multiples of `keep_interval`."""
        self.folder, self._retention = folder.absolute(), checkpoint_files.Retention(keep, keep_interval)
        orbax_paths.require_reachable(self.folder)
        self._damaged: list[Path] = []
        self._writing: tuple[int, Future[None]] | None = None
        self._pruner = ThreadPoolExecutor(1, "pruning")
        self._pruning: Future[None] | None = None
        self._checked: dict[int, tuple[list, bool]] = {}
        """How the files stood when a checkpoint was last checked, and whether it was intact."""
        self._has_read_back = self._has_named_kept = False

    def steps(self) -> list[int]:
        numbered = checkpoint_files.numbered(self.folder)
        return [step for step in numbered if checkpoint_files.is_checkpoint(self._path(step))]

    def newest(self) -> Checkpoint | None:
        """The newest that is intact. Nothing on disk is changed."""

        def find() -> tuple[int, dict[str, Any]] | None:
            found = self._find_intact((steps := self.steps())[::-1])
            for step in checkpoint_files.numbered(self.folder):
                if step not in steps and (not found or step > found[0]):
                    messages.warn(f"{self._path(step)} holds no checkpoint.")
                    if not found and checkpoint_files.is_hollow(self._path(step)):
                        raise self._all_damaged()
            return found

        return self._shared(find)

    def rewind(self, before: int, not_before: int) -> Checkpoint | None:
        """The newest intact one before that step, or else the oldest. Those after it are deleted, or set aside."""

        def choose() -> tuple[int, dict[str, Any]] | None:
            steps = [step for step in self.steps() if step >= not_before]
            earlier = [step for step in steps if step < before]
            found = self._find_intact([*earlier[::-1], *steps[len(earlier) :]])
            self.tidy()
            for step in self.steps():
                if found and step > found[0]:
                    self._withdraw(step)
            return found

        self.wait_for_pruning()
        return self._shared(choose)

    def _path(self, step: int) -> Path:
        return self.folder / str(step)

    def _partial(self, step: int) -> Path:
        return self.folder / f".{step}.partial"

    def _shared(self, find: Callable[[], tuple[int, dict[str, Any]] | None]) -> Checkpoint | None:
        found = processes.on_primary(find)
        return Checkpoint(self._path(found[0]), found[1]) if found else None

    def _find_intact(self, steps: list[int]) -> tuple[int, dict[str, Any]] | None:
        self._damaged = []
        for step in steps:
            folder = self._path(step)
            try:
                return step, self._verify(step)
            except checkpoint_files.Damaged as damage:
                messages.warn(f"The checkpoint {folder} is damaged: {damage}. Looking for another.")
                self._damaged.append(folder)
        if self._damaged:
            raise self._all_damaged()
        return None

    def _all_damaged(self) -> UserError:
        return UserError(
            f"Every checkpoint in {self.folder} is damaged. Restore one (a synced drive may still be copying it), "
            "or start again in another training.output_dir."
        )

    def remove_partial(self) -> None:
        """What a killed save or a killed deletion left."""
        checkpoint_files.remove_leftovers(self.folder)

    def has(self, step: int) -> bool:
        return step in processes.on_primary(self.steps)

    def tidy(self) -> None:
        """Moves damaged checkpoints out of the way."""
        for folder in self._damaged:
            messages.note(f"Kept the damaged checkpoint as {set_aside(folder, 'damaged')}.")
        self._damaged = []

    def start_saving(self, step: int, state: Any, metadata: dict[str, Any], prune: bool, in_background: bool) -> None:
        """Returns once a step may overwrite `state`. The save before it must have been collected.

        `in_background`, that is when the host has a copy of all of it. Otherwise it is when the arrays are written.
        """
        assert self._writing is None
        metadata = json.loads(to_json(metadata))  # as it will be read back, or its digest would not match
        reads_back = processes.on_primary(lambda: self._prepare(step))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), state) if reads_back else None
        arrays, wait = self._partial(step) / _ARRAYS, None
        try:
            if in_background:
                wait = array_files.start_writing(arrays, state)
            else:
                array_files.write_in_groups(arrays, state)
        except Exception as error:
            raise self._failure(step, error) from error
        writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing = step, writer.submit(self._commit, step, wait, shapes, processes.Mailbox(), metadata, prune)
        writer.shutdown(wait=reads_back and not in_background)  # such a host has no room to read while it exports

    def _prepare(self, step: int) -> bool:
        """Makes the folder to write in, and returns whether this save is to be read back."""
        try:
            checkpoint_files.remove_partial(partial := self._partial(step))
            checkpoint_files.make_way(partial)
            partial.mkdir(parents=True)
        except OSError as error:
            raise self._failure(step, error) from error
        return not self._has_read_back

    def collect(self, wait: bool) -> int | None:
        """The step of a save that has ended since the last call. A failed one raises here."""
        if self._writing is None or not (wait or self._writing[1].done()):
            return None
        step, future = self._writing
        error, self._writing = future.exception(), None
        if error:
            raise self._failure(step, error) from error
        return step

    def wait_for_pruning(self) -> None:
        """Older checkpoints are deleted after a save counts as done, so that it is safe as soon as it can be."""
        pruning, self._pruning = self._pruning, None
        if pruning and (error := pruning.exception()):
            messages.warn(f"Deleting older checkpoints in {self.folder} failed: {first_line(error)}")

    def _commit(
        self,
        step: int,
        wait: Callable[[], None] | None,
        shapes: Any,
        mailbox: processes.Mailbox,
        metadata: dict,
        prune: bool,
    ) -> None:
        """Given `shapes`, it first reads those arrays back."""
        partial, files, damage = self._partial(step), {}, None
        try:
            if wait:
                wait()
            files = checkpoint_files.hash_files(partial, filter(_is_own, names := _array_files_in(partial)))
            if shapes is not None:
                with _reading(partial, names) as path:
                    array_files.read_back(path, shapes)
        except checkpoint_files.Damaged as error:
            damage = str(error)
            raise
        finally:
            mailbox.send([files, damage])
        if not processes.is_primary():
            return
        for part, damage in mailbox.receive():
            if damage:
                raise checkpoint_files.Damaged(damage)
            files |= part
        names = _array_files_in(partial)
        with _reading(partial, names) as path:
            array_files.open_all(path)
        files |= checkpoint_files.hash_files(partial, (name for name in names if name not in files))
        write_json(
            partial / checkpoint_files.NAME, checkpoint_files.contents(metadata, {name: files[name] for name in names})
        )
        checkpoint_files.make_way(self._path(step))
        self._checked[step] = _sizes_and_times(partial.rename(self._path(step))), True
        self._has_read_back = True
        if prune:
            self._pruning = self._pruner.submit(self._prune)

    def _verify(self, step: int) -> dict[str, Any]:
        found = _sizes_and_times(folder := self._path(step))
        self._checked[step] = found, False
        metadata = checkpoint_files.verify(folder)
        with _reading(folder, checkpoint_files.read(folder)["files"]) as path:
            array_files.open_all(path)
        self._checked[step] = found, True
        return metadata

    def _is_intact(self, step: int) -> bool:
        """Its files are read again only if they have changed."""
        if step not in self._checked or self._checked[step][0] != _sizes_and_times(self._path(step)):
            try:
                self._verify(step)
            except checkpoint_files.Damaged as damage:
                messages.warn(f"The checkpoint of step {step} is damaged: {damage}. It is kept, and does not count.")
        return self._checked[step][1]

    def _own_metadata(self, step: int) -> dict[str, Any] | None:
        """None if its manifest is damaged, or if it is the user's copy of another step."""
        try:
            metadata = checkpoint_files.read(self._path(step))["metadata"]
        except checkpoint_files.Damaged:
            return None
        return metadata if metadata.get("progress", {}).get("step", step) == step else None

    def _prune(self) -> None:
        """Deletes a checkpoint only when it, and enough newer ones, have been found intact."""
        saved = {step: metadata for step in self.steps() if (metadata := self._own_metadata(step)) is not None}
        choice = checkpoint_files.choose(saved, self._retention, self._is_intact)
        for step in choice.spare:
            if not checkpoint_files.has_links(self._path(step)):
                self._delete(step)
        if choice.kept_as_saved and not self._has_named_kept:
            self._has_named_kept = True
            messages.note(
                "Checkpoints that were saved under another training.max_checkpoints or keep_interval are kept as it "
                f"asked: {', '.join(map(str, sorted(choice.kept_as_saved)))}. To free their space, delete those "
                f"folders in {self.folder}."
            )

    def _withdraw(self, step: int) -> None:
        """No resume may find it."""
        is_own = self._own_metadata(step) is not None
        if is_own and self._is_intact(step) and not checkpoint_files.has_links(self._path(step)):
            self._delete(step)
        else:
            kept = set_aside(self._path(step), "abandoned")
            messages.note(f"The run goes back to before step {step}, whose checkpoint is kept as {kept}.")

    def _delete(self, step: int) -> None:
        checkpoint_files.delete(self._path(step))

    def _failure(self, step: int, error: BaseException) -> TrainingError:
        with contextlib.suppress(OSError):
            checkpoint_files.remove_partial(self._partial(step))
        remedy = "Check the free space, then run the same command to resume."
        if isinstance(error, checkpoint_files.Damaged):
            remedy = "Move the run to a local disk, or reinstall orbax-checkpoint and tensorstore, and then resume."
        return TrainingError(
            f"Saving step {step} in {self.folder} failed: {first_line(error)}\n"
            f"Earlier checkpoints are untouched. {remedy}"
        )


@contextlib.contextmanager
def _reading(folder: Path, names: Iterable[str]) -> Iterator[Path]:
    """The path from which to read the arrays in those files. A failure of the reader's counts as damage."""
    own = {name.removeprefix(f"{_ARRAYS}/") for name in names if name.startswith(f"{_ARRAYS}/")}
    try:
        has_other_files = own != set(checkpoint_files.file_names(folder / _ARRAYS))
        with orbax_paths.for_reading(folder / _ARRAYS, own, has_other_files) as path:
            yield path
    except (UserError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:
        raise checkpoint_files.Damaged(
            f"its arrays cannot be read back ({first_line(error.__cause__ or error)})"
        ) from error


def _array_files_in(folder: Path) -> list[str]:
    return [name for name in checkpoint_files.file_names(folder) if name.startswith(f"{_ARRAYS}/")]


def _is_own(name: str) -> bool:
    """Whether this process wrote the file. After a save in groups, Orbax's folders end in a UUID."""
    return bool(re.search(rf"/ocdbt\.process_{jax.process_index()}([0-9a-f]{{32}})?/", name))


def _sizes_and_times(folder: Path) -> list[tuple[str, int, int]]:
    found = []
    for name in checkpoint_files.file_names(folder):
        with contextlib.suppress(FileNotFoundError):  # an editor's, for a moment
            status = (folder / name).stat()
            found.append((name, status.st_size, status.st_mtime_ns))
    return found
