"""From a run to an adapter, a model, or the two merged, for transformers or for llama.cpp."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from jtrain import messages
from jtrain.config.schema import ModelSettings, Settings
from jtrain.errors import UserError
from jtrain.hf.adapter import Adapter
from jtrain.hf.export import merged_tensors
from jtrain.hf.load import file_tensors
from jtrain.jobs.model import folder_model, newest_checkpoint, trained_model
from jtrain.jobs.model_files import read_model
from jtrain.jobs.model_folder import FolderWriter, note_vllm_limits, write_assets
from jtrain.parallel.layout import Layout
from jtrain.parameters import count, file_shapes, size_in_bytes
from jtrain.run import model_folders
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.directory import RunDirectory
from jtrain.run.model_folders import recover, writing_folder
from jtrain.run.resume import Progress
from jtrain.train.metrics import Evaluation

GGUF_NAME = "model.gguf"
_CHECK_FLOPS = 1e13  # a minute or two on two cores
_ON_CPU = {"training.mixed_precision": "auto", "kernels.attention": "auto", "kernels.nf4": "auto"}


class Export:
    def __init__(self, directory: RunDirectory, overrides: Mapping[str, Any], best: bool) -> None:
        checkpoint = newest_checkpoint(directory)
        self._facts = Progress.of(checkpoint.metadata).facts()
        self._best = _sound_best(directory) if best else None
        if self._best:
            checkpoint = _as_of_best(directory, checkpoint, self._best)
            self._facts = {name: self._best.get(name) for name in self._facts}
        self._run = self._model = trained_model(directory, _ON_CPU | dict(overrides), checkpoint)
        saved, base = checkpoint.metadata, self._run.settings.model
        if best:
            where = {"model.path": base.path, "model.revision": base.revision} if self._run.spec.lora else {}
            where |= {name: value for name, value in overrides.items() if name.startswith("model.")}
            self._model = folder_model(str(directory.best), where)
        self._directory, self._is_chat = directory, saved["identity"]["chat"]
        # As trained: the overrides are for the check of a merge.
        assert self._run.files.source is not None
        self._files = read_model(Settings(ModelSettings(path=str(self._run.files.source.folder))))
        config = saved["config"] | {"model": dataclasses.asdict(base)}
        if config["model"]["init"] == "random" and config["data"]["tokenizer"]:
            self._files = self._files.with_tokenizers_ids()
        # Written anew, because the run's own may be in an older format.
        assets = functools.partial(write_assets, model=self._files, dtype=self._run.dtype, is_chat=self._is_chat)
        arithmetic = saved["precision"], checkpoint.rounds_to_nearest
        self._writer = FolderWriter(assets, config, saved["identity"]["base"], *arithmetic)
        self._shapes = Layout.of(jax.devices()[:1]).placed(self._model.spec.trainable)
        self.lora, self.step = self._run.spec.lora, self._facts["step"]
        self.is_quantised = self._run.settings.lora.quantize_base

    def write_adapter(self, destination: Path) -> None:
        assert self.lora is not None
        named = self._of_one_step(file_tensors(self._model.weights(self._shapes), self._model.spec.parameters))
        self._writer.write_adapter(destination, named, self.lora, self._facts)
        note_vllm_limits(self._directory.path, self._writer.config, self.lora)

    def write_model(self, destination: Path, dtype: np.dtype | None, dequantised: bool) -> None:
        """`dequantised` merges a QLoRA adapter into the base that it was trained against."""
        named = self._of_one_step(self._whole_model(dequantised))
        self._writer.write_model(destination, named, dtype or self._run.dtype, self._facts)

    def _of_one_step(self, named: Iterator[tuple[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
        """A run that is still going may replace `best/` between two tensors."""
        for pair in named:
            if self._best:
                recover(self._directory.best)
                if model_folders.manifest_or_empty(self._directory.best) != self._best:
                    raise UserError(f"{self._directory.best} was replaced while it was read. Run the same command.")
            yield pair

    def write_gguf(self, destination: Path, file_type: str, dequantised: bool) -> None:
        from jtrain.hf import gguf  # it needs an optional package

        files, shapes = self._files, file_shapes(self._model.spec.base)
        gguf.require_supported(files.arch)
        stop_ids = list(dict.fromkeys([*(files.tokenizer.end_of_turn_ids() if self._is_chat else ()), *files.stop_ids]))
        tokens = gguf.Vocabulary(files.tokenizer, files.arch.vocab_size, stop_ids)
        modelfile = gguf.modelfile(GGUF_NAME, files.tokenizer, stop_ids, self._run.is_for_chat)
        with writing_folder(destination, **self._facts) as folder:
            named = self._of_one_step(self._whole_model(dequantised))
            gguf.write_gguf(folder / GGUF_NAME, destination.name, files.arch, tokens, shapes, named, file_type)
            (folder / "Modelfile").write_text(modelfile, encoding="utf-8")

    def _whole_model(self, dequantised: bool) -> Iterator[tuple[str, np.ndarray]]:
        """In the order of the model's parameters."""
        model = self._model
        if self.lora and model.base:
            double = model.settings.lora.double_quantize if self.is_quantised and dequantised else None
            return merged_tensors(model.spec, model.base, model.weights(self._shapes), double)
        arrays = (model.weights({name: self._shapes[name]}) for name in model.spec.base)
        return (pair for array in arrays for pair in file_tensors(array, model.spec.parameters))

    def losses_around_merge(self, merged: Path, most: int | None) -> tuple[Evaluation, Evaluation] | None:
        """On the first sequences of the validation data: by default, as many as a CPU manages in a few minutes."""
        try:
            sequences = self._run.validation_sequences()
        except UserError as error:
            messages.warn(f"The merge is not checked. {error}")
            return None
        if sequences is None:
            messages.note("The merge is not checked, because the run has no validation data. Pass --config.data.val.")
            return None
        size = size_in_bytes(self._run.spec.base)
        if 1.25 * size > psutil.virtual_memory().available:
            messages.warn(f"The merge is not checked, because its {size / 2**30:.1f} GiB in fp32 do not fit in memory.")
            return None
        affordable = int(_CHECK_FLOPS / (2 * count(self._run.spec.base) * sequences.seq_len))
        limit = most or max(affordable, 1)
        if limit < len(sequences):
            messages.note(
                f"Checking the merge on {limit} of the {len(sequences)} validation sequences; see --val-rows."
            )
            sequences = sequences.first(limit)
        return self._model.evaluate(sequences, batch_size=1), folder_model(str(merged), {}).evaluate(
            sequences, batch_size=1
        )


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
