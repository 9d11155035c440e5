"""Folders that transformers and PEFT load as they are."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jtrain.files import write_json
from jtrain.hf import tensors
from jtrain.hf.weights import file_tensors
from jtrain.models.architecture import FAMILIES
from jtrain.models.blueprint import Weights
from jtrain.nn.lora import LoraSpec


def write_model_config(folder: Path, config: Mapping[str, Any], dtype: np.dtype) -> None:
    written = {**config, "architectures": [FAMILIES[config["model_type"]].class_name]}
    written["dtype"] = written["torch_dtype"] = dtype.name  # as transformers 5 and 4 spell it
    if isinstance(rope := config.get("rope_parameters"), dict) and "rope_theta" in rope:
        written["rope_theta"] = rope["rope_theta"]  # transformers 4 would take 10,000 without a word
    write_json(folder / "config.json", written)


def write_generation_config(folder: Path, base: Mapping[str, Any], stop_ids: Iterable[int], pad_id: int) -> None:
    """Keeps the base model's settings, and adds the tokens that the training data ends on."""
    inherited = base.get("eos_token_id")
    inherited = [] if inherited is None else inherited if isinstance(inherited, list) else [inherited]
    config = {"pad_token_id": pad_id, **base, "eos_token_id": list(dict.fromkeys([*stop_ids, *inherited]))}
    config.pop("_from_model_config", None)  # with it, transformers may prefer config.json's stop token
    write_json(folder / "generation_config.json", config)


def write_model(folder: Path, weights: Weights, dtype: np.dtype) -> None:
    tensors.write_sharded(folder, file_tensors(weights, dtype))


def peft_name(file_name: str) -> str:
    return "base_model.model." + file_name.replace(".adapter.a", ".lora_A.weight").replace(
        ".adapter.b", ".lora_B.weight"
    )


def write_adapter(folder: Path, weights: Weights, spec: LoraSpec, base: str, revision: str | None) -> None:
    named = {peft_name(name): tensor for name, tensor in file_tensors(weights, np.dtype(np.float32))}
    tensors.write_file(folder / "adapter_model.safetensors", named)
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": spec.rank,
        "lora_alpha": int(spec.alpha) if spec.alpha == int(spec.alpha) else spec.alpha,
        "target_modules": spec.targets,
        "bias": "none",
        "inference_mode": True,
    }
    write_json(folder / "adapter_config.json", config)
