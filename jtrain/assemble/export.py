"""From a run to an adapter, a model, or the two merged, for transformers or for llama.cpp."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from jtrain import messages
from jtrain.assemble.folders import FolderWriter
from jtrain.assemble.loaded import folder_model, trained_model
from jtrain.errors import UserError
from jtrain.hf.merge import merged_tensors
from jtrain.hf.weights import file_shapes, file_tensors
from jtrain.models.blueprint import count, size_in_bytes
from jtrain.parallel.plan import ShardingPlan
from jtrain.train.progress import Progress
from jtrain.train.reports import Evaluation
from jtrain.train.run_directory import RunDirectory, read_stamp, stamped_folder

GGUF_NAME = "model.gguf"
_CHECK_FLOPS = 1e13  # a minute or two on two cores
_ON_CPU = {"training.mixed_precision": "auto", "kernels.attention": "auto", "kernels.nf4": "auto"}


class Export:
    def __init__(self, directory: RunDirectory, overrides: Mapping[str, Any], best: bool) -> None:
        self._run = self._model = trained_model(directory, _ON_CPU | dict(overrides))
        assert self._run.checkpoint is not None
        saved = self._run.checkpoint.metadata
        self._facts = Progress(**saved["progress"]).facts()
        if best:
            if not directory.best.is_dir():
                raise UserError(f"{directory.path} has no best/, because it was never validated. Leave out --best.")
            where = {name: value for name, value in overrides.items() if name.startswith("model.")}
            self._facts, self._model = read_stamp(directory.best), folder_model(str(directory.best), where)
        config = saved["config"] | {"model": dataclasses.asdict(self._run.settings.model)}
        arithmetic = saved["precision"], self._run.checkpoint.rounds_to_nearest
        self._writer = FolderWriter(directory.assets, config, saved["identity"]["base"], *arithmetic)
        self._shapes = ShardingPlan(jax.devices()[:1]).placed(self._model.blueprint.trainable)
        self.lora, self.step = self._run.blueprint.lora, self._facts["step"]
        self.is_quantised = self._run.settings.lora.quantize_base

    def write_adapter(self, destination: Path) -> None:
        assert self.lora is not None
        self._writer.write_adapter(destination, file_tensors(self._model.weights(self._shapes)), self.lora, self._facts)

    def write_model(self, destination: Path, dtype: np.dtype | None, dequantised: bool) -> None:
        """`dequantised` merges a QLoRA adapter into the base that it was trained against."""
        self._writer.write_model(destination, self._whole_model(dequantised), dtype or self._run.dtype, self._facts)

    def write_gguf(self, destination: Path, file_type: str, dequantised: bool) -> None:
        from jtrain.serving import gguf_file, ollama, vocabulary  # the extra gguf

        files, shapes = self._run.files, file_shapes(self._model.blueprint.base)
        gguf_file.require_supported(files.arch)
        tokens = vocabulary.Vocabulary(files.tokenizer, files.arch.vocab_size, files.stop_ids)
        modelfile = ollama.modelfile(GGUF_NAME, files.tokenizer, files.stop_ids, self._run.is_for_chat)
        with stamped_folder(destination, **self._facts) as folder:
            named = self._whole_model(dequantised)
            gguf_file.write_gguf(folder / GGUF_NAME, destination.name, files.arch, tokens, shapes, named, file_type)
            (folder / "Modelfile").write_text(modelfile, encoding="utf-8")

    def _whole_model(self, dequantised: bool) -> Iterator[tuple[str, np.ndarray]]:
        """In the order of the blueprint."""
        model = self._model
        if self.lora and model.base:
            double = model.settings.lora.double_quantize if self.is_quantised and dequantised else None
            return merged_tensors(model.blueprint, model.base, model.weights(self._shapes), double)
        arrays = (model.weights({name: self._shapes[name]}) for name in model.blueprint.base)
        return (pair for array in arrays for pair in file_tensors(array))

    def losses_around_merge(self, merged: Path, most_rows: int | None) -> tuple[Evaluation, Evaluation] | None:
        """On the first rows of the validation data: by default, as many as a CPU manages in a few minutes."""
        try:
            rows = self._run.validation_rows()
        except UserError as error:
            messages.warn(f"The merge is not checked. {error}")
            return None
        if rows is None:
            messages.note("The merge is not checked, because the run has no validation data. Pass --config.data.val.")
            return None
        size = size_in_bytes(self._run.blueprint.base)
        if 1.25 * size > psutil.virtual_memory().available:
            messages.warn(f"The merge is not checked, because its {size / 2**30:.1f} GiB in fp32 do not fit in memory.")
            return None
        affordable = int(_CHECK_FLOPS / (2 * count(self._run.blueprint.base) * rows.width))
        if (limit := most_rows or max(affordable, 1)) < len(rows):
            messages.note(f"Checking the merge on {limit} of the {len(rows)} validation rows; see --val-rows.")
            rows = rows.first(limit)
        return self._model.evaluate(rows, batch_size=1), folder_model(str(merged), {}).evaluate(rows, batch_size=1)
