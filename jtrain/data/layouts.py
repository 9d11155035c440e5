"""What a folder says of itself: the subsets in its card, and what `datasets.save_to_disk` recorded."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

import yaml

from jtrain import messages
from jtrain.data.listing import Listing
from jtrain.data.split_names import TRAIN, split_of
from jtrain.errors import UserError, first_line
from jtrain.files import read_json_object

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_HARMLESS_KEYS = {"config_name", "data_dir", "data_files", "default", "description", "version", "features"}


class Subset(NamedTuple):
    name: str
    folder: str = ""
    splits: dict[str, list[str]] | None = None
    """Patterns, relative to `folder`. Those under the name `""` are not assigned to a split."""
    is_default: bool = False
    unused_keys: tuple[str, ...] = ()


def default_subset(subsets: Sequence[Subset], source: str, key: str) -> Subset:
    defaults = [subset for subset in subsets if subset.is_default or subset.name == "default" or len(subsets) == 1]
    if len(defaults) != 1:
        choices = "".join(f"\n  {subset.name}: {_how_to_name(subset, source, key)}" for subset in subsets)
        raise UserError(
            f"{key}: {source} has {len(subsets)} subsets, and no single default. "
            f"Give the path of one, or list several paths in data.mixture:{choices}"
        )
    subset = defaults[0]
    if subset.unused_keys:
        messages.warn(f"{key}: the card of {source} sets {', '.join(subset.unused_keys)}, which jtrain does not use.")
    return subset


def _how_to_name(subset: Subset, source: str, key: str) -> str:
    splits = subset.splits or {"": ["" if subset.folder else "**"]}
    wanted = [name for name in splits if split_of(name) and (split_of(name) == TRAIN) != (key == "data.val")]
    patterns = splits[(wanted or list(splits))[0]]
    return " and ".join(f"{source.rstrip('/')}/{PurePosixPath(subset.folder, pattern)}" for pattern in patterns)


def converted_subsets(listing: Listing) -> list[Subset]:
    """The Hub's conversion to Parquet has a folder for each subset, and in it one for each split."""
    folders = dict.fromkeys(name.partition("/")[0] for name in listing.names if name.endswith(".parquet"))
    return [Subset(folder, folder) for folder in folders]


def declared_subsets(listing: Listing) -> list[Subset]:
    if "dataset_dict.json" in listing.names:
        splits = read_json_object(listing.path("dataset_dict.json")).get("splits", [])
        return [Subset("default", splits={split: [f"{split}/*"] for split in splits} or None)]
    card: dict[str, Any] = {}
    for name in ("README.md", ".huggingface.yaml"):
        if name in listing.names:
            card |= _card(listing, name)
    configs = card.get("configs")
    # Old cards list only the names, and say nothing of files.
    if not isinstance(configs, list) or not all(isinstance(config, dict) for config in configs):
        return []
    return [_subset(config, listing) for config in configs]


def _card(listing: Listing, name: str) -> dict[str, Any]:
    path = listing.path(name)
    text = path.read_text("utf-8-sig", "replace")
    if name == "README.md":
        front_matter = _FRONT_MATTER.match(text)
        text = front_matter[1] if front_matter else ""
    try:
        card = yaml.safe_load(text) if "configs" in text else {}
    except yaml.YAMLError as error:
        raise UserError(f"{path} is not valid YAML ({first_line(error)}). Mend it, or name the files.") from None
    return card if isinstance(card, dict) else {}


def _subset(config: dict[str, Any], listing: Listing) -> Subset:
    name, files = str(config.get("config_name", "default")), config.get("data_files")
    if isinstance(files, dict):
        files = [{"split": split, "path": path} for split, path in files.items()]
    splits: dict[str, list[str]] = {}
    for entry in _as_list(files or []):
        split, patterns = (entry.get("split"), entry.get("path")) if isinstance(entry, dict) else ("", entry)
        if not isinstance(split, str) or not all(isinstance(pattern, str) for pattern in _as_list(patterns)):
            raise UserError(
                f"The card in {listing.fetch(['README.md'])} has {entry!r} among the data_files of {name}. "
                "Each must be a pattern, or have a split and a path. Mend it, or name the files."
            )
        splits.setdefault(split, []).extend(_as_list(patterns))
    folder = "/".join(PurePosixPath(str(config.get("data_dir") or "")).parts)
    unused = tuple(str(key) for key in config if key not in _HARMLESS_KEYS)
    return Subset(name, folder, splits or None, bool(config.get("default")), unused)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def as_saved(files: Sequence[str], listing: Listing) -> list[str]:
    """`files`, but of a saved data set only the shards in its state.json, in that order. Caches lie beside them."""
    present, result = set(listing.names), []
    shards: dict[str, list[str] | None] = {}
    for name in files:
        state = str(PurePosixPath(name).with_name("state.json"))
        if state not in shards:
            shards[state] = _shards(state, listing) if state in present else None
            result += shards[state] or []
        if shards[state] is None:
            result.append(name)
    return result


def _shards(state: str, listing: Listing) -> list[str] | None:
    if str(PurePosixPath(state).with_name("dataset_info.json")) not in listing.names:
        return None
    path = listing.path(state)
    try:
        shards = [str(PurePosixPath(state).with_name(x["filename"])) for x in read_json_object(path)["_data_files"]]
    except (KeyError, TypeError, ValueError):
        raise UserError(f"{path} does not list its _data_files. Save the data set again.") from None
    missing = set(shards).difference(listing.names)
    if missing:
        raise UserError(f"{path} lists {min(missing)}, which is missing. Copy or save the data set again.")
    return shards
