"""A model with its weights, for the commands that do not train."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jtrain.assemble.data import validation_rows
from jtrain.assemble.model import ModelFiles, export_dtype, first_weights, lora_spec, open_base, read_model
from jtrain.assemble.program import Machine, make_program
from jtrain.config.keys import flatten, to_settings
from jtrain.config.loading import default_config, override
from jtrain.config.schema import ModelSettings, Settings
from jtrain.errors import UserError
from jtrain.hf.hub import find_model
from jtrain.hf.tensors import TensorFiles
from jtrain.models.blueprint import Blueprint
from jtrain.train.checkpoints import Checkpoint, Checkpoints
from jtrain.train.reports import Evaluation
from jtrain.train.run_directory import RunDirectory
from jtrain.train.validation import make_validator


@dataclass(frozen=True)
class StoredModel:
    """Checked, but not yet read."""

    settings: Settings
    files: ModelFiles
    blueprint: Blueprint
    base: TensorFiles | None
    checkpoint: Checkpoint | None = None


def untrained_model(settings: Settings) -> StoredModel:
    files = read_model(settings)
    blueprint = Blueprint(files.arch, lora_spec(settings.lora))
    return StoredModel(settings, files, blueprint, open_base(settings, files.source, blueprint))


def trained_model(directory: RunDirectory, overrides: Mapping[str, Any]) -> StoredModel:
    """The newest checkpoint of a run. Only an adapter needs anything from outside the directory: its base."""
    config = default_config()
    override(config, dict(flatten(directory.read_config())))
    override(config, overrides)
    settings = to_settings(config)
    checkpoint = Checkpoints(directory.checkpoints).newest()
    if checkpoint is None:
        raise UserError(f"{directory.path} has no checkpoint yet. Train until one is saved.")
    data = dataclasses.replace(settings.data, tokenizer=None, chat_template=overrides.get("data.chat_template"))
    files = read_model(dataclasses.replace(settings, model=ModelSettings(path=str(directory.assets)), data=data))
    blueprint = Blueprint(files.arch, lora_spec(settings.lora))
    base = None
    if blueprint.lora and settings.model.path:
        files = dataclasses.replace(files, source=find_model(settings.model.path, settings.model.revision))
        base = open_base(settings, files.source, blueprint)
        if base and base.fingerprint() != checkpoint.metadata["identity"]["base"]:
            raise UserError(
                f"The weights in {settings.model.path} are not those that this adapter was trained on. "
                "Give the right ones with --config.model.path."
            )
    return StoredModel(settings, files, blueprint, base, checkpoint)


def evaluate(model: StoredModel) -> Evaluation:
    settings, blueprint = model.settings, model.blueprint
    rows = validation_rows(settings, model.files)
    if rows is None:
        raise UserError("There is nothing to evaluate on. Pass --config.data.val=FILE.")
    machine = Machine.local()
    program = make_program(settings, blueprint, machine, rows.width, 1, export_dtype(model.files.config, model.base))
    frozen = first_weights(program.frozen, blueprint, model.base, settings.training.seed)
    if model.checkpoint:
        trainable = model.checkpoint.restore({"weights": program.state.weights})["weights"]
    else:
        trainable = first_weights(program.state.weights, blueprint, model.base, settings.training.seed)
    return make_validator(program.task, machine.plan, frozen, rows, settings.data.batch_size)(trainable)
