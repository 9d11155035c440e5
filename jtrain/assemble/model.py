"""The model that a config names: its architecture and tokenizer."""

import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jtrain import messages
from jtrain.config.schema import BYTE_TOKENIZER, DataSettings, Settings
from jtrain.data.sandbox import MOST_SOURCE_CHARACTERS
from jtrain.data.templates import with_defaults
from jtrain.data.tokenizer import Tokenizer, byte_tokenizer, load_tokenizer
from jtrain.data.tokenizer_files import is_format_1
from jtrain.errors import UserError, suggest
from jtrain.files import read_json_object
from jtrain.hf.adapter import Adapter
from jtrain.hf.bitsandbytes import is_double_quantised
from jtrain.hf.export import listed_stop_ids
from jtrain.hf.hub import ModelSource, find_model
from jtrain.models.architecture import (
    Architecture,
    as_format_1_trained,
    parse_architecture,
    with_default_sizes,
    with_overrides,
)
from jtrain.train.run_directory import RunDirectory
from jtrain.train.stamped_folders import recover
from jtrain.train.stamps import STAMP, warn_of_changes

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
class ModelOutline:
    """What `config.json` and an adapter's config say."""

    source: ModelSource | None
    config: dict[str, Any]
    arch: Architecture
    adapter: Adapter | None
    stored_double: bool | None
    """Whether the stored weights are double quantised; None if they are dense."""


@dataclass(frozen=True)
class ModelFiles(ModelOutline):
    """Everything about a model but its weights."""

    generation_config: dict[str, Any]
    tokenizer: Tokenizer

    @property
    def stop_ids(self) -> list[int]:
        """Those that the model lists, and then its tokenizer's."""
        return list(dict.fromkeys([*listed_stop_ids(self.generation_config), self.tokenizer.eos_id]))

    def with_tokenizers_ids(self) -> "ModelFiles":
        """For a new model with a tokenizer of its own: the token ids in a borrowed config are another's."""
        tokenizer = self.tokenizer
        own = {"bos_token_id": next(iter(tokenizer.start_ids), None), "eos_token_id": tokenizer.eos_id}
        config, generation = (
            {name: value for name, value in fields.items() if not name.endswith("_token_id")} | own
            for fields in (self.config, self.generation_config)
        )
        generation = {name: value for name, value in generation.items() if value is not None}
        return dataclasses.replace(self, config=config, generation_config=generation)


def read_outline(settings: Settings) -> ModelOutline:
    """Reads no tokenizer, unless a new model takes its vocabulary from it."""
    model = settings.model
    if model.mode != "transformer":
        raise UserError(f"This command is for language models, and model.mode is {model.mode}.")
    if model.init == "pretrained" and not model.path:
        raise UserError("Set model.path to a model folder or a Hub id, or set model.init=random.")
    for folder in (Path(name).expanduser().absolute() for name in (model.path, settings.lora.adapter) if name):
        recover(folder)  # jtrain may have written it
        warn_of_changes(folder)
    adapter = Adapter(Path(settings.lora.adapter).expanduser()) if settings.lora.adapter else None
    source = find_model(model.path, model.revision) if model.path else None
    if source and not (model.init == "random" and model.config):
        source.require_model()
    config_file = Path(model.config).expanduser() if model.config else source.folder / "config.json" if source else None
    if config_file and not config_file.is_file():
        raise UserError(f"There is no {config_file}. Point model.path at a model folder, or set model.config.")
    if config_file:
        config = read_json_object(config_file)
        if _is_stored_in_format_1(config_file.parent):
            config = as_format_1_trained(config)
        config = with_default_sizes(config)
    else:  # left unset, transformers would take 32 key heads
        config = _NEW_QWEN2 | {"num_key_value_heads": model.architecture.num_attention_heads}
        if model.architecture.vocab_size is None:
            config["vocab_size"] = _read_tokenizer(settings, source, adapter, rows=None).size
    overrides = {name: value for name, value in dataclasses.asdict(model.architecture).items() if value is not None}
    config, origin = with_overrides(config, overrides), str(config_file or "model.architecture")
    arch = parse_architecture(config, origin)
    stored_double = is_double_quantised(config, origin) if model.init == "pretrained" else None
    return ModelOutline(source, config, arch, adapter, stored_double)


def read_model(settings: Settings) -> ModelFiles:
    _require_usable_texts(settings.data)
    outline = read_outline(settings)
    source, adapter, rows = outline.source, outline.adapter, outline.arch.vocab_size
    tokenizer = _read_tokenizer(settings, source, adapter, rows)
    if settings.data.add_tokens:
        tokenizer = tokenizer.with_tokens(settings.data.add_tokens)
    tokenizer = _with_template_defaults(tokenizer, settings.data)
    own_rows = {*tokenizer.new_tokens, *(adapter.spec.token_ids if adapter else ())}
    while rows in own_rows:
        rows += 1
    if tokenizer.size > rows:
        raise UserError(
            f"The tokenizer has {tokenizer.size} tokens, but the model has rows for {rows}. "
            "Set data.tokenizer to the model's own, or raise model.architecture.vocab_size for a new model."
        )
    config = {"eos_token_id": tokenizer.eos_id, **outline.config, "vocab_size": rows}
    generation = {name: config.get(name) for name in ("bos_token_id", "eos_token_id")}
    if source and (source.folder / "generation_config.json").is_file():
        generation |= read_json_object(source.folder / "generation_config.json")
    generation = {name: value for name, value in generation.items() if value is not None}
    arch = dataclasses.replace(outline.arch, vocab_size=rows)
    files = ModelFiles(source, config, arch, adapter, outline.stored_double, generation, tokenizer)
    return files.with_tokenizers_ids() if settings.model.init == "random" and settings.data.tokenizer else files


def _require_usable_texts(data: DataSettings) -> None:
    """These become part of the chat template, and so of every export."""
    for name in ("chat_template", "system", "template_vars"):
        text = json.dumps(getattr(data, name), ensure_ascii=False)
        if len(text) > MOST_SOURCE_CHARACTERS:
            raise UserError(
                f"data.{name} is longer than the limit of {MOST_SOURCE_CHARACTERS:,} characters. Shorten it."
            )
        is_path = name == "chat_template" and "{{" not in text and "{%" not in text
        if not is_path and re.search("[\ud800-\udfff]", text):
            raise UserError(f"data.{name} is not Unicode text. Check the terminal's encoding, or the file's.")


def _with_template_defaults(tokenizer: Tokenizer, data: DataSettings) -> Tokenizer:
    if not data.system and not data.template_vars:
        return tokenizer
    if not tokenizer.templates:
        key = "data.system" if data.system else "data.template_vars"
        raise UserError(f"{key} needs a chat template, and there is none. {tokenizer.template_advice()}")
    known, given = tokenizer.template_variables, data.template_vars or {}
    for name in sorted(given.keys() - known):
        advice = suggest(name, sorted(known)) if known else "It has none."
        messages.warn(f"data.template_vars has {name}, which is no variable of the chat template. {advice}")
    variables = {name: value for name, value in given.items() if name in known}
    return tokenizer.with_templates(with_defaults(tokenizer.templates, data.system, variables))


def _read_tokenizer(
    settings: Settings, source: ModelSource | None, adapter: Adapter | None, rows: int | None
) -> Tokenizer:
    data = settings.data
    if data.tokenizer == BYTE_TOKENIZER:
        return byte_tokenizer(data.chat_template)
    if data.tokenizer:
        path = Path(data.tokenizer).expanduser()
    elif adapter and (adapter.folder / "tokenizer.json").is_file():
        path = adapter.folder
    elif source:
        path = source.folder
    else:
        raise UserError(f"A new model needs a tokenizer. Set data.tokenizer to a tokenizer.json, or {BYTE_TOKENIZER}.")
    format_1 = _is_stored_in_format_1(path if path.is_dir() else path.parent)
    return load_tokenizer(path, data.chat_template, rows=rows, format_1=format_1)


def _is_stored_in_format_1(folder: Path) -> bool:
    """Whether it is a run's assets, or a trained model, whose configs may say more than training followed."""
    run = RunDirectory(folder.parent)
    is_ours = (folder / STAMP).is_file() or (folder.name == run.assets.folder.name and run.holds_run())
    return is_ours and is_format_1(folder)
