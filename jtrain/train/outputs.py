"""What a run writes besides its events."""

import dataclasses
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from jtrain import messages
from jtrain.errors import UserError
from jtrain.events import Event, make_event
from jtrain.files import digest
from jtrain.messages import gib
from jtrain.parallel import processes
from jtrain.train.checkpoints import Checkpoint, Checkpoints
from jtrain.train.progress import Progress
from jtrain.train.run_directory import FORMAT_VERSION, RunDirectory, read_stamp
from jtrain.train.step import TrainState


class Exporter(Protocol):
    @property
    def size_in_bytes(self) -> int: ...

    def prepare(self) -> None:
        """Called in one process, when training begins."""
        ...

    def write(self, destination: Path, state: TrainState, facts: dict[str, Any]) -> None:
        """Called in every process."""
        ...

    def named(self, weights: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Under the names that the exported files use."""
        ...


@dataclass(frozen=True)
class Outputs:
    directory: RunDirectory
    checkpoints: Checkpoints
    exporter: Exporter
    shapes: TrainState
    config: dict[str, Any]
    identity: dict[str, Any]
    facts: dict[str, Any]
    saves_in_background: bool
    """The host has room for a copy of the whole state, so that steps go on while it is written."""

    @property
    def path(self) -> Path:
        return self.directory.path

    @property
    def header(self) -> dict[str, Any]:
        config = {"format_version": FORMAT_VERSION, "config": self.config, "config_hash": digest(self.config)}
        return config | {"data_fingerprint": self.identity["data"]} | self.facts

    def begin(self, step: int) -> Event:
        def prepare() -> None:
            self.directory.write_config(self.config)
            self.checkpoints.tidy()
            self.exporter.prepare()
            if step == 0 and self.directory.best.exists():  # of a run that ended before its first checkpoint
                shutil.rmtree(aside := self.path / "best.abandoned", ignore_errors=True)
                messages.note(
                    f"The run starts anew. An earlier start's best/ is kept as {self.directory.best.rename(aside)}."
                )

        processes.on_primary(prepare)
        return make_event("config", step=step, **self.header)

    def require_space(self, kept_checkpoints: int, exports: int) -> None:
        """Refuses a run that could not finish, and warns of one that may fill the disk on its way."""
        one = sum(shape.size * shape.dtype.itemsize for shape in jax.tree.leaves(self.shapes))
        free, least = shutil.disk_usage(self.path).free, one + self.exporter.size_in_bytes
        most = one * (kept_checkpoints + 1 - len(self.checkpoints.steps())) + exports * self.exporter.size_in_bytes
        remedy = "Free some space, or choose another training.output_dir"
        if free < least:
            raise UserError(
                f"{self.path} has {gib(free)} free, and a checkpoint and final/ need {gib(least)}. {remedy}."
            )
        if free < most:
            messages.warn(
                f"{self.path} has {gib(free)} free, and the run may need {gib(most)}. {remedy}, or keep fewer."
            )

    def start_saving(self, state: TrainState, progress: Progress, *, prune: bool) -> None:
        fixed = {"config": self.config, "identity": self.identity, "rounding": "stochastic"}
        fixed |= {name: self.facts[name] for name in ("total_steps", "precision")}
        changing = {"progress": dataclasses.asdict(progress), "val_loss": progress.val_loss_at(progress.step)}
        self.checkpoints.start_saving(progress.step, state, fixed | changing, prune, self.saves_in_background)

    def is_complete(self, step: int, is_over: bool) -> bool:
        """A hook's stop holds until the run is given another length."""
        stamp = processes.on_primary(lambda: read_stamp(self.directory.final))
        return stamp.get("step") == step and (is_over or stamp.get("stopped_short_of") == self.facts["total_steps"])

    def write_final(self, state: TrainState, progress: Progress, by_hook: bool) -> None:
        stop = {"stopped_short_of": self.facts["total_steps"]} if by_hook else {}
        if processes.is_primary():
            self.directory.note_unsaved_end(self.config)
        processes.failing_together(lambda: self.exporter.write(self.directory.final, state, progress.facts() | stop))

    def offer_best(self, state: TrainState, progress: Progress) -> None:
        # The record lives in `best/` itself, which may be newer than the checkpoint that a run resumes from.
        best, facts = processes.on_primary(lambda: read_stamp(self.directory.best)), progress.facts()
        if best.get("val_data") != progress.val_data or facts["val_loss"] < best["val_loss"]:
            self.exporter.write(self.directory.best, state, facts | {"val_data": progress.val_data})

    def weights_reader(self, step: int) -> Callable[[], dict[str, np.ndarray]]:
        def read() -> dict[str, np.ndarray]:
            folder = self.checkpoints.folder / str(step)
            if not folder.is_dir():
                raise UserError(f"Step {step} has no checkpoint in {self.path}. Call trainer.save() before leaving.")
            wanted = {"weights": self.shapes.weights, "variables": self.shapes.variables}
            on_host = Checkpoint(folder, {}).restore(
                jax.tree.map(lambda x: np.empty(x.shape, x.dtype), wanted), alone=True
            )
            return self.exporter.named(on_host["weights"] | on_host["variables"])

        return read
