"""The layout of a data set's folder, on disk or on the Hub: its files, and the split and subset of each.

It follows the `datasets` library: splits by path, subsets from the card, and the shards that `save_to_disk` recorded.
"""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import yaml

from jtrain import messages
from jtrain.data.readers.formats import format_suffix
from jtrain.download import download, list_dataset
from jtrain.errors import UserError, first_line
from jtrain.files import read_json_object

TRAIN, VALIDATION, TEST = "train", "validation", "test"
HELD_OUT = (VALIDATION, TEST)

_HUB_PATH = re.compile(
    r"hf://(?:datasets/)?(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?/?(?P<inside>.*)"
)
_WILDCARD = re.compile(r"(\*\*/|\*\*|\*|\?|\[[^/\]]+\])")
_KEYWORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "heldout", "holdout"), TEST),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_ONLY_A_SPLIT = re.compile(r"[\W\d_]*(train|validation|valid|val|test)[\W\d_]*(\.md.*)?", re.IGNORECASE)
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_HARMLESS_KEYS = {"config_name", "data_dir", "data_files", "default", "description", "version", "features"}


@dataclass(frozen=True)
class Listing:
    names: list[str]
    """Relative paths, in order of name. One that ends in `/` is a folder that was not entered."""
    fetch: Callable[[Sequence[str]], Path]
    """Makes the named files local, and returns the folder that they are relative to."""

    def under(self, folder: str) -> "Listing":
        prefix = f"{folder}/" if folder else ""
        return Listing(
            [name.removeprefix(prefix) for name in self.names if name.startswith(prefix)],
            lambda names: self.fetch([prefix + name for name in names]) / folder,
        )

    def path(self, name: str) -> Path:
        return self.fetch([name]) / name


def _in_order(names: Sequence[str]) -> list[str]:
    return sorted(names, key=lambda name: name.split("/"))


def list_folder(folder: Path) -> Listing:
    """All files under `folder`. Links are followed, and no folder is entered twice."""
    names: list[str] = []
    entered = set(folder.resolve().parents)
    waiting = [folder]
    linked: list[Path] = []
    while waiting or linked:
        # Links come last, so that a folder which is also linked to goes by its own name.
        current = waiting.pop() if waiting else linked.pop(0)
        is_hidden = current != folder and current.name.startswith(".")
        if is_hidden or current.resolve() in entered or not os.access(current, os.R_OK | os.X_OK):
            names.append(f"{current.relative_to(folder).as_posix()}/")
            continue
        entered.add(current.resolve())
        for path in sorted(current.iterdir()):
            if path.is_dir():
                (linked if path.is_symlink() else waiting).append(path)
            elif path.is_file():
                names.append(path.relative_to(folder).as_posix())
            else:  # such as a link to a folder that is gone
                names.append(f"{path.relative_to(folder).as_posix()}/")
    return Listing(_in_order(names), lambda names: folder)


def list_matches(pattern: str) -> tuple[Listing, str]:
    """The files that match, relative to the pattern's fixed beginning; and the rest of the pattern."""
    folder, rest = _split_on_disk(pattern)
    matches = filter(Path.is_file, matches_on_disk(pattern))
    # `**` follows links, around a loop too.
    unique: dict[Path, str] = {}
    for path in sorted(matches, key=lambda path: (len(path.parts), path)):
        unique.setdefault(path.parent.resolve() / path.name, path.relative_to(folder).as_posix())
    return Listing(_in_order(list(unique.values())), lambda names: folder), rest


def matches_on_disk(pattern: str) -> Iterator[Path]:
    folder, rest = _split_on_disk(pattern)
    return (folder / name for name in glob.iglob(rest, root_dir=folder, recursive=True))  # noqa: PTH207


def _split_on_disk(pattern: str) -> tuple[Path, str]:
    """`split_pattern`, but the name of a folder that exists is no pattern, even if it is `[2026] project`."""
    path = Path(pattern)
    existing = next(filter(os.path.isdir, path.parents), Path())
    base, rest = split_pattern(str(path.relative_to(existing)))
    return existing / base, rest


def split_pattern(pattern: str) -> tuple[str, str]:
    """`logs` and `2*/*.csv` for `logs/2*/*.csv`."""
    folder = _WILDCARD.split(pattern)[0].rpartition("/")
    return folder[0] or folder[1], pattern[len(folder[0] + folder[1]) :]


def matching(names: Sequence[str], pattern: str) -> list[str]:
    """The names that match, as in a shell: `*` stays within a name, and `**` crosses folders."""
    wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    pieces = _WILDCARD.split(str(PurePosixPath(pattern)))
    pieces[0::2] = map(re.escape, pieces[0::2])
    pieces[1::2] = [wildcards.get(piece) or piece.replace("[!", "[^") for piece in pieces[1::2]]
    try:
        expression = re.compile("".join(pieces))
    except re.error as error:
        raise UserError(f"{pattern} is not a valid pattern ({error.msg}). Mend it.") from None
    return [name for name in names if expression.fullmatch(name)]


def list_hub(path: str, key: str) -> tuple[Listing, str | None, str]:
    """The data set of an hf:// path, its revision, and the path inside it."""
    match = _HUB_PATH.fullmatch(path)
    if not match:
        raise UserError(f"{key}: {path} must have the form hf://datasets/OWNER/NAME[@REVISION][/PATH].")
    revision = unquote(match["revision"]) if match["revision"] else None

    def get(patterns: list[str]) -> Path:
        return download(match["name"], revision, patterns, f"{key}: {path}", repo_type="dataset")

    def fetch(wanted: Sequence[str]) -> Path:
        # The client tries each pattern on each file, which is slow for thousands of shards.
        prefix = os.path.commonprefix(list(wanted))  # noqa: RUF071
        if len(wanted) > 1 and sum(name.startswith(prefix) for name in names) == len(wanted):
            return get([f"{glob.escape(prefix)}*"])
        return get([glob.escape(name) for name in wanted])

    inside = match["inside"].rstrip("/")
    listed = list_dataset(match["name"], revision)
    if listed is not None:
        names = _in_order(listed)
        return Listing(names, fetch), revision, inside
    # With no connection this gives what was downloaded before; any other failure gets its message.
    folder = get([inside, f"{inside}/*"] if inside else ["*"])
    return list_folder(folder) if folder.is_dir() else Listing([], lambda names: folder), revision, inside


class SplitLabel(NamedTuple):
    split: str
    """`TRAIN`, `VALIDATION` or `TEST`."""
    is_folder: bool
    """Whether a folder's name says so, and not only the file's."""


def splits_named(text: str) -> list[str]:
    """The splits that a name mentions, in order: `[TRAIN, TEST]` for `training_testset`."""
    words = (re.sub("(set|data)$", "", word.lower()) for word in _WORD.findall(text))
    return [_KEYWORDS[word] for word in words if word in _KEYWORDS]


def split_of(name: str) -> str | None:
    """The split that a name means. Its last keyword counts, as in `alpaca_eval_train`."""
    named = splits_named(name)
    return named[-1] if named else None


def sharded_splits(names: Sequence[str]) -> dict[str, list[str]]:
    """The files that are named as `push_to_hub` names them, by split. A split may have any name."""
    splits: dict[str, list[str]] = {}
    for name in names:
        match = _SHARD.fullmatch(name)
        if match:
            splits.setdefault(match[1], []).append(name)
    return splits


def label_files(names: Sequence[str], ignored: Collection[str] = ()) -> dict[str, SplitLabel]:
    """The split of each relative path that names one, other than an `ignored` one."""
    parts = {name: PurePosixPath(name).parts for name in names}
    labels = _labels(parts, ignored)
    pages = {name for name in names if format_suffix(PurePosixPath(name)) == ".md"}
    if not pages or len(pages) == len(names) == len(labels):
        return labels
    # Among other files, how-to-train.md and dev/setup.md are pages about something, and not splits.
    for name in pages:
        parts[name] = tuple(part if _ONLY_A_SPLIT.fullmatch(part) else "" for part in parts[name])
    labels = _labels(parts, ignored)
    if any(label.split in HELD_OUT for label in labels.values()):
        return labels
    return {name: label for name, label in labels.items() if name not in pages}


def _labels(parts: Mapping[str, Sequence[str]], ignored: Collection[str]) -> dict[str, SplitLabel]:
    by_folder = {name: _folder_split(path[:-1], ignored) for name, path in parts.items()}
    has_held_out_folder = any(split in HELD_OUT for split in by_folder.values())
    labels = {}
    for name, path in parts.items():
        folder, own = by_folder[name], split_of(path[-1])
        # training_data/test.csv is held out; train/test_tubes.csv, beside a folder test/, is not.
        if own and own not in ignored and (not folder or (own in HELD_OUT and not has_held_out_folder)):
            labels[name] = SplitLabel(own, is_folder=False)
        elif folder:
            labels[name] = SplitLabel(folder, is_folder=True)
    return labels


def _folder_split(folders: Sequence[str], ignored: Collection[str]) -> str | None:
    """The split of the innermost folder that names one. `train_test_split` names none."""
    for folder in reversed(folders):
        named = splits_named(folder)
        if named and named[-1] not in ignored and len({split == TRAIN for split in named}) == 1:
            return named[-1]
    return None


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
