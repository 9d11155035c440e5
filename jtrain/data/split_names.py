"""Which split a file belongs to by its path, after the conventions of the `datasets` library."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from jtrain.data.records import kind_suffix

TRAIN, VALIDATION, TEST = "train", "validation", "test"
HELD_OUT = (VALIDATION, TEST)

_KEYWORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "heldout", "holdout"), TEST),
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_ONLY_A_SPLIT = re.compile(r"[\W\d_]*(train|validation|valid|val|test)[\W\d_]*(\.md.*)?", re.IGNORECASE)


class Label(NamedTuple):
    split: str
    """`TRAIN`, `VALIDATION` or `TEST`."""
    is_folder: bool
    """Whether a folder's name says so, and not only the file's."""


def splits_named(text: str) -> list[str]:
    """In order: `[TRAIN, TEST]` for `training_testset`."""
    words = (re.sub("(set|data)$", "", word.lower()) for word in _WORD.findall(text))
    return [_KEYWORDS[word] for word in words if word in _KEYWORDS]


def split_of(name: str) -> str | None:
    """The last keyword counts, as in `alpaca_eval_train`."""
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


def label_files(names: Sequence[str], ignored: Collection[str] = ()) -> dict[str, Label]:
    """Those of the relative paths that name a split, other than an `ignored` one."""
    parts = {name: PurePosixPath(name).parts for name in names}
    labels = _labels(parts, ignored)
    pages = {name for name in names if kind_suffix(PurePosixPath(name)) == ".md"}
    if not pages or len(pages) == len(names) == len(labels):
        return labels
    # Among other files, how-to-train.md and dev/setup.md are pages about something, and not splits.
    for name in pages:
        parts[name] = tuple(part if _ONLY_A_SPLIT.fullmatch(part) else "" for part in parts[name])
    labels = _labels(parts, ignored)
    if any(label.split in HELD_OUT for label in labels.values()):
        return labels
    return {name: label for name, label in labels.items() if name not in pages}


def _labels(parts: Mapping[str, Sequence[str]], ignored: Collection[str]) -> dict[str, Label]:
    by_folder = {name: _folder_split(path[:-1], ignored) for name, path in parts.items()}
    has_held_out_folder = any(split in HELD_OUT for split in by_folder.values())
    labels = {}
    for name, path in parts.items():
        folder, own = by_folder[name], split_of(path[-1])
        # training_data/test.csv is held out; train/test_tubes.csv, beside a folder test/, is not.
        if own and own not in ignored and (not folder or (own in HELD_OUT and not has_held_out_folder)):
            labels[name] = Label(own, is_folder=False)
        elif folder:
            labels[name] = Label(folder, is_folder=True)
    return labels


def _folder_split(folders: Sequence[str], ignored: Collection[str]) -> str | None:
    """Of the innermost folder that names one. `train_test_split` names none."""
    for folder in reversed(folders):
        named = splits_named(folder)
        if named and named[-1] not in ignored and len({split == TRAIN for split in named}) == 1:
            return named[-1]
    return None
