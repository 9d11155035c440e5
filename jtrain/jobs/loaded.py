"""A model with its weights, for the commands that do not train."""

import dataclasses
import datetime
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jtrain import messages
from jtrain.config.keys import flatten, to_settings
from jtrain.config.loading import default_config, override
from jtrain.config.schema import ModelSettings, Settings
from jtrain.data.dataset_folders import matches_on_disk
from jtrain.data.packing import Sequences
from jtrain.errors import UserError
from jtrain.hf.adapter import CONFIG_FILE, Adapter
from jtrain.hf.hub import find_model
from jtrain.hf.load import Pretrained
from jtrain.jobs.dataset import DataSet
from jtrain.jobs.kernel_choice import KernelChooser
from jtrain.jobs.language_step import compiler_options, held_shapes, make_task
from jtrain.jobs.model import (
    ModelFiles,
    export_dtype,
    first_weights,
    given_token_ids,
    lora_spec,
    open_base,
    read_model,
    settle_lora,
)
from jtrain.kernels.rounding import needs_rounding, round_master
from jtrain.models.remat import NO_GRADIENT
from jtrain.models.spec import Blueprint, blueprint_of
from jtrain.parallel.layout import Machine
from jtrain.parameters import Weights, is_adapter
from jtrain.run.checkpoints import Checkpoint, Checkpoints
from jtrain.run.directory import RunDirectory
from jtrain.run.model_folders import read_stamp, recover
from jtrain.train.metrics import Evaluation
from jtrain.train.validation import make_validator, validation_feed


@dataclass(frozen=True)
class StoredModel:
    """Nothing large is read until `weights` is called."""

    settings: Settings
    files: ModelFiles
    blueprint: Blueprint
    checkpoint: Checkpoint | None = None
    date: datetime.date | None = None
    """Of the run."""

    @functools.cached_property
    def base(self) -> Pretrained | None:
        own_rows = self.blueprint.lora.token_ids if self.blueprint.lora else ()
        if self.checkpoint is None:
            return open_base(self.settings, self.files, own_rows)
        if self.blueprint.lora is None:
            return None
        model = self.settings.model
        source = find_model(str(model.path), model.revision)
        base = open_base(self.settings, dataclasses.replace(self.files, source=source), own_rows)
        if base and base.files.fingerprint() != self.checkpoint.metadata["identity"]["base"]:
            raise UserError(
                f"The weights in {model.path} are not those that this adapter was trained on. "
                "Give the right ones with --config.model.path."
            )
        return base

    def weights(self, wanted: Weights) -> Weights:
        saved = {name: spec for name, spec in wanted.items() if self.checkpoint and name in self.blueprint.trainable}
        weights = _restore(self.checkpoint, saved) if self.checkpoint and saved else {}
        if rest := {name: spec for name, spec in wanted.items() if name not in saved}:
            weights |= first_weights(rest, self.blueprint, self.base, self.files.adapter, self.settings.training.seed)
        return weights

    def load(self, machine: Machine) -> Weights:
        """All weights, in no more bits than the arithmetic uses."""
        stored_dtype = self.base.dtype if self.base else np.dtype(np.float32)
        shapes, _ = held_shapes(self.settings, self.blueprint.base, machine, stored_dtype, KernelChooser())
        adapters = {name: shape for name, shape in self.blueprint.shapes.items() if is_adapter(name)}
        return self.weights(shapes | machine.plan.placed(adapters))

    def validation_rows(self) -> Sequences | None:
        if self.checkpoint and self.checkpoint.metadata["identity"]["transformed"]:
            messages.warn("This run's records went through a transform in Python, which is not applied here.")
        return DataSet(self.settings, self.files, date=self.date).val

    def evaluate(self, rows: Sequences, batch_size: int) -> Evaluation:
        machine = Machine.local().sharded(self.settings.sharding)
        weights = self.load(machine)
        chooser = KernelChooser(validation_feed(rows, machine.plan, batch_size), [rows])
        batch_size = min(batch_size, len(rows))
        task, _ = make_task(self.settings, self.blueprint, machine, (batch_size, rows.seq_len), NO_GRADIENT, chooser)
        return make_validator(task, machine.plan, rows, batch_size, compiler_options(self.settings, machine))(weights)

    @property
    def is_for_chat(self) -> bool:
        """Whether it has a template, unless it is a new model that has never seen a conversation."""
        is_new = self.settings.model.init == "random"
        only_saw_text = is_new and self.checkpoint is not None and not self.checkpoint.metadata["identity"]["chat"]
        return self.files.tokenizer.template is not None and not only_saw_text

    @property
    def dtype(self) -> np.dtype:
        """In which to export it."""
        return export_dtype(self.files.config, None if self.checkpoint else self.base)


def _restore(checkpoint: Checkpoint, wanted: Weights) -> Weights:
    """A matrix that is wanted in 16 bits is rounded as the run rounded it. Only one at a time is held in fp32."""
    weights = {}
    for name, spec in wanted.items():
        master = jax.ShapeDtypeStruct(spec.shape, np.float32, sharding=spec.sharding)
        if needs_rounding(name, master, spec.dtype) and not checkpoint.rounds_to_nearest:
            weights[name] = _narrowed(checkpoint.restore({"weights": {name: master}})["weights"][name], spec.dtype)
    rest = {name: spec for name, spec in wanted.items() if name not in weights}
    return weights | checkpoint.restore({"weights": rest})["weights"]


@functools.partial(jax.jit, static_argnums=1)
def _narrowed(master: jax.Array, dtype: np.dtype) -> jax.Array:
    return round_master(master, dtype).astype(dtype)


def untrained_model(settings: Settings) -> StoredModel:
    files = read_model(settings)
    settings = settle_lora(settings, files)
    return StoredModel(
        settings, files, blueprint_of(files.arch, lora_spec(settings.lora, given_token_ids(settings, files)))
    )


def newest_checkpoint(directory: RunDirectory) -> Checkpoint:
    directory.read_config()  # refuses what is no run, or a newer jtrain's
    checkpoint = Checkpoints(directory.checkpoints).newest()
    if checkpoint is None:
        raise UserError(f"{directory.path} has no checkpoint yet. Train until one is saved.")
    return checkpoint


def run_settings(directory: RunDirectory, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Settings:
    """Those that the checkpoint was saved with. `config.json` is of the latest start, which may have saved nothing."""
    saved = dict(flatten(checkpoint.metadata["config"]))
    ended = directory.start_before("complete", step=checkpoint.metadata["progress"]["step"])
    if ended and not saved["data.val_fraction"]:  # a finished run may have been validated on other data since
        saved["data.val"] = ended["config"]["data"]["val"]
    saved |= _moved_paths(directory, saved, checkpoint.metadata["identity"]["base"])
    moved: dict[str, Any] = {"model.revision": None} if "model.path" in overrides else {}
    moved |= {"data.val_fraction": 0} if "data.val" in overrides else {}
    return _settings(saved | moved | dict(overrides))


def _moved_paths(directory: RunDirectory, saved: Mapping[str, Any], base: str | None) -> dict[str, Any]:
    """Where the latest start found the base, if it is the same one, and the files that are gone from their places."""
    latest = dict(flatten(directory.read_config()))
    moved: dict[str, Any] = {}
    for name in ("model.path", "data.train", "data.val"):
        old, new = saved[name], latest[name]
        if not (old and new) or old == new:
            continue
        if name == "model.path" and (latest_base := directory.assets.base()):
            moved |= {name: new} if latest_base == base else {}
        elif old.startswith("/") and not Path(old).exists() and not any(matches_on_disk(old)):
            messages.note(f"There is no {old} any more, so {name} is taken from config.json: {new}.")
            moved[name] = new
    return moved | ({"model.revision": latest["model.revision"]} if "model.path" in moved else {})


def trained_model(
    directory: RunDirectory, overrides: Mapping[str, Any], checkpoint: Checkpoint | None = None
) -> StoredModel:
    """A checkpoint of a run, by default the newest. Only an adapter needs anything from outside the run: its base."""
    checkpoint = checkpoint or newest_checkpoint(directory)
    if "architecture" not in checkpoint.metadata["identity"]:
        raise UserError(f"{directory.path} holds no language model. A tabular or custom model is in its final/ folder.")
    assets = directory.assets.find(checkpoint.metadata.get("assets"))
    settings = run_settings(directory, checkpoint, overrides)
    # The assets have all that the tokenizer and the config were given.
    data = dataclasses.replace(settings.data, tokenizer=None, add_tokens=())
    if overrides.get("data.chat_template") is None:
        system, variables = overrides.get("data.system"), overrides.get("data.template_vars")
        data = dataclasses.replace(data, chat_template=None, system=system, template_vars=variables)
    files = read_model(Settings(ModelSettings(path=str(assets)), data))
    lora = lora_spec(settings.lora, tuple(checkpoint.metadata["identity"]["token_ids"]))
    return StoredModel(settings, files, blueprint_of(files.arch, lora), checkpoint, directory.date())


def folder_model(name: str, overrides: Mapping[str, Any]) -> StoredModel:
    """A model, or an adapter on the base that it names. `name` is a folder or a Hub id."""
    values: dict[str, Any] = {"model.path": name}
    folder = Path(name).expanduser()
    recover(folder.absolute())
    if (folder / CONFIG_FILE).is_file():
        adapter, stamp = Adapter(folder), read_stamp(folder)
        values |= {"model.path": adapter.base, "lora.adapter": name}
        values |= {f"lora.{key}": stamp.get(key, False) for key in ("quantize_base", "double_quantize")}
        if "model.path" not in overrides:
            values["model.revision"] = adapter.revision
    elif "model.path" in overrides:
        raise UserError(f"model.path is for an adapter whose base has moved, and {name} is no adapter. Leave it out.")
    return untrained_model(_settings(values | dict(overrides)))


def _settings(values: Mapping[str, Any]) -> Settings:
    config = default_config()
    override(config, values)
    return to_settings(config)
