"""The schema as a flat table of dotted keys, and the check of a value against it."""

import ast
import contextlib
import dataclasses
import json
import math
import numbers
import os
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from jtrain.config.near_keys import advice_on
from jtrain.config.schema import Rules, Settings
from jtrain.config.yaml_limits import LimitedLoader
from jtrain.errors import UserError, suggest

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list of texts",
    dict: "a mapping such as {name: value}",
}
TEMPLATE_VARS = "data.template_vars"
"""The one key whose value is a mapping, with names of the user's."""


@dataclass(frozen=True)
class Key:
    name: str
    kind: type
    optional: bool
    default: Any
    rules: Rules
    entry: Any = None
    """For a list of sections, their dataclass."""

    def parse(self, value: Any) -> Any:
        """The checked value. Text is converted, since flags and YAML deliver numbers and booleans as text."""
        if self.optional and self._means_unset(value):
            return None
        if self.entry:
            return self._parse_entries(value)
        try:
            parsed = self._convert(value)
        except UserError as error:
            raise UserError(f"{self.name}: {error}") from None
        except (ValueError, TypeError, KeyError, OverflowError, RecursionError, yaml.YAMLError):
            raise UserError(f"{self.name} must be {_KIND_NAMES[self.kind]}, not {value!r}.") from None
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
        with contextlib.suppress(yaml.YAMLError):
            value = yaml.load(value, LimitedLoader) or [] if isinstance(value, str) else value
        if not isinstance(value, list | tuple) or not all(hasattr(entry, "items") for entry in value):
            raise UserError(
                f"{self.name} must be a list such as [{{data: a.jsonl, {list(keys)[-1]}: 2}}, {{data: b.jsonl}}]."
            )
        entries = [{_plain(name): item for name, item in entry.items() if item is not None} for entry in value]
        for entry in entries:
            if unknown := next((name for name in entry if name not in keys), None):
                raise UserError(f"Unknown key {unknown} in {self.name}. {suggest(unknown, keys)}")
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
        """A list as Python or JSON writes it, or items between separators."""
        if re.match(r"""\s*[\[(]\s*["')\]]""", text):
            with contextlib.suppress(SyntaxError):
                items = ast.literal_eval(text.strip())
                return [items] if isinstance(items, str) else items
        return [item.strip() for item in text.split(self.rules.separator)] if self.rules.separator else [text]


def _json_mapping(value: Any) -> dict[str, Any]:
    value = value.to_dict() if hasattr(value, "to_dict") else value
    if not isinstance(value, Mapping) or any(item is None for item in value.values()):  # as from {name:value}
        raise TypeError
    return json.loads(json.dumps(dict(value), default=str, allow_nan=False))  # YAML makes dates of some texts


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
        yield Key(prefix + field.name, kind, optional, field.default, field.metadata["rules"], entry)


KEYS = {key.name: key for key in _keys_of(Settings, "")}
_ALIASES = {f"{name.rpartition('.')[0]}.{alias}": key for name, key in KEYS.items() for alias in key.rules.aliases}
_SECTIONS = {name.rpartition(".")[0] for name in KEYS}


def _plain(name: Any) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def find_key(name: str) -> Key:
    name = _plain(name)
    if key := KEYS.get(name) or _ALIASES.get(name):
        return key
    if name in _SECTIONS:
        raise UserError(f"{name} is a section of the config, not a key. Set its keys one by one.")
    raise UserError(f"Unknown config key {name}. {advice_on(name, KEYS)}")


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in ((_plain(name), value) for name, value in tree.items()):
        if isinstance(value, Mapping) and prefix + name != TEMPLATE_VARS:
            yield from flatten(value, f"{prefix}{name}.")
        elif value is not None or f"{prefix}{name}" not in _SECTIONS:
            yield f"{prefix}{name}", value


def parse_tree(tree: Mapping[str, Any]) -> dict[str, Any]:
    """The checked values of a nested config, by their keys' own names."""
    values: dict[str, Any] = {}
    for name, value in flatten(tree):
        key = find_key(name)
        if key.name in values:
            raise UserError(f"{key.name} is set twice, once as {name}. Keep one.")
        values[key.name] = key.default if value is None else key.parse(value)
    return values


def changed_keys(settings: Settings) -> list[str]:
    return [name for name, value in flatten(dataclasses.asdict(settings)) if value != KEYS[name].default]


def with_values(section: Any, values: Mapping[str, Any]) -> Any:
    """Frozen settings with some dotted keys changed."""
    changes: dict[str, Any] = {}
    for name, value in values.items():
        field, dot, rest = name.partition(".")
        changes[field] = with_values(changes.get(field, getattr(section, field)), {rest: value}) if dot else value
    return dataclasses.replace(section, **changes)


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
