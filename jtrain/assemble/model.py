"""The model that a config names: its architecture, tokenizer and weights."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jtrain import messages
from jtrain.config.schema import BYTE_TOKENIZER, LoraSettings, Settings
from jtrain.data.tokenizer import Tokenizer, byte_tokenizer, load_tokenizer
from jtrain.errors import UserError
from jtrain.files import read_json_object
from jtrain.hf.hub import ModelSource, find_model
from jtrain.hf.tensors import FLOAT_TYPES, TensorFiles
from jtrain.hf.weights import check_tensors, load_weights, stored_dtype
from jtrain.models.architecture import Architecture, parse_architecture, with_overrides
from jtrain.models.blueprint import Blueprint, Weights
from jtrain.nn.lora import LoraSpec, expand_targets

_NEW_QWEN2 = {
    "model_type": "qwen2",
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "use_sliding_window": False,
}


@dataclass(frozen=True)
class ModelFiles:
    """Everything about a model but its weights."""

    source: ModelSource | None
    config: dict[str, Any]
    generation_config: dict[str, Any]
    arch: Architecture
    tokenizer: Tokenizer


def read_model(settings: Settings) -> ModelFiles:
    model = settings.model
    source = find_model(model.path, model.revision) if model.path else None
    config_file = Path(model.config).expanduser() if model.config else source.folder / "config.json" if source else None
    if config_file and not config_file.is_file():
        raise UserError(f"There is no {config_file}. Point model.path at a model folder, or set model.config.")
    config = read_json_object(config_file) if config_file else None
    overrides = {name: value for name, value in dataclasses.asdict(model.architecture).items() if value is not None}
    origin = str(config_file or "model.architecture")
    if config is not None:  # before the tokenizer, so that an unsupported model is reported as that
        parse_architecture(with_overrides(config, overrides), origin)
    tokenizer = _read_tokenizer(settings, source)
    if config is None:
        config = _NEW_QWEN2 | {"vocab_size": tokenizer.size, "eos_token_id": tokenizer.eos_id}
        config["num_key_value_heads"] = model.architecture.num_attention_heads  # transformers would take 32
    config = with_overrides(config, overrides)
    arch = parse_architecture(config, origin)
    if tokenizer.size > arch.vocab_size:
        raise UserError(
            f"The tokenizer has {tokenizer.size} tokens, but the model has rows for {arch.vocab_size}. "
            "Set data.tokenizer to the model's own, or raise model.architecture.vocab_size for a new model."
        )
    if settings.data.seq_len > arch.max_positions:
        raise UserError(
            f"data.seq_len ({settings.data.seq_len}) is more than the model's {arch.max_positions} positions. "
            "Lower it, or raise model.architecture.max_position_embeddings."
        )
    generation = {name: config[name] for name in ("bos_token_id", "eos_token_id") if config.get(name) is not None}
    if source and (source.folder / "generation_config.json").is_file():
        generation |= read_json_object(source.folder / "generation_config.json")
    return ModelFiles(source, config, generation, arch, tokenizer)


def _read_tokenizer(settings: Settings, source: ModelSource | None) -> Tokenizer:
    data = settings.data
    if data.tokenizer == BYTE_TOKENIZER:
        return byte_tokenizer(data.chat_template)
    if data.tokenizer:
        return load_tokenizer(Path(data.tokenizer).expanduser(), data.chat_template)
    if source is None:
        raise UserError(f"A new model needs a tokenizer. Set data.tokenizer to a tokenizer.json, or {BYTE_TOKENIZER}.")
    return load_tokenizer(source.folder, data.chat_template)


def lora_spec(lora: LoraSettings) -> LoraSpec | None:
    targets = expand_targets(lora.target_modules)
    if not lora.rank and lora != LoraSettings():
        messages.warn("lora.rank is 0, so all weights train and the other lora keys have no effect.")
    return LoraSpec(lora.rank, lora.alpha or 2 * lora.rank, targets) if lora.rank else None


def open_base(settings: Settings, source: ModelSource | None, blueprint: Blueprint) -> TensorFiles | None:
    """The pretrained weights, checked but not yet read; None for a new model."""
    if settings.model.init == "random" or source is None:
        return None
    files = TensorFiles(source.fetch_weights())
    check_tensors(files, blueprint.base)
    return files


def export_dtype(config: dict[str, Any], base: TensorFiles | None) -> np.dtype:
    """That of the base's weights; for a new model, what its config names, or fp32."""
    if base:
        return stored_dtype(base)
    named = config.get("dtype") or config.get("torch_dtype")
    return next((dtype for dtype in FLOAT_TYPES.values() if dtype.name == named), FLOAT_TYPES["F32"])


def first_weights(wanted: Weights, blueprint: Blueprint, base: TensorFiles | None, seed: int) -> Weights:
    """The `wanted` arrays before training: from the base where it has them, else new."""
    stored = {name: spec for name, spec in wanted.items() if base and name in blueprint.base}
    shardings = {name: spec.sharding for name, spec in wanted.items() if name not in stored}
    weights = load_weights(base.read, stored) if base else {}
    if shardings:
        weights |= jax.jit(lambda seed: blueprint.initial(shardings, jax.random.key(seed)), out_shardings=shardings)(
            np.uint32(seed)
        )
    return weights
