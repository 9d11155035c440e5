"""A run's checkpoints: saving them, finding an intact one, and deleting old ones.

A checkpoint is written under a hidden name and renamed when whole, so `checkpoints/STEP` is never half written. It
may still lose files later, as on a drive that uploads lazily; the manifest's sizes and hashes find that.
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
from jtrain.run import arrays, checkpoint_files
from jtrain.run.checkpoint_files import Damaged

_ARRAYS = "arrays"


class Checkpoint(NamedTuple):
    folder: Path
    metadata: dict[str, Any]

    @property
    def rounds_to_nearest(self) -> bool:
        """Whether its run rounded weights to the nearest 16-bit value, as the first release did, not stochastically."""
        return "rounding" not in self.metadata

    def restore(self, wanted: Any, *, alone: bool = False) -> Any:
        """A tree like `wanted`, whose leaves give shapes and shardings. It may be a part of what was saved."""
        try:
            with _reading(self.folder, checkpoint_files.read(self.folder)["files"]) as path:
                return arrays.read(path, wanted, alone=alone)
        except Damaged as damage:
            raise UserError(
                f"The checkpoint {self.folder} cannot be loaded: {damage}. Restore it from a copy, or move it out of "
                f"{self.folder.parent} to use the one before."
            ) from damage


class Checkpoints:
    """The `checkpoints/` folder. It keeps the newest `keep` (0: all), the best, and multiples of `keep_interval`."""

    def __init__(self, folder: Path, keep: int = 0, keep_interval: int = 0) -> None:
        self.folder, self._retention = folder.absolute(), checkpoint_files.Retention(keep, keep_interval)
        arrays.require_reachable(self.folder)
        self._damaged: list[Path] = []
        self._writing: tuple[int, Future[None]] | None = None
        self._pruner = ThreadPoolExecutor(1, "pruning")
        self._pruning: Future[None] | None = None
        self._checked: dict[int, tuple[list, bool]] = {}
        """By step, its files' sizes and times when it was last verified, and whether it was intact."""
        self._has_read_back = self._has_listed_kept = False

    def steps(self) -> list[int]:
        numbered = checkpoint_files.numbered_steps(self.folder)
        return [step for step in numbered if checkpoint_files.is_checkpoint(self._path(step))]

    def has(self, step: int) -> bool:
        return step in processes.on_primary(self.steps)

    def newest(self) -> Checkpoint | None:
        """The newest intact checkpoint. Nothing on disk is changed."""

        def find() -> tuple[int, dict[str, Any]] | None:
            steps = self.steps()
            found = self._find_intact(steps[::-1])
            for step in checkpoint_files.numbered_steps(self.folder):
                if step not in steps and (not found or step > found[0]):
                    messages.warn(f"{self._path(step)} holds no checkpoint.")
                    if not found and checkpoint_files.has_no_files(self._path(step)):
                        raise self._all_damaged()
            return found

        return self._found_by_primary(find)

    def rewind(self, before: int, not_before: int) -> Checkpoint | None:
        """The newest intact checkpoint before that step, or else the oldest. Later ones are deleted or set aside."""

        def find() -> tuple[int, dict[str, Any]] | None:
            steps = [step for step in self.steps() if step >= not_before]
            earlier = [step for step in steps if step < before]
            found = self._find_intact([*earlier[::-1], *steps[len(earlier) :]])
            self.set_damaged_aside()
            for step in self.steps():
                if found and step > found[0]:
                    self._abandon(step)
            return found

        self.wait_for_pruning()
        return self._found_by_primary(find)

    def remove_partial(self) -> None:
        """Removes what a killed save or a killed deletion left."""
        checkpoint_files.remove_leftovers(self.folder)

    def set_damaged_aside(self) -> None:
        """Renames the damaged checkpoints that the last search came upon."""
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
        folder, wait = self._partial(step) / _ARRAYS, None
        try:
            if in_background:
                wait = arrays.start_writing(folder, state)
            else:
                arrays.write_in_groups(folder, state)
        except Exception as error:
            raise self._failure(step, error) from error
        writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing = step, writer.submit(self._commit, step, wait, shapes, processes.Mailbox(), metadata, prune)
        writer.shutdown(wait=reads_back and not in_background)  # such a host has no room to read while it exports

    def collect(self, wait: bool) -> int | None:
        """The step of a save that has ended since the last call. A save that has failed raises here."""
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
        error = pruning.exception() if pruning else None
        if error:
            messages.warn(f"Deleting older checkpoints in {self.folder} failed: {first_line(error)}")

    def _path(self, step: int) -> Path:
        return self.folder / str(step)

    def _partial(self, step: int) -> Path:
        return self.folder / f".{step}.partial"

    def _found_by_primary(self, find: Callable[[], tuple[int, dict[str, Any]] | None]) -> Checkpoint | None:
        found = processes.on_primary(find)
        return Checkpoint(self._path(found[0]), found[1]) if found else None

    def _find_intact(self, steps: list[int]) -> tuple[int, dict[str, Any]] | None:
        """The first of these steps whose checkpoint is intact, and its metadata. Raises if all are damaged."""
        self._damaged = []
        for step in steps:
            try:
                return step, self._verify(step)
            except Damaged as damage:
                messages.warn(f"The checkpoint {self._path(step)} is damaged: {damage}. Looking for another.")
                self._damaged.append(self._path(step))
        if self._damaged:
            raise self._all_damaged()
        return None

    def _prepare(self, step: int) -> bool:
        """Makes the folder to write in, and returns whether this save is to be read back."""
        partial = self._partial(step)
        try:
            checkpoint_files.remove_partial(partial)
            checkpoint_files.move_out_of_the_way(partial)
            partial.mkdir(parents=True)
        except OSError as error:
            raise self._failure(step, error) from error
        return not self._has_read_back

    def _commit(
        self, step: int, wait: Callable | None, shapes: Any, mailbox: processes.Mailbox, metadata: dict, prune: bool
    ) -> None:
        """Each process hashes its files, and reads back any `shapes`. The primary adds the manifest and renames."""
        partial, files, damage = self._partial(step), {}, None
        try:
            if wait:
                wait()
            names = _array_files_in(partial)
            files = checkpoint_files.hash_files(partial, filter(_is_of_this_process, names))
            if shapes is not None:
                with _reading(partial, names) as path:
                    arrays.read_back(path, shapes)
        except Damaged as error:
            damage = str(error)
            raise
        finally:
            mailbox.send([files, damage])
        if not processes.is_primary():
            return
        for part, damage in mailbox.receive():
            if damage:
                raise Damaged(damage)
            files |= part
        names = _array_files_in(partial)
        with _reading(partial, names) as path:
            arrays.open_all(path)
        files |= checkpoint_files.hash_files(partial, (name for name in names if name not in files))
        manifest = checkpoint_files.contents(metadata, {name: files[name] for name in names})
        write_json(partial / checkpoint_files.NAME, manifest)
        checkpoint_files.move_out_of_the_way(self._path(step))
        self._checked[step] = _sizes_and_times(partial.rename(self._path(step))), True
        self._has_read_back = True
        if prune:
            self._pruning = self._pruner.submit(self._prune)

    def _verify(self, step: int) -> dict[str, Any]:
        folder = self._path(step)
        found = _sizes_and_times(folder)
        self._checked[step] = found, False
        metadata = checkpoint_files.verify(folder)
        with _reading(folder, checkpoint_files.read(folder)["files"]) as path:
            arrays.open_all(path)
        self._checked[step] = found, True
        return metadata

    def _is_intact(self, step: int) -> bool:
        """Verifies a checkpoint, unless that has been done and its files have not changed since."""
        if step not in self._checked or self._checked[step][0] != _sizes_and_times(self._path(step)):
            try:
                self._verify(step)
            except Damaged as damage:
                messages.warn(f"The checkpoint of step {step} is damaged: {damage}. It is kept, and does not count.")
        return self._checked[step][1]

    def _own_metadata(self, step: int) -> dict[str, Any] | None:
        """A checkpoint's metadata. None if its manifest is damaged, or if it is the user's copy of another step."""
        try:
            metadata = checkpoint_files.read(self._path(step))["metadata"]
        except Damaged:
            return None
        return metadata if metadata.get("progress", {}).get("step", step) == step else None

    def _prune(self) -> None:
        """Deletes a checkpoint only when it, and enough newer ones, have been found intact."""
        found = {step: self._own_metadata(step) for step in self.steps()}
        saved = {step: metadata for step, metadata in found.items() if metadata is not None}
        to_delete, kept_as_saved = checkpoint_files.choose_to_delete(saved, self._retention, self._is_intact)
        for folder in map(self._path, to_delete):
            if not checkpoint_files.has_links(folder):
                checkpoint_files.delete(folder)
        if kept_as_saved and not self._has_listed_kept:
            self._has_listed_kept = True
            messages.note(
                "Checkpoints that were saved under another training.max_checkpoints or keep_interval are kept as it "
                f"asked: {', '.join(map(str, sorted(kept_as_saved)))}. To free their space, delete those "
                f"folders in {self.folder}."
            )

    def _abandon(self, step: int) -> None:
        """Deletes a checkpoint, or renames one that may not be deleted, so that no resume finds it."""
        is_own = self._own_metadata(step) is not None
        if is_own and self._is_intact(step) and not checkpoint_files.has_links(self._path(step)):
            checkpoint_files.delete(self._path(step))
        else:
            kept = set_aside(self._path(step), "abandoned")
            messages.note(f"The run goes back to before step {step}, whose checkpoint is kept as {kept}.")

    def _all_damaged(self) -> UserError:
        return UserError(
            f"Every checkpoint in {self.folder} is damaged. Restore one (a synced drive may still be copying it), "
            "or start again in another training.output_dir."
        )

    def _failure(self, step: int, error: BaseException) -> TrainingError:
        with contextlib.suppress(OSError):
            checkpoint_files.remove_partial(self._partial(step))
        remedy = "Check the free space, then run the same command to resume."
        if isinstance(error, Damaged):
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
        with arrays.for_reading(folder / _ARRAYS, own, has_other_files) as path:
            yield path
    except (UserError, MemoryError, jax.errors.JaxRuntimeError):
        raise
    except Exception as error:
        raise Damaged(f"its arrays cannot be read back ({first_line(error.__cause__ or error)})") from error


def _array_files_in(folder: Path) -> list[str]:
    return [name for name in checkpoint_files.file_names(folder) if name.startswith(f"{_ARRAYS}/")]


def _is_of_this_process(name: str) -> bool:
    """Whether this process wrote the file. After a save in groups, Orbax's folders end in a UUID."""
    return bool(re.search(rf"/ocdbt\.process_{jax.process_index()}([0-9a-f]{{32}})?/", name))


def _sizes_and_times(folder: Path) -> list[tuple[str, int, int]]:
    found = []
    for name in checkpoint_files.file_names(folder):
        with contextlib.suppress(FileNotFoundError):  # such as an editor's temporary file
            status = (folder / name).stat()
            found.append((name, status.st_size, status.st_mtime_ns))
    return found
