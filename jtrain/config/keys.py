"""The schema as a flat table of dotted keys: finding a key, checking a value, and turning a config into `Settings`."""

import ast
import contextlib
import dataclasses
import difflib
import json
import math
import numbers
import os
import re
import typing
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from jtrain.config.schema import Rules, Settings
from jtrain.errors import UserError, suggest

TEMPLATE_VARS = "data.template_vars"
"""The one key whose value is a mapping, with names of the user's."""

# Limits on YAML, in which a few lines of aliases can stand for gigabytes.
MOST_CHARACTERS = 1 << 22
_MAX_VALUES = 100_000
_MAX_DEPTH = 100

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list of texts",
    dict: "a mapping such as {name: value}",
}

# The names that transformers, TRL, PEFT, Axolotl, LLaMA-Factory, torchtune and nanoGPT have for our keys.
_PEERS_NAMES = {
    "model.path": "model_name_or_path model_name model_id base_model pretrained_model_name_or_path",
    "data.train": "dataset datasets dataset_name dataset_path train_dataset train_file data_files data_path",
    "data.val": "eval_dataset validation_file test_datasets val_dataset validation",
    "data.val_fraction": "val_set_size val_size test_size validation_split split_dataset_ratio",
    "data.seq_len": "max_length max_seq_length max_seq_len sequence_len cutoff_len block_size context_length",
    "data.batch_size": "per_device_train_batch_size micro_batch_size train_batch_size",
    "data.packing": "sample_packing neat_packing packed",
    "data.train_on": "train_on_inputs train_on_input train_on_prompt mask_history roles_to_train "
    "assistant_only_loss completion_only_loss",
    "data.max_records": "max_samples max_train_samples",
    "data.system": "system_prompt default_system default_system_message new_system_prompt",
    "data.template_vars": "chat_template_kwargs enable_thinking",
    "data.chat_template": "template chat_template_path chat_template_jinja",
    "data.overlong": "truncation_strategy excess_length_strategy",
    "data.input_column": "dataset_text_field text_column field_messages",
    "data.add_tokens": "tokens add_special_tokens additional_special_tokens",
    "optimizer.name": "optim",
    "optimizer.lr": "learning_rate max_lr peak_lr",
    "optimizer.beta1": "adam_beta1 betas",
    "optimizer.beta2": "adam_beta2",
    "optimizer.eps": "adam_epsilon epsilon",
    "training.epochs": "num_train_epochs num_epochs max_epochs",
    "training.max_steps": "max_iters num_steps steps total_steps",
    "training.warmup_steps": "warmup_iters num_warmup_steps warmup",
    "training.lr_scheduler": "lr_scheduler_type scheduler lr_schedule",
    "training.grad_clip": "max_grad_norm clip_grad_norm gradient_clipping",
    "training.gradient_accumulation": "gradient_accumulation_steps grad_accum",
    "training.mixed_precision": "bf16 fp16 dtype torch_dtype precision",
    "training.output_dir": "out_dir save_dir checkpoint_dir",
    "training.log_interval": "logging_steps log_every_n_steps",
    "training.save_interval": "save_steps",
    "training.eval_interval": "eval_steps",
    "training.max_checkpoints": "save_total_limit",
    "training.patience": "early_stopping_patience early_stopping_steps",
    "lora.rank": "r lora_r lora_rank",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.target_modules": "lora_target_modules lora_target",
    "lora.lora_plus_ratio": "loraplus_lr_ratio",
    "lora.quantize_base": "load_in_4bit quantization_bit",
    "lora.double_quantize": "bnb_4bit_use_double_quant double_quantization",
    "lora.adapter": "adapter_name_or_path lora_model_dir",
    "sharding.zero_stage": "deepspeed fsdp",
    "memory.remat": "gradient_checkpointing activation_checkpointing enable_activation_checkpointing",
    "kernels.attention": "attn_implementation flash_attention flash_attn",
    "tracking.wandb_project": "report_to",
    "tracking.experiment": "run_name",
    "generation.max_new_tokens": "max_completion_length generation_max_length max_tokens",
    "evaluation.metrics": "compute_metrics metric",
    "evaluation.best": "metric_for_best_model",
    "evaluation.max_records": "max_eval_samples",
    "objective.name": "stage rl rlhf_type",
    "objective.beta": "pref_beta rl_beta dpo_beta kl_coef orpo_alpha",
    "objective.loss": "loss_type pref_loss",
    "objective.gamma": "simpo_gamma",
    "objective.sft_weight": "cpo_alpha rpo_alpha pref_ftx",
    "objective.reference": "ref_model ref_model_name_or_path",
    "objective.teacher": "teacher_model teacher_model_name_or_path",
    "objective.on_policy": "lmbda",
    "objective.rewards": "reward_funcs",
    "objective.prompts_per_step": "generation_batch_size",
    "objective.generations": "num_generations",
    "objective.iterations": "num_iterations",
    "objective.ratio": "importance_sampling_level",
}
# Their options that no key of ours stands for.
_PEERS_FEATURES = {
    "min_lr min_lr_rate min_lr_ratio lr_min cosine_min_lr_ratio": (
        "The learning rate has no floor: it falls to zero, unless training.lr_scheduler is constant."
    ),
    "use_vllm vllm_mode": "jtrain samples with the weights that train, and needs no server.",
    "warmup_ratio": "Give the warm-up in steps, with training.warmup_steps. Unset, it is 3% of the run.",
    "resume_from_checkpoint resume": "A run in training.output_dir is resumed without it.",
    "save_strategy eval_strategy evaluation_strategy": (
        "Give the steps with training.save_interval and training.eval_interval."
    ),
    "use_dora load_in_8bit modules_to_save neftune_noise_alpha label_smoothing_factor": "jtrain does not have it.",
}
_ADVICE = {name: f"Did you mean {key}?" for key, names in _PEERS_NAMES.items() for name in names.split()}
_ADVICE |= {name: advice for names, advice in _PEERS_FEATURES.items() for name in names.split()}
_MIN_SIMILARITY = 0.8


@dataclass(frozen=True)
class Key:
    """One field of the schema, under its dotted name."""

    name: str
    kind: type
    optional: bool
    default: Any
    rules: Rules
    entry: Any = None
    """For a list of sections, their dataclass."""
    holds_numbers: bool = False
    """Whether it is a list of numbers."""

    def parse(self, value: Any) -> Any:
        """Returns the checked value. Text is converted, since flags and YAML give numbers and booleans as text."""
        if self.optional and self._means_unset(value):
            return None
        if self.entry:
            return self._parse_entries(value)
        try:
            parsed = self._convert(value)
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from None
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError, yaml.YAMLError):
            kind = "a list of numbers" if self.holds_numbers else _KIND_NAMES[self.kind]
            raise UserError(f"{self.name} must be {kind}, not {value!r}.") from None
        rules = self.rules
        if rules.choices and parsed not in rules.choices:
            raise UserError(f"{self.name} cannot be {value!r}. Choose from: {', '.join(rules.choices)}.")
        if rules.at_least is not None and parsed < rules.at_least:
            raise UserError(f"{self.name} must be at least {rules.at_least}, not {parsed}.")
        if rules.above is not None and parsed <= rules.above:
            raise UserError(f"{self.name} must be above {rules.above}, not {parsed}.")
        if rules.below is not None and parsed >= rules.below:
            raise UserError(f"{self.name} must be below {rules.below}, not {parsed}.")
        return parsed

    def _parse_entries(self, value: Any) -> tuple[dict[str, Any], ...]:
        keys = {key.name.rpartition(".")[2]: key for key in _keys_of(self.entry, f"{self.name}.")}
        if isinstance(value, str):
            with contextlib.suppress(yaml.YAMLError):
                value = yaml.load(value, LimitedLoader) or []
        if not isinstance(value, list | tuple) or not all(hasattr(entry, "items") for entry in value):
            raise UserError(
                f"{self.name} must be a list such as [{{data: a.jsonl, {list(keys)[-1]}: 2}}, {{data: b.jsonl}}]."
            )
        entries = [{_normalize(name): item for name, item in entry.items() if item is not None} for entry in value]
        for entry in entries:
            for name in entry:
                if name not in keys:
                    raise UserError(f"Unknown key {name} in {self.name}. {suggest(name, keys)}")
            if "data" not in entry or ("output_column" in entry and "input_column" not in entry):
                raise UserError(f"Each entry of {self.name} needs data, and with an output_column an input_column.")
        return tuple({name: keys[name].parse(item) for name, item in entry.items()} for entry in entries)

    def _means_unset(self, value: Any) -> bool:
        # Lower-case "none" is a value of its own among the text keys.
        words = ("", "None", "null") if self.kind is str else ("", "None", "null", "none")
        return value is None or (isinstance(value, str) and value in words)

    def _convert(self, value: Any) -> Any:
        if self.kind is bool:
            return _BOOLEANS[str(value).strip().lower()]
        if self.kind is dict:
            return _json_mapping(yaml.load(value, LimitedLoader) if isinstance(value, str) else value)
        if self.holds_numbers:
            items = (
                filter(str.strip, str(value).strip("[]() ").split(","))
                if isinstance(value, str | float | int)
                else value
            )
            return tuple(map(dataclasses.replace(self, kind=float, holds_numbers=False)._convert, items))
        if self.rules.booleans and str(value).strip().lower() in ("false", "true"):
            return self.rules.booleans[_BOOLEANS[str(value).strip().lower()]]
        if self.kind is tuple:
            return tuple(filter(str.strip, self._split(value) if isinstance(value, str) else value))
        if self.kind is str:
            text = str(value) if type(value) is int else os.fspath(value)
            if not text:
                raise ValueError
            return text.strip().lower() if self.rules.choices else text
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise TypeError
        number = float(value)
        if not math.isfinite(number) or (self.kind is int and not number.is_integer()):
            raise ValueError
        return self.kind(number)

    def _split(self, text: str) -> Sequence[str]:
        """Reads a list as Python or JSON writes it, or as items between separators."""
        if re.match(r"""\s*[\[(]\s*["')\]]""", text):
            with contextlib.suppress(SyntaxError):
                items = ast.literal_eval(text.strip())
                return [items] if isinstance(items, str) else items
        return [item.strip() for item in text.split(self.rules.separator)] if self.rules.separator else [text]


def _keys_of(section: Any, prefix: str) -> Iterator[Key]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _keys_of(field.type, f"{prefix}{field.name}.")
            continue
        arguments = typing.get_args(field.type)
        optional = type(None) in arguments
        kind: Any = arguments[0] if optional else field.type
        kind = typing.get_origin(kind) or kind
        entry = arguments[0] if kind is tuple and dataclasses.is_dataclass(arguments[0]) else None
        holds_numbers = kind is tuple and arguments[0] is float
        yield Key(prefix + field.name, kind, optional, field.default, field.metadata["rules"], entry, holds_numbers)


KEYS = {key.name: key for key in _keys_of(Settings, "")}
_ALIASES = {f"{name.rpartition('.')[0]}.{alias}": key for name, key in KEYS.items() for alias in key.rules.aliases}
_SECTIONS = {name.rpartition(".")[0] for name in KEYS}


def find_key(name: str) -> Key:
    name = _normalize(name)
    key = KEYS.get(name) or _ALIASES.get(name)
    if key:
        return key
    if name in _SECTIONS:
        raise UserError(f"{name} is a section of the config, not a key. Set its keys one by one.")
    raise UserError(f"Unknown config key {name}. {advice_on(name, KEYS)}")


def advice_on(name: str, keys: Collection[str]) -> str:
    """Returns a sentence on what the unknown key `name` may have meant."""
    section, _, leaf = name.rpartition(".")
    if leaf in _ADVICE:
        return _ADVICE[leaf]
    siblings = [key for key in keys if key.rpartition(".")[0] == section]
    misplaced = [key for key in keys if key.endswith(f".{leaf}")]
    if misplaced:
        nearest = difflib.get_close_matches(name, misplaced, n=2, cutoff=0)
        return f"Did you mean {' or '.join(key for key in misplaced if key in nearest)}?"
    for candidates in (siblings, keys):  # by the last part alone, or all keys of a section would look alike
        by_leaf = {key.rpartition(".")[2]: key for key in candidates}
        nearest = difflib.get_close_matches(leaf, by_leaf, n=1, cutoff=_MIN_SIMILARITY)
        if nearest:
            return f"Did you mean {by_leaf[nearest[0]]}?"
    if siblings:
        return f"The keys of {section} are: {', '.join(key.rpartition('.')[2] for key in siblings)}."
    return f"The sections are: {', '.join(dict.fromkeys(key.partition('.')[0] for key in keys))}."


def to_settings(config: Any) -> Settings:
    """Checks a `ConfigDict` or nested dict, and freezes it."""
    values = parse_tree(config if isinstance(config, Mapping) else config.to_dict())

    def fill(section: Any, prefix: str) -> Any:
        fields = {}
        for field in dataclasses.fields(section):
            if dataclasses.is_dataclass(field.type):
                fields[field.name] = fill(field.type, f"{prefix}{field.name}.")
            elif prefix + field.name in values:
                value, entry = values[prefix + field.name], KEYS[prefix + field.name].entry
                fields[field.name] = tuple(entry(**item) for item in value) if entry else value
        return section(**fields)

    return fill(Settings, "")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted names and the values of a nested config, leaving out empty sections."""
    for part, value in tree.items():
        name = prefix + _normalize(part)
        if isinstance(value, Mapping) and name != TEMPLATE_VARS:
            yield from flatten(value, f"{name}.")
        elif value is not None or name not in _SECTIONS:
            yield name, value


def parse_tree(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the checked values of a nested config by key, with aliases resolved."""
    values: dict[str, Any] = {}
    for name, value in flatten(tree):
        key = find_key(name)
        if key.name in values:
            raise UserError(f"{key.name} is set twice, once as {name}. Keep one.")
        values[key.name] = key.default if value is None else key.parse(value)
    return values


def changed_keys(settings: Settings) -> list[str]:
    return [name for name, value in flatten(dataclasses.asdict(settings)) if value != KEYS[name].default]


def differences(configs: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Returns each config's value of every key on which these flat configs differ, the output folder aside."""
    names = dict.fromkeys(name for config in configs for name in config if name != "training.output_dir")
    by_name = {name: [config.get(name) for config in configs] for name in names}
    return {name: values for name, values in by_name.items() if any(value != values[0] for value in values)}


def with_values(section: Any, values: Mapping[str, Any]) -> Any:
    """Returns a copy of frozen settings with some dotted keys changed."""
    changes: dict[str, Any] = {}
    for name, value in values.items():
        field, dot, rest = name.partition(".")
        changes[field] = with_values(changes.get(field, getattr(section, field)), {rest: value}) if dot else value
    return dataclasses.replace(section, **changes)


class LimitedLoader(yaml.SafeLoader):
    """A YAML loader that refuses what is too large for a config. An alias counts as all that it stands for."""

    def __init__(self, stream: str) -> None:
        _require_within(len(stream), MOST_CHARACTERS, "characters")
        super().__init__(stream)
        self._values = self._characters = self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        _require_within(self._depth, _MAX_DEPTH, "levels of nesting")
        node = super().compose_node(parent, index)
        self._depth -= 1
        pending: list[Any] = [node]
        while pending:
            item = pending.pop()
            self._values += 1
            if isinstance(item, yaml.ScalarNode):
                self._characters += len(item.value)
            elif is_alias and isinstance(item, yaml.MappingNode):
                pending += [part for pair in item.value for part in pair]
            elif is_alias:
                pending += item.value
            if is_alias and item.end_mark is None:
                raise UserError("an alias of the YAML is nested in its own anchor. Write the value out.")
            _require_within(self._values, _MAX_VALUES, "values")
            _require_within(self._characters, MOST_CHARACTERS, "characters")
        return node


def _require_within(count: int, most: int, unit: str) -> None:
    if count > most:
        raise UserError(f"the YAML has more than the limit of {most:,} {unit}, with its aliases. Shorten it.")


def _json_mapping(value: Any) -> dict[str, Any]:
    value = value.to_dict() if hasattr(value, "to_dict") else value
    if not isinstance(value, Mapping) or any(item is None for item in value.values()):  # as from {name:value}
        raise TypeError
    return json.loads(json.dumps(dict(value), default=str, allow_nan=False))  # YAML makes dates of some texts


def _normalize(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())
