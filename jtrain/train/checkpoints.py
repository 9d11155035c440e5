"""Checkpoints: Orbax's arrays, and a manifest that proves they all arrived.

A checkpoint is written under a hidden name and renamed when whole, so `checkpoints/STEP` is never half written. It
may still lose files later, as on a drive that uploads lazily; the manifest's sizes and hashes find that.
"""

import itertools
import json
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
from orbax.checkpoint import v1 as ocp

from jtrain import messages
from jtrain.errors import TrainingError, UserError, first_line
from jtrain.files import digest, file_digest, read_json_object, to_json, write_json
from jtrain.parallel import processes

FORMAT_VERSION = 1
_MANIFEST = "manifest.json"


class Checkpoint(NamedTuple):
    folder: Path
    metadata: dict[str, Any]

    def restore(self, wanted: Any, *, alone: bool = False) -> Any:
        """A tree like `wanted`, whose leaves give shapes and shardings. It may be a part of what was saved."""
        context = ocp.Context()
        context.pytree.loading.partial_load = True
        if alone and jax.process_count() > 1:  # without waiting for the other processes
            options, own = context.multiprocessing, jax.process_index()
            options.primary_host, options.active_processes, options.barrier_sync_key_prefix = own, {own}, f"alone{own}"
        with context:
            arrays = ocp.load(self.folder.absolute() / "arrays", by_path(wanted))
        return jax.tree.unflatten(jax.tree.structure(wanted), [arrays[name] for name in by_path(wanted)])


def by_path(tree: Any) -> dict[str, Any]:
    """Flat, so that the format does not depend on optax's classes."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=":"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


class Checkpoints:
    def __init__(self, folder: Path, keep: int = 0, keep_interval: int = 0) -> None:
        """Keeps the newest `keep` (0: all), the best, and those at multiples of `keep_interval`."""
        self._keep_interval = keep_interval
        self.folder, self._keep = folder.absolute(), keep
        self._damaged: list[Path] = []
        self._writing: tuple[int, Future[None]] | None = None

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

        return self._shared(choose)

    def _shared(self, find: Callable[[], tuple[int, dict[str, Any]] | None]) -> Checkpoint | None:
        found = processes.on_primary(find)
        return Checkpoint(self.folder / str(found[0]), found[1]) if found else None

    def _find_intact(self, steps: list[int]) -> tuple[int, dict[str, Any]] | None:
        self._damaged = []
        for step in steps:
            folder = self.folder / str(step)
            try:
                return step, _verify(folder)
            except _Damaged as damage:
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

    def start_saving(self, step: int, state: Any, metadata: dict[str, Any], prune: bool) -> None:
        """Returns once `state` is copied to the host. The save before it must have been collected."""
        assert self._writing is None
        metadata = json.loads(to_json(metadata))  # as it will be read back, or its digest would not match
        partial = self.folder / f".{step}.partial"
        try:
            partial.mkdir(parents=True, exist_ok=True)
            response = ocp.save_async(partial / "arrays", by_path(state))
        except Exception as error:
            raise self._failure(step, error) from error
        writer = ThreadPoolExecutor(1, "checkpoint")
        self._writing = step, writer.submit(self._commit, response, partial, step, metadata, prune)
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

    def _commit(self, response: Any, partial: Path, step: int, metadata: dict[str, Any], prune: bool) -> None:
        response.result()  # of all processes
        if not processes.is_primary():
            return
        paths = sorted(path for path in partial.rglob("*") if path.is_file())
        files = {path.relative_to(partial).as_posix(): [path.stat().st_size, file_digest(path)] for path in paths}
        manifest = {"format_version": FORMAT_VERSION, "metadata": metadata, "files": files}
        write_json(partial / _MANIFEST, manifest | {"digest": digest(metadata, files)})
        partial.rename(self.folder / str(step))
        if prune:
            self._prune()

    def _prune(self) -> None:
        """Deletes a checkpoint only when enough newer ones have been read back and found intact."""
        steps = self.steps()
        losses = {step: loss for step in steps if (loss := _val_loss(self.folder / str(step))) is not None}
        best = min(losses, key=losses.__getitem__, default=None)
        spare = [step for step in steps if step != best and (not self._keep_interval or step % self._keep_interval)]
        if not self._keep or not set(spare) & set(steps[: -self._keep]):
            return
        intact = 0
        for step in reversed(steps):
            try:
                if intact < self._keep:
                    _verify(self.folder / str(step))
                    intact += 1
                elif step in spare:
                    self._delete(step)
            except _Damaged as damage:
                messages.warn(f"The checkpoint of step {step} is damaged: {damage}. An older one is kept in its place.")

    def _delete(self, step: int) -> None:
        shutil.rmtree((self.folder / str(step)).rename(self.folder / f".{step}.partial"))

    def _failure(self, step: int, error: BaseException) -> TrainingError:
        shutil.rmtree(self.folder / f".{step}.partial", ignore_errors=True)
        return TrainingError(
            f"Saving step {step} in {self.folder} failed: {first_line(error)}\n"
            "Earlier checkpoints are untouched. Check the free space, then run the same command to resume."
        )


class _Damaged(Exception):
    pass


def _val_loss(folder: Path) -> float | None:
    try:
        return read_json_object(folder / _MANIFEST)["metadata"]["val_loss"]
    except (UserError, KeyError, TypeError):
        return None


def _verify(folder: Path) -> dict[str, Any]:
    try:
        manifest = read_json_object(folder / _MANIFEST)
    except UserError:
        raise _Damaged(f"{_MANIFEST} is missing or unreadable") from None
    if isinstance(version := manifest.get("format_version"), int) and version > FORMAT_VERSION:
        raise UserError(f"{folder} has format version {version}, from a newer jtrain. Upgrade jtrain.")
    if manifest.get("digest") != digest(manifest.get("metadata"), manifest.get("files")):
        raise _Damaged(f"{_MANIFEST} has changed")
    for name, (size, sha256) in manifest["files"].items():
        path = folder / name
        if not path.is_file():
            raise _Damaged(f"{name} is missing")
        if path.stat().st_size != size or file_digest(path) != sha256:
            raise _Damaged(f"{name} is cut short or has changed")
    return manifest["metadata"]
