"""Configs from Python files, YAML files and flags."""

import functools
import os
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml
from ml_collections import ConfigDict

from jtrain.config.keys import KEYS, find_key, parse_tree
from jtrain.errors import UserError
from jtrain.files import read_text


def default_config() -> ConfigDict:
    """Every key at its default. The tree is locked, so a mistyped key is an error."""
    config = ConfigDict(type_safe=False)  # `to_settings` checks types, and takes 1 for a float
    for name, key in KEYS.items():
        *sections, leaf = name.split(".")
        node = config
        for section in sections:
            if section not in node:
                node[section] = ConfigDict(type_safe=False)
            node = node[section]
        node[leaf] = key.default
    return config.lock()


def load_config(path: str | os.PathLike[str]) -> ConfigDict:
    """The config in a `.py` file with `get_config()`, or in a `.yaml` file."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise UserError(f"There is no config file {path}. Check the path; the shipped ones are in configs/.")
    if path.suffix.lower() not in (".py", ".yaml", ".yml"):
        raise UserError(f"{path}: a config file ends in .py or .yaml.")
    tree = _run_python(path) if path.suffix.lower() == ".py" else _read_yaml(path)
    config = default_config()
    try:
        override(config, parse_tree(tree))
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return config


def override(config: ConfigDict, values: Mapping[str, Any]) -> None:
    """Sets dotted keys."""
    for name, value in values.items():
        key = find_key(name)
        *sections, leaf = key.name.split(".")
        functools.reduce(getattr, sections, config)[leaf] = key.parse(value)


def _run_python(path: Path) -> Mapping[str, Any]:
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        reason = " ".join(str(error).replace("\\n", " ").split())
        raise UserError(f"{path}, line {line}: {type(error).__name__}: {reason}") from None
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path} must define get_config(), which returns jtrain.default_config() with your changes.")
    return config.to_dict()


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML would keep the last of two equal keys, and lose a whole section without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for name, _ in node.value:
            if str(name.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name.value} appears twice", problem_mark=name.start_mark)
            seen.add(str(name.value))
        return super().construct_mapping(node, deep)


def _read_yaml(path: Path) -> Mapping[str, Any]:
    try:
        tree = yaml.load(read_text(path), _UniqueKeyLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}, line {line}: not valid YAML ({error.problem}).") from None
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not valid YAML ({error}).") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold sections such as model:, data: and training:.")
    return tree
