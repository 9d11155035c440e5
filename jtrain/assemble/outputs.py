"""What a run writes besides its log."""

import dataclasses
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jtrain.assemble.model import ModelFiles
from jtrain.config.keys import KEYS
from jtrain.config.schema import Settings
from jtrain.data.encoding import Kind
from jtrain.data.rows import Rows
from jtrain.errors import TrainingError, first_line
from jtrain.events import Event, make_event
from jtrain.files import digest, replacing_folder
from jtrain.hf import export
from jtrain.models.blueprint import Weights
from jtrain.nn.lora import LoraSpec
from jtrain.train.checkpoints import Checkpoints
from jtrain.train.loop import Progress
from jtrain.train.run_directory import FORMAT_VERSION, RunDirectory, read_stamp, stamped_folder


def resolved_config(settings: Settings, model: ModelFiles) -> dict[str, Any]:
    """As JSON that means the same from any folder, and after the Hub model has moved on."""
    config = json.loads(json.dumps(dataclasses.asdict(settings)))
    for name in (name for name, key in KEYS.items() if key.rules.is_path):
        section, leaf = name.split(".")
        value = config[section][leaf]
        if value and "\n" not in value and "{" not in value and Path(value).expanduser().exists():
            config[section][leaf] = str(Path(value).expanduser().absolute())
    if model.source:
        config["model"]["revision"] = model.source.commit
    return config


@dataclass(frozen=True)
class RunOutputs:
    directory: RunDirectory
    checkpoints: Checkpoints
    config: dict[str, Any]
    identity: dict[str, Any]
    facts: dict[str, Any]
    """For the `config` event."""
    model: ModelFiles
    lora: LoraSpec | None
    dtype: np.dtype
    train_rows: Rows
    val_rows: Rows | None

    @property
    def path(self) -> Path:
        return self.directory.path

    def begin(self) -> Event:
        self.directory.write_config(self.config)
        self.checkpoints.tidy()
        tokenizer = self.model.tokenizer
        is_chat = (self.train_rows.corpus.kinds == Kind.CONVERSATION).any()
        stop_ids = [*(tokenizer.end_of_turn_ids() if is_chat else ()), tokenizer.eos_id]
        with replacing_folder(self.directory.assets) as folder:
            tokenizer.save(folder)
            export.write_model_config(folder, self.model.config, self.dtype)
            export.write_generation_config(folder, self.model.generation_config, stop_ids, tokenizer.pad_id)
        header = {"format_version": FORMAT_VERSION, "config": self.config, "config_hash": digest(self.config)}
        return make_event("config", **header, data_fingerprint=self.identity["data"], **self.facts)

    def checkpoint_metadata(self, progress: Progress) -> dict[str, Any]:
        fixed = {"config": self.config, "identity": self.identity, "total_steps": self.facts["total_steps"]}
        return fixed | {"progress": dataclasses.asdict(progress)}

    def has_final(self, step: int) -> bool:
        return read_stamp(self.directory.final).get("step") == step

    def write_final(self, weights: Weights, step: int) -> None:
        self._export(self.directory.final, weights, step=step)

    def offer_best(self, weights: Weights, step: int, val_loss: float) -> None:
        assert self.val_rows is not None
        # The record lives in `best/` itself, which may be newer than the checkpoint that a run resumes from.
        best, measured_on = (
            read_stamp(self.directory.best),
            digest(self.val_rows.corpus.fingerprint, self.val_rows.tokens),
        )
        if best.get("val_data") != measured_on or val_loss < best["val_loss"]:
            self._export(self.directory.best, weights, step=step, val_loss=val_loss, val_data=measured_on)

    def _export(self, destination: Path, weights: Weights, **stamp: Any) -> None:
        try:
            with stamped_folder(destination, **stamp) as folder:
                shutil.copytree(self.directory.assets, folder, dirs_exist_ok=True)
                if self.lora and self.model.source:
                    (folder / "config.json").unlink()  # transformers would take the folder for a whole model
                    export.write_adapter(folder, weights, self.lora, self.model.source.name, self.model.source.commit)
                else:
                    export.write_model(folder, weights, self.dtype)
        except OSError as error:
            raise TrainingError(
                f"Writing {destination} failed: {first_line(error)}\nCheck the free space, then run the same command."
            ) from error
