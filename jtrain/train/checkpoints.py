"""A run's checkpoints: saving them, finding an intact one, and deleting old ones.

A checkpoint is written under a hidden name and renamed when whole, so `checkpoints/STEP` is never half written. It
may still lose files later, as on a drive that uploads lazily; the manifest's sizes and hashes find that.
"""

import itertools
import json
import re
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax

from jtrain import messages
from jtrain.errors import TrainingError, UserError, first_line
from jtrain.files import to_json, write_json
from jtrain.parallel import processes
from jtrain.train import array_files, manifest


class Checkpoint(NamedTuple):
    folder: Path
    metadata: dict[str, Any]

    @property
    def rounds_to_nearest(self) -> bool:
        """Whether its run computed with the nearest 16-bit value of each weight, as the first release did."""
        return "rounding" not in self.metadata

    def restore(self, wanted: Any, *, alone: bool = False) -> Any:
        """A tree like `wanted`, whose leaves give shapes and shardings. It may be a part of what was saved."""
        return array_files.read(self.folder.absolute() / "arrays", wanted, alone=alone)


class Checkpoints:
    def __init__(self, folder: Path, keep: int = 0, keep_interval: int = 0) -> None:
        """Keeps the newest `keep` (0: all), the best, and those at multiples of `keep_interval`."""
        self._keep_interval = keep_interval
        self.folder, self._keep = folder.absolute(), keep
        self._damaged: list[Path] = []
        self._writing: tuple[int, Future[None]] | None = None
        self._pruner = ThreadPoolExecutor(1, "pruning")
        self._pruning: Future[None] | None = None
        self._read_back: dict[int, list] = {}
        """How the files stood when a checkpoint was last hashed."""

    def steps(self) -> list[int]:
        return sorted(int(path.name) for path in self.folder.glob("*") if path.name.isdecimal())

    def newest(self) -> Checkpoint | None:
        """The newest that is intact. Nothing on disk is changed."""
        return self._shared(lambda: self._find_intact(self.steps()[::-1]))

    def rewind(self, before: int, not_before: int) -> Checkpoint | None:
        """The newest intact one before that step, or else the oldest. Those after it are deleted."""

        def choose() -> tuple[int, dict[str, Any]] | None:
            steps = [step for step in self.steps() if step >= not_before]
            earlier = [step for step in steps if step < before]
            found = self._find_intact([*earlier[::-1], *steps[len(earlier) :]])
            self.tidy()
            for step in self.steps():
                if found and step > found[0]:
                    self._delete(step)
            return found

        self.wait_for_pruning()
        return self._shared(choose)

    def _shared(self, find: Callable[[], tuple[int, dict[str, Any]] | None]) -> Checkpoint | None:
        found = processes.on_primary(find)
        return Checkpoint(self.folder / str(found[0]), found[1]) if found else None

    def _find_intact(self, steps: list[int]) -> tuple[int, dict[str, Any]] | None:
        self._damaged = []
        for step in steps:
            folder = self.folder / str(step)
            try:
                return step, self._verify(step)
            except manifest.Damaged as damage:
                messages.warn(f"The checkpoint {folder} is damaged: {damage}. Looking for another.")
                self._damaged.append(folder)
        if self._damaged:
            raise UserError(
                f"Every checkpoint in {self.folder} is damaged. Restore one (a synced drive may still be copying it), "
                "or start again in another training.output_dir."
            )
        return None

    def remove_partial(self) -> None:
        """What a killed save left."""
        for partial in self.folder.glob(".*.partial"):
            shutil.rmtree(partial)

    def has(self, step: int) -> bool:
        return step in processes.on_primary(self.steps)

    def tidy(self) -> None:
        """Moves damaged checkpoints out of the way."""
        for folder in self._damaged:
            names = (folder.with_name(f"{folder.name}.damaged{number or ''}") for number in itertools.count())
            kept = folder.rename(next(name for name in names if not name.exists()))
            messages.note(f"Kept the damaged checkpoint as {kept}.")
        self._damaged = []

    def start_saving(self, step: int, state: Any, metadata: dict[str, Any], prune: bool, in_background: bool) -> None:
        """Returns once a step may overwrite `state`. The save before it must have been collected.

        `in_background`, that is when the host has a copy of all of it. Otherwise it is when the arrays are written.
        """
        assert self._writing is None
        metadata = json.loads(to_json(metadata))  # as it will be read back, or its digest would not match
        partial, wait = self.folder / f".{step}.partial", None
        try:
            partial.mkdir(parents=True, exist_ok=True)
            if in_background:
                wait = array_files.start_writing(partial / "arrays", state)
            else:
                array_files.write_in_groups(partial / "arrays", state)
        except Exception as error:
            raise self._failure(step, error) from error
        writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing = step, writer.submit(self._commit, step, wait, processes.Mailbox(), metadata, prune)
        writer.shutdown(wait=False)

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
        self, step: int, wait: Callable[[], Any] | None, hashes: processes.Mailbox, metadata: dict, prune: bool
    ) -> None:
        partial, files = self.folder / f".{step}.partial", {}
        try:
            if wait:
                wait()
            files = manifest.hash_files(partial, filter(_is_own, manifest.file_names(partial)))
        finally:
            hashes.send(files)
        if not processes.is_primary():
            return
        for part in hashes.receive():
            files |= part
        names = manifest.file_names(partial)
        files |= manifest.hash_files(partial, (name for name in names if name not in files))
        write_json(partial / manifest.NAME, manifest.contents(metadata, {name: files[name] for name in names}))
        self._read_back[step] = _sizes_and_times(partial.rename(self.folder / str(step)))
        if prune:
            self._pruning = self._pruner.submit(self._prune)

    def _verify(self, step: int) -> dict[str, Any]:
        found = _sizes_and_times(self.folder / str(step))
        metadata = manifest.verify(self.folder / str(step))
        self._read_back[step] = found
        return metadata

    def _prune(self) -> None:
        """Deletes a checkpoint only when enough newer ones have been read back and found intact."""
        steps = self.steps()
        losses = {step: loss for step in steps if (loss := manifest.val_loss(self.folder / str(step))) is not None}
        best = min(losses, key=losses.__getitem__, default=None)
        spare = [step for step in steps if step != best and (not self._keep_interval or step % self._keep_interval)]
        if not self._keep or not set(spare) & set(steps[: -self._keep]):
            return
        intact = 0
        for step in reversed(steps):
            try:
                if intact < self._keep:
                    if self._read_back.get(step) != _sizes_and_times(self.folder / str(step)):
                        self._verify(step)
                    intact += 1
                elif step in spare:
                    self._delete(step)
            except manifest.Damaged as damage:
                messages.warn(f"The checkpoint of step {step} is damaged: {damage}. An older one is kept in its place.")

    def _delete(self, step: int) -> None:
        shutil.rmtree((self.folder / str(step)).rename(self.folder / f".{step}.partial"))

    def _failure(self, step: int, error: BaseException) -> TrainingError:
        shutil.rmtree(self.folder / f".{step}.partial", ignore_errors=True)
        return TrainingError(
            f"Saving step {step} in {self.folder} failed: {first_line(error)}\n"
            "Earlier checkpoints are untouched. Check the free space, then run the same command to resume."
        )


def _is_own(name: str) -> bool:
    """Whether this process wrote the file. After a save in groups, Orbax's folders end in a UUID."""
    return bool(re.search(rf"/ocdbt\.process_{jax.process_index()}([0-9a-f]{{32}})?/", name))


def _sizes_and_times(folder: Path) -> list[tuple[str, int, int]]:
    statuses = {name: (folder / name).stat() for name in manifest.file_names(folder)}
    return [(name, status.st_size, status.st_mtime_ns) for name, status in statuses.items()]
