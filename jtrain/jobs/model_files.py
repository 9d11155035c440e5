"""The model that a config names, but for its weights: architecture, tokenizer, and the LoRA settings that follow."""

import dataclasses
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jtrain import messages
from jtrain.config.schema import BYTE_TOKENIZER, DataSettings, LoraSettings, Settings
from jtrain.data.chat_sandbox import MOST_SOURCE_CHARACTERS
from jtrain.data.chat_template import with_defaults
from jtrain.data.tokenizer import MOST_AT_ONCE, Tokenizer, byte_tokenizer, load_tokenizer
from jtrain.data.tokenizer_config import is_format_1
from jtrain.errors import UserError, suggest
from jtrain.files import read_json_object
from jtrain.hf.adapter import Adapter
from jtrain.hf.export import listed_stop_ids
from jtrain.hf.hub import ModelSource, find_model
from jtrain.hf.load import is_double_quantised
from jtrain.hf.safetensors import FLOAT_TYPES
from jtrain.kernels.nf4.format import BLOCK
from jtrain.models.architecture import (
    Architecture,
    as_format_1_trained,
    parse_architecture,
    with_overrides,
)
from jtrain.models.families import unwrapped, with_default_sizes
from jtrain.models.lora import LoraSpec, expand_targets
from jtrain.run.directory import RunDirectory
from jtrain.run.model_folders import MANIFEST, recover, warn_of_changes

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
    """Of the language model."""
    wrapper: dict[str, Any] | None
    """What a multimodal model's config has around that."""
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

    def prompt_ids(self, prompt: str, *, chat: bool, system: str | None = None) -> list[int]:
        length, positions = len(prompt) + len(system or ""), self.arch.max_positions
        subject = f"The prompt {prompt[:30]!r}{'...' if len(prompt) > 30 else ''}"
        if length > MOST_AT_ONCE:
            raise UserError(f"{subject} is longer than the limit of {MOST_AT_ONCE:,} characters. Shorten it.")
        try:
            (prompt + (system or "")).encode()
        except UnicodeEncodeError:
            raise UserError("The prompt is not Unicode text. Check the terminal's encoding.") from None
        ids = self.tokenizer.encode_prompt(prompt, chat=chat, system=system, most=positions - 1)
        if ids is None:
            raise UserError(
                f"{subject} leaves no room for an answer within the model's limit of {positions} positions. "
                "Shorten it, or the system message."
            )
        return ids or [self.tokenizer.eos_id]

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
    config_file = source.folder / "config.json" if source else None
    if model.config:
        config_file = Path(model.config).expanduser()
    if config_file and not config_file.is_file():
        raise UserError(f"There is no {config_file}. Point model.path at a model folder, or set model.config.")
    wrapper = None
    if config_file:
        config, wrapper = unwrapped(read_json_object(config_file))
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
    # A new model has no vision tower.
    return ModelOutline(source, config, wrapper if model.init == "pretrained" else None, arch, adapter, stored_double)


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
    files = ModelFiles(source, config, outline.wrapper, arch, adapter, outline.stored_double, generation, tokenizer)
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
    is_ours = (folder / MANIFEST).is_file() or (folder.name == run.assets.folder.name and run.holds_run())
    return is_ours and is_format_1(folder)


def settle_lora(settings: Settings, model: ModelOutline) -> Settings:
    """Fills in the keys that an adapter, or a base that is stored quantised, decides."""
    lora = settings.lora
    if model.adapter:
        lora = _from_adapter(lora, model.adapter, model.arch)
    expand_targets(lora.target_modules, model.arch)
    if model.stored_double is not None:
        lora = dataclasses.replace(
            lora, quantize_base=True, double_quantize=lora.double_quantize or model.stored_double
        )
    obstacle = nf4_obstacle(model.arch)
    if lora.quantize_base and obstacle:
        raise UserError(f"{obstacle} Unset lora.quantize_base.")
    return dataclasses.replace(settings, lora=lora)


def nf4_obstacle(arch: Architecture) -> str | None:
    """Why the model's projections cannot be quantised, if they cannot."""
    net, experts = arch.delta_net, arch.experts
    for name, size, multiple in (
        ("hidden_size", arch.hidden_size, BLOCK),
        ("intermediate_size", arch.intermediate_size, BLOCK),
        ("the size of all query heads", arch.heads * arch.head_dim, BLOCK),
        ("the size of all key heads", arch.kv_heads * arch.head_dim, 16),  # the smallest tile of a GPU's matmul
        ("the size of all linear value heads", net.values if net else 0, BLOCK),
        ("the size of all linear key heads", net.keys if net else 0, 8),
        ("moe_intermediate_size", experts.intermediate_size if experts else 0, BLOCK),
        ("shared_expert_intermediate_size", experts.shared_size if experts else 0, BLOCK),
    ):
        if size % multiple:
            return f"NF4 needs {name} to be a multiple of {multiple}, not {size}."
    return None


def _from_adapter(lora: LoraSettings, adapter: Adapter, arch: Architecture) -> LoraSettings:
    spec = adapter.spec
    theirs = {
        "rank": spec.rank,
        "alpha": spec.alpha,
        "target_modules": spec.targets,
        "use_rslora": spec.rank_stabilised,
    }
    ours = dataclasses.asdict(lora) | {"target_modules": expand_targets(lora.target_modules, arch)}
    for name, value in theirs.items():
        if getattr(lora, name) != getattr(LoraSettings, name) and ours[name] != value:
            raise UserError(f"lora.{name} is {ours[name]}, but {adapter.folder} has {value}. Set it so, or unset it.")
    return dataclasses.replace(lora, **theirs)  # type: ignore[arg-type]


def require_trainable(settings: Settings, model: ModelOutline) -> None:
    lora = settings.lora
    _require_suited_experts(settings, model.arch)
    if lora.quantize_base and not lora.rank:
        cause = "lora.quantize_base is on" if model.stored_double is None else f"{settings.model.path} is quantised"
        raise UserError(f"{cause}, and 4-bit weights cannot train. Set lora.rank, for example to 16.")
    if lora.double_quantize and not lora.quantize_base:
        messages.warn("lora.double_quantize has no effect without lora.quantize_base.")
    elif not lora.rank and lora != LoraSettings():
        messages.warn("lora.rank is 0, so all weights train and the other lora keys have no effect.")


def _require_suited_experts(settings: Settings, arch: Architecture) -> None:
    training, lora = settings.training, lora_spec(settings.lora, arch)
    if arch.experts is None:
        has_other_model = settings.objective.teacher or settings.objective.reference
        is_set = {
            "training.router_aux_loss_coef": training.router_aux_loss_coef,
            "kernels.experts": settings.kernels.experts != "auto" and not has_other_model,
        }
        for name in (name for name in is_set if is_set[name]):
            raise UserError(f"{name} has no effect, because this {arch.family} has no experts. Unset it.")
    elif training.mixed_precision == "fp8":
        raise UserError(f"The experts of a {arch.family} have no FP8 matmul. Set training.mixed_precision=auto.")
    elif lora and lora.adapts_experts and lora.dropout:
        raise UserError("Adapters on experts take no dropout, here as in PEFT. Set lora.dropout=0.")


def lora_spec(lora: LoraSettings, arch: Architecture, token_ids: tuple[int, ...] = ()) -> LoraSpec | None:
    if not lora.rank:
        return None
    targets = expand_targets(lora.target_modules, arch)
    return dataclasses.replace(untargeted_spec(lora), targets=targets, token_ids=token_ids)


def untargeted_spec(lora: LoraSettings) -> LoraSpec:
    """What the settings say whatever the model is."""
    return LoraSpec(lora.rank, lora.alpha or 2 * lora.rank, (), lora.use_rslora, lora.dropout)


def given_token_ids(settings: Settings, model: ModelFiles) -> tuple[int, ...]:
    """The rows that train whatever the weights are: the adapter's first, then those of `data.add_tokens`."""
    added = (model.tokenizer.encode(token)[0] for token in settings.data.add_tokens)
    return tuple(dict.fromkeys([*(model.adapter.spec.token_ids if model.adapter else ()), *added]))


def require_positions(settings: Settings, arch: Architecture) -> None:
    if settings.data.seq_len <= arch.max_positions:
        return
    # A pretrained model has not learnt further positions, whatever its config is made to say.
    is_new = settings.model.init == "random"
    other = "raise model.architecture.max_position_embeddings" if is_new else "use a model with a longer context"
    raise UserError(
        f"data.seq_len ({settings.data.seq_len}) is more than the model's {arch.max_positions} positions. "
        f"Lower it, or {other}."
    )


def config_dtype(config: dict[str, Any]) -> np.dtype:
    """The type that a `config.json` names for its weights, or fp32."""
    named = config.get("dtype") or config.get("torch_dtype")
    return next((dtype for dtype in FLOAT_TYPES.values() if dtype.name == named), FLOAT_TYPES["F32"])
