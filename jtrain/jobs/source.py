"""A source, and its model: a run, one of its checkpoints or its `best/`, a model or adapter folder, or a Hub id.

`generate`, `eval`, `export` and `jtrain.load` all get their model here.
"""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from jtrain import messages
from jtrain.config.keys import flatten, to_settings
from jtrain.config.loading import default_config, override
from jtrain.config.schema import ModelSettings, Settings
from jtrain.data.dataset_folders import matches_on_disk
from jtrain.download import HUB_ID
from jtrain.errors import UserError
from jtrain.hf.adapter import CONFIG_FILE, Adapter
from jtrain.hf.hub import fetch_adapter
from jtrain.jobs.model import Model, untrained_model
from jtrain.jobs.model_files import read_model
from jtrain.run import checkpoint_files, model_folders
from jtrain.run.checkpoints import Checkpoint, Checkpoints
from jtrain.run.directory import RunDirectory
from jtrain.run.model_folders import read_manifest, recover

_OF_THE_FILES = ("model.", "data.chat_template", "data.template_vars", "data.system")


class Source(NamedTuple):
    name: str
    directory: RunDirectory | None = None
    """None for a folder or a Hub id."""
    checkpoint: Checkpoint | None = None
    best: dict[str, Any] | None = None
    """The manifest of `best/`, if the weights are those. The checkpoint then only says what they mean."""

    def model_for_generating(self, overrides: Mapping[str, Any]) -> Model:
        """The backends that a run was told to train with may not exist on this machine."""
        return self.model({"kernels.attention": "auto", "kernels.experts": "auto", **overrides})

    def model(self, overrides: Mapping[str, Any]) -> Model:
        if self.directory is None:
            return folder_model(self.name, overrides)
        run = trained_model(self.directory, overrides, self.checkpoint)
        if not self.best:
            return run
        base = run.settings.model
        where = {"model.path": base.path, "model.revision": base.revision} if run.spec.lora else {}
        where |= {name: value for name, value in overrides.items() if name.startswith(_OF_THE_FILES)}
        best = folder_model(str(self.directory.best), where)
        settings = dataclasses.replace(run.settings, model=best.settings.model, lora=best.settings.lora)
        own: dict[str, Any] = {"files": best.files, "token_ids": best.token_ids, "checkpoint": None}
        return dataclasses.replace(run, settings=settings, began_as=run.settings, **own)


def find_source(source: str | os.PathLike[str], best: bool = False, step: int | None = None) -> Source:
    """A run directory stands for its newest checkpoint, unless `best` or `step` says otherwise."""
    name = os.fspath(source)
    directory = RunDirectory(name)
    if best and step is not None:
        raise UserError("Ask for the best weights or for a step, not both.")
    if directory.holds_run():
        if step is not None:
            return Source(name, directory, _checkpoint_at(directory, step))
        checkpoint = newest_checkpoint(directory)
        manifest = _sound_best(directory) if best else None
        return Source(
            name, directory, _as_of_best(directory, checkpoint, manifest) if manifest else checkpoint, manifest
        )
    if best or step is not None:
        raise UserError(f"{name} is not a run directory, so it has no best weights or steps to choose from.")
    if (directory.path / checkpoint_files.NAME).is_file() and (directory.path / "arrays").is_dir():
        return _checkpoint_folder(name, Path(os.path.normpath(directory.path)))
    recover(directory.path)
    if not directory.path.exists() and (not HUB_ID.fullmatch(name) or RunDirectory(directory.path.parent).holds_run()):
        raise UserError(
            f"There is no {name}. Give a run directory, a checkpoint, an adapter or model folder, or a Hub id such as "
            "Qwen/Qwen2.5-0.5B."
        )
    return Source(name)


def _checkpoint_at(directory: RunDirectory, step: int) -> Checkpoint:
    directory.read_config()  # refuses a newer jtrain's
    steps = Checkpoints(directory.checkpoints).steps()
    if step not in steps:
        raise UserError(
            f"{directory.path} has no checkpoint of step {step}. It has: {', '.join(map(str, steps)) or 'none'}. "
            "training.keep_interval keeps more."
        )
    return _verified(directory.checkpoints / str(step))


def _checkpoint_folder(name: str, folder: Path) -> Source:
    """Under any name, anywhere inside its run or linked from there."""
    runs = (RunDirectory(parent) for parent in (*folder.parents, *folder.resolve().parents))
    directory = next((run for run in runs if run.checkpoints.is_dir() and run.holds_run()), None)
    if directory is None:
        raise UserError(
            f"{name} is a checkpoint outside its run, which has its tokenizer and config. Move it back into the run's "
            "folder. `jtrain export` makes a folder that stands alone."
        )
    return Source(name, directory, _verified(folder))


def _verified(folder: Path) -> Checkpoint:
    try:
        return Checkpoint(folder, checkpoint_files.verify(folder))
    except checkpoint_files.Damaged as damage:
        raise UserError(f"The checkpoint {folder} is damaged: {damage}. Restore it, or take another.") from None


def _sound_best(directory: RunDirectory) -> dict[str, Any]:
    """The manifest of `best/`."""
    recover(directory.best)
    if not model_folders.holds_model(directory.best):
        raise UserError(f"{directory.path} has no best/, because it was never validated. Leave out --best.")
    faults = model_folders.find_faults(directory.best)
    if model_folders.is_broken(faults):
        raise UserError(
            f"In {directory.best}, {model_folders.describe_faults(faults)}. Restore it, or leave out --best. "
            "The run's training command writes it again if its step still has a checkpoint."
        )
    return model_folders.read_manifest(directory.best)


def _as_of_best(directory: RunDirectory, newest: Checkpoint, manifest: dict[str, Any]) -> Checkpoint:
    """`newest` with the meaning of `best/`, which an earlier or a later start may have written. Not for its arrays."""
    saved: dict[str, Any] = newest.metadata | {"assets": manifest.get("assets")}
    start = directory.config_event_before("eval", step=manifest["step"], val_loss=manifest.get("val_loss"))
    if start:
        saved |= {name: start[name] for name in ("config", "precision")}
    if "base" in manifest:  # an adapter says what matters itself, even if the log is lost
        adapter, config = Adapter(directory.best), saved["config"]
        lora = {name: manifest[name] for name in ("quantize_base", "double_quantize")}
        lora |= {"alpha": adapter.spec.alpha, "use_rslora": adapter.spec.rank_stabilised}
        model = {"path": adapter.base, "revision": adapter.revision}
        saved["config"] = config | {"lora": config["lora"] | lora, "model": config["model"] | model}
        saved["identity"] = saved["identity"] | {"base": manifest["base"]}
    return newest._replace(metadata=saved)


def newest_checkpoint(directory: RunDirectory) -> Checkpoint:
    directory.read_config()  # refuses what is no run, or a newer jtrain's
    checkpoint = Checkpoints(directory.checkpoints).newest()
    if checkpoint is None:
        raise UserError(f"{directory.path} has no checkpoint yet. Train until one is saved.")
    return checkpoint


def run_settings(directory: RunDirectory, checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Settings:
    """Those that the checkpoint was saved with. `config.json` is of the latest start, which may have saved nothing."""
    saved = dict(flatten(checkpoint.metadata["config"]))
    ended = directory.config_event_before("complete", step=checkpoint.metadata["progress"]["step"])
    if ended and not saved["data.val_fraction"]:  # a finished run may have been validated on other data since
        saved["data.val"] = ended["config"]["data"]["val"]
    saved |= _moved_paths(directory, saved, checkpoint.metadata["identity"]["base"])
    moved: dict[str, Any] = {"model.revision": None} if "model.path" in overrides else {}
    moved |= {"data.val_fraction": 0} if "data.val" in overrides else {}
    if overrides.get("objective.name") not in (None, saved.get("objective.name")):
        saved = {name: value for name, value in saved.items() if not name.startswith("objective.")}
    moved["generation.batch_size"] = None  # it suited the machine that trained
    return _settings(saved | moved | dict(overrides))


def _moved_paths(directory: RunDirectory, saved: Mapping[str, Any], base: str | None) -> dict[str, Any]:
    """Where the latest start found the base, if it is the same one, and the files that are gone from their places."""
    latest = dict(flatten(directory.read_config()))
    moved: dict[str, Any] = {}
    for name in ("model.path", "data.train", "data.val"):
        old, new = saved[name], latest[name]
        if not (old and new) or old == new:
            continue
        latest_base = directory.assets.base() if name == "model.path" else None
        if latest_base:
            moved |= {name: new} if latest_base == base else {}
        elif old.startswith("/") and not Path(old).exists() and not any(matches_on_disk(old)):
            messages.note(f"There is no {old} any more, so {name} is taken from config.json: {new}.")
            moved[name] = new
    return moved | ({"model.revision": latest["model.revision"]} if "model.path" in moved else {})


def trained_model(directory: RunDirectory, overrides: Mapping[str, Any], checkpoint: Checkpoint | None = None) -> Model:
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
    identity = checkpoint.metadata["identity"]
    history: dict[str, Any] = {"saw_only_text": settings.model.init == "random" and not identity["chat"]}
    history["was_transformed"] = identity["transformed"]
    history["reward_names"] = tuple(name for name, _ in identity.get("rewards", {}).get("versions", ()))
    return Model(settings, files, tuple(identity["token_ids"]), checkpoint, directory.date(), **history)


def folder_model(name: str, overrides: Mapping[str, Any]) -> Model:
    return untrained_model(folder_settings(name, overrides))


def folder_settings(name: str, overrides: Mapping[str, Any]) -> Settings:
    """For a model, or an adapter on the base that it names. `name` is a folder or a Hub id."""
    values: dict[str, Any] = {"model.path": name}
    folder = Path(name).expanduser()
    recover(folder.absolute())
    if not folder.exists() and HUB_ID.fullmatch(name):
        folder = fetch_adapter(name) or folder
    if (folder / CONFIG_FILE).is_file():
        adapter, manifest = Adapter(folder), read_manifest(folder)
        values |= {"model.path": adapter.base, "lora.adapter": str(folder)}
        values |= {f"lora.{key}": manifest.get(key, False) for key in ("quantize_base", "double_quantize")}
        if "model.path" not in overrides:
            values["model.revision"] = adapter.revision
    elif "model.path" in overrides:
        raise UserError(f"model.path is for an adapter whose base has moved, and {name} is no adapter. Leave it out.")
    return _settings(values | dict(overrides))


def _settings(values: Mapping[str, Any]) -> Settings:
    config = default_config()
    override(config, values)
    return to_settings(config)
