"""From any source to an adapter, a model, or the two merged, for transformers or for llama.cpp."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil

from jtrain import messages
from jtrain.commands.export_options import GGUF_TYPES, ExportOptions
from jtrain.config.schema import ModelSettings, Settings
from jtrain.errors import UserError
from jtrain.files import require_local
from jtrain.hf.export import merged_tensors
from jtrain.hf.load import file_tensors
from jtrain.hf.safetensors import FLOAT_TYPES
from jtrain.jobs.model_files import read_model
from jtrain.jobs.model_folder import FolderWriter, note_vllm_limits, write_assets
from jtrain.jobs.source import Source, folder_model
from jtrain.messages import gib
from jtrain.parallel.layout import Layout
from jtrain.parameters import count, file_shapes, size_in_bytes
from jtrain.run import model_folders
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.model_folders import recover, writing_folder
from jtrain.run.resume import Progress, resolved_config
from jtrain.train.metrics import Evaluation

GGUF_NAME = "model.gguf"
_NO_REPLIES = "That takes records with replies, in a form for SFT. Pass --config.data.val."
_CHECK_FLOPS = 1e13  # a minute or two on two cores
_ON_CPU = {
    "training.mixed_precision": "auto",
    "kernels.attention": "auto",
    "kernels.nf4": "auto",
    "kernels.experts": "auto",
}


def vacant_folder(name: str) -> Path:
    require_local(name, "OUT_DIR")
    destination = Path(name).expanduser().resolve()
    if not model_folders.is_vacant(destination):
        raise UserError(f"{destination} exists and is not empty. Choose another folder, or remove it.")
    return destination


class Export:
    def __init__(self, source: Source, overrides: Mapping[str, Any]) -> None:
        overrides, checkpoint = _ON_CPU | dict(overrides), source.checkpoint
        self._source, self._model = source, source.model(overrides)
        # `best/` is stored in the base's type, and the run says what that is without reading the base.
        self._run = source._replace(best=None).model(overrides) if source.best else self._model
        if not self._model.spec.lora and any(name.startswith("lora.") for name in overrides):
            raise UserError(
                "An export is never quantised to NF4. The lora keys only say what an adapter was trained on."
            )
        if checkpoint:
            self._of_checkpoint(checkpoint)
        else:
            self._of_folder()
        self._shapes = Layout.of(jax.local_devices(backend="cpu")[:1]).placed(self._model.spec.trainable)
        self.lora, self._is_quantised = self._run.spec.lora, self._run.settings.lora.quantize_base

    def _of_checkpoint(self, checkpoint: Checkpoint) -> None:
        saved, run, best = checkpoint.metadata, self._run, self._source.best
        facts = Progress.of(saved).facts()
        self._facts, self._is_chat = (
            {name: best.get(name) for name in facts} if best else facts,
            saved["identity"]["chat"],
        )
        # As trained: the overrides are for the check of a merge.
        assert run.files.source is not None
        self._files = read_model(Settings(ModelSettings(path=str(run.files.source.folder))))
        config = saved["config"] | {"model": dataclasses.asdict(run.settings.model)}
        if config["model"]["init"] == "random" and config["data"]["tokenizer"]:
            self._files = self._files.with_tokenizers_ids()
        arithmetic = saved["precision"], checkpoint.rounds_to_nearest
        self._writer = FolderWriter(self._write_assets, config, saved["identity"]["base"], *arithmetic)

    def _of_folder(self) -> None:
        model = self._model
        assert model.base is not None and model.files.source is not None
        manifest = model_folders.manifest_or_empty((model.files.adapter or model.files.source).folder)
        self._facts = {name: manifest.get(name) for name in Progress().facts()}
        self._files, self._is_chat, config = model.files, model.is_for_chat, resolved_config(model.settings)
        config["model"]["revision"] = model.files.source.commit
        base, precision = (model.base.files.fingerprint(), "bfloat16") if model.spec.lora else (None, "float32")
        self._writer = FolderWriter(self._write_assets, config, base, precision, is_of_a_run=False)

    def _write_assets(self, folder: Path) -> None:
        """Anew, because the source's own may be in an older format."""
        write_assets(folder, self._files, self._run.dtype, self._is_chat)

    def write(self, destination: Path, options: ExportOptions) -> str:
        """Returns a sentence on what it has written."""
        step, dequantised = self._facts["step"], not options.original_base
        origin = f"of {self._source.name}" if step is None else f"of step {step}"
        if options.original_base and not (self.lora and self._is_quantised):
            raise UserError("--original-base is for a QLoRA run, and this base was never quantised. Leave it out.")
        if options.is_gguf:
            self._write_gguf(destination, GGUF_TYPES[options.dtype], dequantised)
            return f"The model {origin} is {destination / GGUF_NAME}, beside a Modelfile."
        if self.lora and not options.merge:
            if options.dtype not in (None, "float32"):
                raise UserError("An adapter is always written in float32. Leave out --dtype, or add --merge.")
            named = self._of_one_step(file_tensors(self._model.weights(self._shapes), self._model.spec.parameters))
            self._writer.write_adapter(destination, named, self.lora, self._facts)
            note_vllm_limits(Path(self._source.name), self._writer.config, self.lora)
            return f"The adapter {origin} is in {destination}"
        if options.merge and not self.lora:
            messages.note("This model has no adapter, so there is nothing to merge.")
        dtype = next((dtype for dtype in FLOAT_TYPES.values() if dtype.name == options.dtype), self._run.dtype)
        named = self._of_one_step(self._whole_model(dequantised))
        self._writer.write_model(destination, named, dtype, self._facts, self._model.exported_base)
        return f"The model {origin} is in {destination}"

    def _of_one_step(self, named: Iterator[tuple[str, np.ndarray]]) -> Iterator[tuple[str, np.ndarray]]:
        """A run that is still going may replace `best/` between two tensors."""
        directory, best = self._source.directory, self._source.best
        for pair in named:
            if directory and best:
                recover(directory.best)
                if model_folders.manifest_or_empty(directory.best) != best:
                    raise UserError(f"{directory.best} was replaced while it was read. Run the same command.")
            yield pair

    def _write_gguf(self, destination: Path, file_type: str, dequantised: bool) -> None:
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
        """In the order of the model's parameters. `dequantised` merges into the base that QLoRA trained against."""
        model = self._model
        if self.lora and model.base:
            double = model.settings.lora.double_quantize if self._is_quantised and dequantised else None
            return merged_tensors(model.spec, model.base, model.weights(self._shapes), double)
        if model.base:
            base = model.base
            return ((name, base.read(name).astype(np.float32)) for name in file_shapes(model.spec.base))
        largest = max(map(size_in_bytes, self._shapes.values()))
        if largest > psutil.virtual_memory().available:
            raise UserError(
                f"A checkpoint is read one weight of all layers at a time, and the largest needs {gib(largest)}, which "
                "this host has not free. Export the run's final/ or best/ folder, or use a larger host."
            )
        names, parameters = model.spec.base, model.spec.parameters
        return (pair for name in names for pair in file_tensors(model.weights({name: self._shapes[name]}), parameters))

    def losses_around_merge(self, merged: Path, most: int | None) -> tuple[Evaluation, Evaluation] | None:
        """On the first sequences of the validation data: by default, as many as a CPU manages in a few minutes."""
        try:
            sequences = self._run.data().val
        except UserError as error:
            why = _NO_REPLIES if self._run.settings.objective.samples else error
            messages.warn(f"The merge is not checked. {why}")
            return None
        if sequences is None:
            messages.note("The merge is not checked, because there is no validation data. Pass --config.data.val.")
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
        before = self._model.evaluate(sequences, batch_size=1)
        return before, folder_model(str(merged), {}).evaluate(sequences, batch_size=1)
