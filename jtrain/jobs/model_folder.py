"""A trained model as a folder: `final/`, `best/`, or what `export` makes."""

import collections
import contextlib
import shlex
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

import jtrain
from jtrain import messages
from jtrain.data.tokenizer import load_tokenizer
from jtrain.errors import TrainingError
from jtrain.files import read_json_object
from jtrain.hf import safetensors as tensors
from jtrain.hf.adapter import vllm_obstacle, vllm_rank_flag, write_adapter
from jtrain.hf.export import (
    adapter_usage,
    as_stored,
    in_multimodal,
    model_usage,
    rounded,
    write_generation_config,
    write_model_card,
    write_model_config,
)
from jtrain.hf.hub import PROCESSOR_FILES
from jtrain.hf.load import Pretrained, file_tensors
from jtrain.jobs.model_files import ModelFiles
from jtrain.kernels.rounding import round_master
from jtrain.models.families import wrapped
from jtrain.models.lora import LoraSpec
from jtrain.models.spec import ModelSpec
from jtrain.parallel import processes
from jtrain.parameters import Weights
from jtrain.run.model_folders import writing_folder

_LABELS = {
    "step": "Steps",
    "tokens": "Tokens",
    "initial_val_loss": "Validation loss before",
    "val_loss": "Validation loss",
}


def write_assets(folder: Path, model: ModelFiles, dtype: np.dtype, is_chat: bool, check: bool = True) -> None:
    """The tokenizer and the configs that go into every folder. To `check` the tokenizer is to read it back."""
    tokenizer = model.tokenizer
    tokenizer.save(folder, model.arch.family)
    write_model_config(folder, wrapped(model.config, model.wrapper), dtype)
    for name in PROCESSOR_FILES:
        if model.wrapper and model.source and (model.source.folder / name).is_file():
            shutil.copyfile(model.source.folder / name, folder / name)
    stop_ids = [*(tokenizer.end_of_turn_ids() if is_chat else ()), tokenizer.eos_id]
    write_generation_config(folder, model.generation_config, stop_ids, tokenizer.pad_id)
    difference = tokenizer.difference_from(load_tokenizer(folder)) if check else None
    if difference:
        messages.warn(
            f"Read as transformers reads it, the exported tokenizer differs from training's in {difference}. Train "
            "with a tokenizer.json that has each token of its config among its added_tokens, and no BPE dropout."
        )


def note_vllm_limits(run: Path, config: Mapping[str, Any], spec: LoraSpec) -> None:
    """For the adapter of the run in `run`, whose resolved config is `config`."""
    obstacle = vllm_obstacle(spec, config)
    if obstacle:
        command = f"jtrain export {shlex.quote(str(run))} OUT_DIR --merge"
        messages.note(f"vLLM cannot serve this adapter, because {obstacle}. Serve the result of `{command}` instead.")
    elif vllm_rank_flag(spec.rank):
        messages.note(f"vLLM needs {vllm_rank_flag(spec.rank)} for this adapter. Its README.md has the whole command.")


@dataclass(frozen=True)
class FolderWriter:
    write_assets: Callable[[Path], None]
    config: Mapping[str, Any]
    """The run's, resolved."""
    base_fingerprint: str | None
    precision: str
    """Of the run's arithmetic."""
    rounds_to_nearest: bool = False
    """How that arithmetic took the weights."""
    is_of_a_run: bool = True
    """If not, `config` says nothing of how it was trained."""

    def write_trained(
        self,
        destination: Path,
        weights: Weights,
        spec: ModelSpec,
        dtype: np.dtype,
        facts: Mapping[str, Any],
        base: Pretrained | None,
    ) -> None:
        """The adapter, or else the whole model. Every process calls it to all-gather the weights, and one writes."""
        named = file_tensors(weights, spec.parameters)
        try:
            if processes.is_primary() and spec.lora:
                self.write_adapter(destination, named, spec.lora, facts)
            elif processes.is_primary():
                self.write_model(destination, named, dtype, facts, base)
        except TrainingError:
            collections.deque(named, maxlen=0)  # the other processes are still gathering
            raise
        collections.deque(named, maxlen=0)

    def write_model(
        self,
        destination: Path,
        named: Iterable[tuple[str, np.ndarray]],
        dtype: np.dtype,
        facts: Mapping[str, Any],
        base: Pretrained | None,
    ) -> None:
        # A full run in bf16 is written as it computed, so that this is the model that was validated.
        # A dequantised base lies between bf16's values anyway.
        lora, in_bf16 = self.config["lora"], self.precision in ("bfloat16", "float8")
        stochastic = not lora["quantize_base"] if lora["rank"] else not in_bf16
        if in_bf16 and dtype == jnp.bfloat16 and not (lora["rank"] or self.rounds_to_nearest):
            named = ((name, round_master(x, dtype) if x.ndim >= 2 and tensors.is_finite(x) else x) for name, x in named)

        def dtype_of(name: str, tensor: np.ndarray) -> np.dtype:
            """Qwen3.5 comes with its decay rates in fp32."""
            return (
                tensor.dtype if base and base.dtype == dtype and tensor.ndim == 1 and base.is_in_fp32(name) else dtype
            )

        with self._folder(destination, facts, adapter=None) as folder:
            config = read_json_object(folder / "config.json")
            write_model_config(folder, config, dtype)
            named = ((name, rounded(name, x, dtype_of(name, x), stochastic)) for name, x in named)
            tensors.write_sharded(folder, as_stored(named, base, is_multimodal="text_config" in config))

    def write_adapter(
        self, destination: Path, named: Iterable[tuple[str, np.ndarray]], spec: LoraSpec, facts: Mapping[str, Any]
    ) -> None:
        model, lora = self.config["model"], self.config["lora"]
        base = {"base": self.base_fingerprint} | {key: lora[key] for key in ("quantize_base", "double_quantize")}
        with self._folder(destination, {**facts, **base}, adapter=spec) as folder:
            trained = dict(named)
            # PEFT and vLLM match names to the class that was loaded, text alone or whole, and pass over the others.
            if "text_config" in read_json_object(folder / "config.json"):
                trained |= {in_multimodal(name): tensor for name, tensor in trained.items()}
            (folder / "config.json").unlink()  # transformers would take the folder for a whole model
            write_adapter(folder, trained, spec, model["path"], model["revision"])

    @contextlib.contextmanager
    def _folder(self, destination: Path, facts: Mapping[str, Any], adapter: LoraSpec | None) -> Iterator[Path]:
        shown = {label: facts.get(name) for name, label in _LABELS.items()} | {"jtrain": jtrain.__version__}
        with writing_folder(destination, **facts) as folder:
            self.write_assets(folder)
            usage = model_usage()
            if adapter:
                usage = adapter_usage(adapter, self.config, read_json_object(folder / "config.json"), self.precision)
            write_model_card(folder, self.config, shown, usage, adapter is not None, self.is_of_a_run)
            yield folder
