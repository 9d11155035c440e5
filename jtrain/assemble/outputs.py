"""What a run writes besides its log."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jtrain.assemble.folders import FolderWriter
from jtrain.assemble.model import ModelFiles
from jtrain.config.keys import KEYS
from jtrain.config.schema import DistributedSettings, Settings
from jtrain.data.rows import Rows
from jtrain.events import Event, make_event
from jtrain.files import digest, replacing_folder
from jtrain.hf import export
from jtrain.hf.weights import file_tensors
from jtrain.nn.lora import LoraSpec
from jtrain.nn.names import Weights
from jtrain.parallel import processes
from jtrain.train.checkpoints import Checkpoints
from jtrain.train.loop import Progress
from jtrain.train.run_directory import FORMAT_VERSION, RunDirectory, read_stamp


def resolved_config(settings: Settings, model: ModelFiles) -> dict[str, Any]:
    """As JSON that means the same from any folder, and after the Hub model has moved on."""
    config = json.loads(json.dumps(dataclasses.asdict(settings)))
    for name in (name for name, key in KEYS.items() if key.rules.is_path):
        section, leaf = name.split(".")
        value = config[section][leaf]
        if value and "\n" not in value and "{" not in value and Path(value).expanduser().exists():
            config[section][leaf] = str(Path(value).expanduser().absolute())
    config["training"]["distributed"] = dataclasses.asdict(DistributedSettings())  # of the launch, not of the run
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
    val_rows: Rows | None

    @property
    def path(self) -> Path:
        return self.directory.path

    def begin(self) -> Event:
        processes.on_primary(self._prepare_directory)
        header = {"format_version": FORMAT_VERSION, "config": self.config, "config_hash": digest(self.config)}
        return make_event("config", **header, data_fingerprint=self.identity["data"], **self.facts)

    def _prepare_directory(self) -> None:
        self.directory.write_config(self.config)
        self.checkpoints.tidy()
        tokenizer = self.model.tokenizer
        stop_ids = [*(tokenizer.end_of_turn_ids() if self.identity["chat"] else ()), tokenizer.eos_id]
        with replacing_folder(self.directory.assets) as folder:
            tokenizer.save(folder)
            export.write_model_config(folder, self.model.config, self.dtype)
            export.write_generation_config(folder, self.model.generation_config, stop_ids, tokenizer.pad_id)

    def checkpoint_metadata(self, progress: Progress) -> dict[str, Any]:
        fixed = {"config": self.config, "identity": self.identity, "total_steps": self.facts["total_steps"]}
        return fixed | {"precision": self.facts["precision"], "progress": dataclasses.asdict(progress)}

    def has_final(self, step: int) -> bool:
        return processes.on_primary(lambda: read_stamp(self.directory.final)).get("step") == step

    def write_final(self, weights: Weights, progress: Progress) -> None:
        self._export(self.directory.final, weights, progress.facts())

    def offer_best(self, weights: Weights, progress: Progress) -> None:
        assert self.val_rows is not None
        # The record lives in `best/` itself, which may be newer than the checkpoint that a run resumes from.
        best, measured_on = (
            processes.on_primary(lambda: read_stamp(self.directory.best)),
            digest(self.val_rows.corpus.fingerprint, self.val_rows.tokens),
        )
        if best.get("val_data") != measured_on or progress.val_loss < best["val_loss"]:
            self._export(self.directory.best, weights, progress.facts() | {"val_data": measured_on})

    def _export(self, destination: Path, weights: Weights, facts: dict[str, Any]) -> None:
        writer = FolderWriter(self.directory.assets, self.config, self.identity["base"], self.facts["precision"])
        if not processes.is_primary():
            for _ in file_tensors(weights):
                pass
        elif self.lora:
            writer.write_adapter(destination, file_tensors(weights), self.lora, facts)
        else:
            writer.write_model(destination, file_tensors(weights), self.dtype, facts)
