"""The flags that commands share: `--json`, `--config` and the overrides `--config.KEY=VALUE`."""

import argparse
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from jtrain.config.keys import KEYS, TEMPLATE_VARS, find_key
from jtrain.config.loading import default_config, load_config, override
from jtrain.errors import UserError

_PREFIX = "--config."


def add_config_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a .py or .yaml config, or the name of a shipped one")


def add_json_flag(parser: argparse.ArgumentParser, contents: str) -> None:
    parser.add_argument("--json", action="store_true", help=f"print one JSON object: {contents}")


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns the arguments that are left for argparse, and the checked values of the overrides by key."""
    rest: list[str] = []
    overrides: dict[str, Any] = {}
    pending = list(argv)
    while pending:
        argument = pending.pop(0)
        if not argument.startswith(_PREFIX):
            rest.append(argument)
            continue
        name, equals, value = argument.removeprefix(_PREFIX).partition("=")
        variable = name.partition(f"{TEMPLATE_VARS}.")[2]
        key = find_key(TEMPLATE_VARS if variable else name)
        if not equals:
            has_value = pending and not pending[0].startswith("--")
            if not has_value and key.kind is not bool:
                raise UserError(f"{argument} needs a value: {argument}=VALUE.")
            value = pending.pop(0) if has_value else "true"
        if variable:
            overrides[key.name] = (overrides.get(key.name) or {}) | key.parse(f"{variable}: {value}")
        else:
            overrides[key.name] = key.parse(value)
    return rest, overrides


def read_config(path: str | None, overrides: Mapping[str, Any]) -> ConfigDict:
    if path is None and not overrides:
        raise UserError("Give a config file, or the name of a shipped one, as in --config=qwen05b.")
    config = default_config() if path is None else load_config(path)
    override(config, overrides)
    return config


def keys_help() -> str:
    lines = ["config keys, each set with --config.KEY=VALUE:"]
    for name, key in KEYS.items():
        choices = f" ({', '.join(key.rules.choices)})" if key.rules.choices else ""
        lines.append(f"  {name} = {key.default}{choices}\n      {key.rules.doc}")
    return "\n".join(lines)
