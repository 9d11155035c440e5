"""`load`, `prepare` and `plan`: the commands that take a model or a config, for Python."""

import dataclasses
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import yaml

from jtrain.api import settings_with
from jtrain.commands import evaluate as evaluating
from jtrain.commands import prepare as preparing
from jtrain.commands.export import Export, vacant_folder
from jtrain.commands.export_options import ExportOptions
from jtrain.config.keys import find_key, with_values
from jtrain.config.loading import Config, settings_of
from jtrain.config.source_keys import keys_for, require_only
from jtrain.data.given_records import Records, as_path
from jtrain.errors import TrainingError, UserError
from jtrain.files import to_json
from jtrain.jobs.answers import Loaded, changed_generation
from jtrain.jobs.source import Source, find_source
from jtrain.parallel import launch
from jtrain.sampling.scorers import Metric, find_scorers, listed
from jtrain.train.metrics import Evaluation

SourceName = str | os.PathLike[str]


class LoadedModel:
    """Made by `jtrain.load`. Its weights go to the device when they are first needed, and stay until `close`."""

    def __init__(self, source: Source, overrides: Mapping[str, Any]) -> None:
        self._source, self._overrides = source, overrides
        self._loaded = Loaded(source.model_for_generating(overrides))

    def generate(self, prompts: Any, **options: Any) -> Any:
        """A list with the answer to each prompt: a text, a list of messages, or a record. For one text, one answer.

        `options` are `seed`, `system`, `raw`, and the keys of the config's section `generation`.
        """
        return self._loaded.answerer.generate(lambda: self._loaded.weights, prompts, **options)

    def evaluate(
        self,
        records: Records | None = None,
        metrics: Sequence[Metric] | None = None,
        *,
        against: "SourceName | LoadedModel | None" = None,
        seed: int | None = None,
        **options: Any,
    ) -> Evaluation:
        """The loss and the metrics, by default on a run's own validation data. `options` are keys of `generation`."""
        model, settings = self._loaded.model, self._loaded.model.settings
        settings = dataclasses.replace(settings, generation=changed_generation(settings, options, warns=False))
        if records is not None:
            settings = with_values(settings, {"data.val_fraction": 0.0, "data.val": as_path(records, "records")})
            model = dataclasses.replace(model, was_transformed=False)
        if metrics is None:
            is_given = "evaluation.metrics" in self._overrides
            metrics = settings.evaluation.metrics if is_given else evaluating.stored_metrics(settings)
        if seed is not None:
            settings = with_values(settings, {"training.seed": find_key("training.seed").parse(seed)})
        rival = against._source if isinstance(against, LoadedModel) else find_source(against) if against else None
        scorers = find_scorers(listed(metrics))
        given = {name: value for name, value in self._overrides.items() if not name.startswith("generation.")}
        given |= {f"generation.{name}": value for name, value in options.items() if value is not None}
        return evaluating.evaluate(self._loaded, dataclasses.replace(model, settings=settings), scorers, rival, given)

    def export(
        self,
        folder: SourceName,
        *,
        merge: bool = False,
        format: str = "hf",
        dtype: str | None = None,
        original_base: bool = False,
    ) -> Path:
        """Writes into a new or empty folder, as `jtrain export` does, and returns it. It leaves the GPU alone."""
        options, destination = ExportOptions(format, merge, dtype, original_base), vacant_folder(os.fspath(folder))
        where = {
            name: value
            for name, value in self._overrides.items()
            if name in keys_for("export", self._source.directory is not None)
        }
        with jax.default_device(jax.local_devices(backend="cpu")[0]):
            Export(self._source, where).write(destination, options)
        return destination

    def close(self) -> None:
        """Frees the device's memory. The next use loads the weights again."""
        self._loaded.unload()


def load(
    source: SourceName, *, best: bool = False, step: int | None = None, overrides: Mapping[str, Any] | None = None
) -> LoadedModel:
    """The model of a run, a checkpoint, an adapter or model folder, or a Hub id. `overrides` are dotted config keys."""
    values = {find_key(name).name: find_key(name).parse(value) for name, value in (overrides or {}).items()}
    launch.start(preallocate=False)
    found = find_source(source, best, step)
    require_only(values, keys_for("eval", is_run=found.directory is not None), "a loaded model")
    return LoadedModel(found, values)


def prepare(
    config: Config, *, train: Records | None = None, val: Records | None = None, examples: int = 3
) -> dict[str, Any]:
    """What `jtrain prepare --json` prints."""
    return json.loads(to_json(preparing.prepare(settings_with(config, train, val), examples)))


def plan(config: Config, gpu: str = "h100", *, devices: int = 1, hosts: int | None = None) -> dict[str, Any]:
    """What `jtrain plan --json` prints.

    It runs in a process of its own, whose JAX leaves a GPU that is here alone, and keeps nothing that it compiles.
    """
    settings = json.loads(json.dumps(dataclasses.asdict(settings_of(config))))
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "config.yaml"
        file.write_text(yaml.safe_dump(settings), encoding="utf-8")
        flags = [
            f"--config={file}",
            f"--gpu={gpu}",
            f"--devices={devices}",
            *[f"--hosts={hosts}"] * (hosts is not None),
        ]
        command = [sys.executable, "-m", "jtrain.main", "plan", "--json", *flags]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        ended = subprocess.run(command, capture_output=True, text=True, env=environment)
    if ended.returncode:
        kind = UserError if ended.returncode == 2 else TrainingError
        raise kind(ended.stderr.rpartition("error: ")[2].strip())
    sys.stderr.write(ended.stderr)
    return json.loads(ended.stdout)
