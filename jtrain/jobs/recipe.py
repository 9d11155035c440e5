"""What a kind of model must supply to be trained: a language model, or a task of the user's own."""

import contextlib
import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from jtrain.config.keys import KEYS
from jtrain.config.schema import DistributedSettings, Settings
from jtrain.data.batches import BatchSource, StepShape
from jtrain.data.dataset_folders import matches_on_disk
from jtrain.parallel.layout import Machine
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.directory import RunDirectory
from jtrain.train.job import Job
from jtrain.train.outputs import Exporter
from jtrain.train.step import TrainState


class Fingerprints(NamedTuple):
    model_weights: str | None
    training_data: str
    validation_data: str | None


class Prepared(NamedTuple):
    job: Job
    shapes: TrainState
    exporter: Exporter
    facts: dict[str, Any]
    """For the `config` event."""


class Recipe(Protocol):
    """Creating one checks its inputs, and compiles and writes nothing."""

    settings: Settings
    resolved: dict[str, Any]
    fingerprints: Fingerprints

    def feed(self, shape: StepShape) -> BatchSource: ...

    def identity(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """What a checkpoint's arrays mean: their `shapes`, the optimiser's kind as `moments`, the rows' `order`."""
        ...

    def prepare(
        self, machine: Machine, feed: BatchSource, total_steps: int, directory: RunDirectory, identity: dict[str, Any]
    ) -> Prepared: ...


def resolved_config(settings: Settings) -> dict[str, Any]:
    """As JSON that means the same from any folder."""
    config = json.loads(json.dumps(dataclasses.asdict(settings)))
    for name in (name for name, key in KEYS.items() if key.rules.is_path):
        section, leaf = name.split(".")
        value = config[section][leaf]
        is_list = isinstance(value, list)
        config[section][leaf] = (
            [item | {"data": _absolute(item["data"])} for item in value] if is_list else _absolute(value)
        )
    config["training"]["distributed"] = dataclasses.asdict(DistributedSettings())  # of the launch, not of the run
    return config


def _absolute(value: str | None) -> str | None:
    """A path or pattern that exists here. Anything else, such as a Hub id or a template, stays as it is."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if value and ((path := Path(value).expanduser()).exists() or any(matches_on_disk(str(path)))):
            return str(path.absolute())
    return value
