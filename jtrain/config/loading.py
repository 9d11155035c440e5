"""Reading a config from a Python file, a YAML file or one of entrenar's training specs, and overriding its keys."""

import functools
import os
import re
import runpy
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import yaml
from ml_collections import ConfigDict

from jtrain import messages
from jtrain.config.keys import (
    KEYS,
    MOST_CHARACTERS,
    TEMPLATE_VARS,
    LimitedLoader,
    advice_on,
    find_key,
    flatten,
    parse_tree,
    to_settings,
)
from jtrain.config.schema import Settings
from jtrain.errors import UserError
from jtrain.files import read_text

Config: TypeAlias = ConfigDict | str | os.PathLike[str]

# Sections and modes of entrenar's specs that our schema lacks.
_OTHER_JOBS = {
    "quantize": "To train on a 4-bit base, set lora.quantize_base.",
    "merge": "To merge an adapter, run `jtrain export RUN_DIR OUT_DIR --merge`.",
    "publish": "Run `jtrain export`, and upload the folder with `hf upload`.",
    "entrenar": "A training spec has only the sections model, data, optimizer, training and lora.",
}
_MODES = {"causal_lm": "transformer", "regression": "tabular"}


def default_config() -> ConfigDict:
    """Returns a config with every key at its default. It is locked, so a mistyped key is an error."""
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
    """Returns the config in a `.py` file with `get_config()`, in a `.yaml` file, or shipped under this name."""
    path = Path(path).expanduser()
    if not path.is_file():
        path = _shipped(path)
    if path.suffix.lower() not in (".py", ".yaml", ".yml"):
        raise UserError(f"{path}: a config file ends in .py or .yaml.")
    tree = _run_python(path) if path.suffix.lower() == ".py" else _read_yaml(path)
    config = default_config()
    try:
        override(config, parse_tree(_translate_entrenar(dict(_unique(flatten(tree))))))
    except (UserError, RecursionError) as error:
        raise UserError(f"{path}: {error}") from None
    return config


def settings_of(config: Config) -> Settings:
    """Checks a config, or the one that a path or a shipped name stands for."""
    if isinstance(config, str | os.PathLike):
        config = load_config(config)
    if not isinstance(config, ConfigDict | Mapping):
        raise UserError(f"config must be a ConfigDict, or the path of a config file, not a {type(config).__name__}.")
    return to_settings(config)


def override(config: ConfigDict, values: Mapping[str, Any]) -> None:
    """Sets dotted keys. Template variables are merged with those that are already set."""
    for name, value in values.items():
        key = find_key(name)
        *sections, leaf = key.name.split(".")
        section, parsed = functools.reduce(getattr, sections, config), key.parse(value)
        if key.name == TEMPLATE_VARS:
            parsed = (key.parse(section[leaf]) or {}) | parsed if parsed else None
            section[leaf] = None  # a locked ConfigDict would take no new names
        section[leaf] = parsed


def _shipped(path: Path) -> Path:
    package = Path(__file__).parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # in a checkout
    shipped = {file.stem: file for file in sorted(folder.glob("*.py"))}
    if path.parent not in (Path(), Path("configs")) or path.suffix not in ("", ".py") or path.stem not in shipped:
        raise UserError(f"There is no config file {path}. Check the path, or name a shipped one: {', '.join(shipped)}.")
    if str(path) != path.stem:
        messages.note(f"There is no {path} here, so the shipped config {path.stem} is used.")
    return shipped[path.stem]


def _run_python(path: Path) -> Mapping[str, Any]:
    try:
        get_config = runpy.run_path(str(path)).get("get_config")
        config = get_config() if get_config else None
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        reason = " ".join(str(error).replace("\\n", " ").split())
        unknown = re.search(r'Key "(\w+)" does not exist and cannot be added', reason)
        if unknown:
            advice = advice_on(unknown[1], KEYS)
            raise UserError(f"{path}, line {line}: Unknown config key {unknown[1]}. {advice}") from None
        raise UserError(f"{path}, line {line}: {type(error).__name__}: {reason}") from None
    if not isinstance(config, ConfigDict):
        raise UserError(f"{path} must define get_config(), which returns jtrain.default_config() with your changes.")
    return config.to_dict()


def _read_yaml(path: Path) -> Mapping[str, Any]:
    if path.stat().st_size > MOST_CHARACTERS:
        raise UserError(f"{path} is larger than the limit of {MOST_CHARACTERS:,} bytes for a config. Is it the data?")
    # Text from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)^[ \xa0-]+|:\xa0", lambda gap: gap[0].replace("\xa0", " "), read_text(path).rstrip("\x1a"))
    try:
        trees = [tree for tree in yaml.load_all(text, _Loader) if tree is not None]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(
            f"{path}, line {line}: not valid YAML ({error.problem}). Indent with spaces, and quote odd text."
        ) from None
    except yaml.YAMLError as error:
        raise UserError(f"{path}: not valid YAML ({error}).") from None
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    if len(trees) != 1 or not isinstance(trees[0], dict):
        raise UserError(f"{path} must hold one document, with sections such as model:, data: and training:.")
    return trees[0]


class _Loader(LimitedLoader):
    """Leaves scalars as text, for the schema to read: YAML's own rules make `010` eight and `no` false."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        """Refuses a repeated key. PyYAML would keep the last, and silently lose a whole section."""
        seen = set()
        for name, value in node.value:
            if str(name.value).endswith("template_vars"):
                _resolve_scalars(value)
            if str(name.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{name.value} appears twice", problem_mark=name.start_mark)
            seen.add(str(name.value))
        return super().construct_mapping(node, deep)


def _resolve_scalars(node: yaml.Node) -> None:
    """Types scalars by YAML's own rules, where no schema does. To a template, the text `false` would be true."""
    if isinstance(node, yaml.MappingNode):
        for _, value in node.value:
            _resolve_scalars(value)
    elif isinstance(node, yaml.ScalarNode) and node.style is None:
        node.tag = yaml.resolver.Resolver().resolve(yaml.ScalarNode, node.value, (True, False))


def _unique(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    seen: set[str] = set()
    for name, value in pairs:
        if name in seen or len(seen) > 10 * len(KEYS):  # YAML's aliases can make a small file endless
            raise UserError(f"{name} is set twice, or there are too many keys. Keep one of each.")
        seen.add(name)
        yield name, value


def _translate_entrenar(written: dict[str, Any]) -> dict[str, Any]:
    """Replaces entrenar's dotted keys with ours. A key with no value keeps its default."""
    for name in written:
        section = name.partition(".")[0]
        if section in _OTHER_JOBS:
            raise UserError(f"{section} is not a job of the training config. Remove it. {_OTHER_JOBS[section]}")
    values = dict(written)
    if "training.grad_clip" in values and values["training.grad_clip"] is None:
        values["training.grad_clip"] = 0
    mode = values.pop("training.mode", None)
    if mode is not None:
        wanted = _MODES.get(str(mode).strip().lower())
        if wanted is None:
            raise UserError(f"training.mode cannot be {mode!r}. Choose from: {', '.join(_MODES)}.")
        if wanted != str(values.get("model.mode") or "transformer").strip().lower():
            raise UserError(f"training.mode is {mode}, which needs model.mode: {wanted}. Make them agree.")
    segments = values.pop("training.checkpoints", None)
    if segments is not None:
        if not str(segments).isdecimal():
            raise UserError(f"training.checkpoints is a number of recompute segments, not {segments!r}.")
        if int(segments) and values.setdefault("memory.remat", "full") != "full":
            raise UserError("training.checkpoints means memory.remat: full, and that is set otherwise. Keep one.")
    unused = [name for name in ("training.distributed.role", "training.distributed.backend") if values.pop(name, None)]
    if unused:
        messages.note(f"{' and '.join(unused)}: no meaning here. Rank 0 coordinates, and JAX chooses the backend.")
    return values
