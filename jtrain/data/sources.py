"""The files that a path, a folder, a pattern or a Hub data set stands for."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from jtrain import messages
from jtrain.config.schema import SAMPLE_DATA
from jtrain.data.dataset_folders import (
    HELD_OUT,
    TRAIN,
    Listing,
    Subset,
    as_saved,
    converted_subsets,
    declared_subsets,
    default_subset,
    label_files,
    list_folder,
    list_hub,
    list_matches,
    matching,
    sharded_splits,
    split_of,
    split_pattern,
    splits_named,
)
from jtrain.data.readers.formats import DATA_SUFFIXES, format_suffix
from jtrain.errors import UserError

_METADATA = ("config.json", "dataset_info.json", "dataset_infos.json", "dataset_dict.json")
# README.md, readme_zh.md and LICENSE-MIT.txt, but not license-server.md.
_PAPERWORK = re.compile(r"((?i:(readme|licen[cs]e)([-_.][a-z]{2}){0,2})|(README|LICEN[CS]E)[-_.].*)\.(?i:md|txt)")
_MOST_NAMES = 10

_NOT_DATA = "not data"
_NO_SPLIT = "not part of the split"
_OTHER_SPLIT = "of another split"
_OTHER_SUBSET = "of another subset"


def find_files(name: str, split: str, key: str, held_out: Collection[Path] = (), sample: str = "") -> list[Path]:
    """The files of `split`, which is `train` or `val`. All others that `name` covers are named in a note.

    A folder or pattern also leaves out the files in `held_out`, unless it has no others. `sample` is the folder of the
    built-in sample that suits the objective.
    """
    if name == SAMPLE_DATA:
        return [Path(__file__).with_name("sample") / sample / f"{split}.jsonl"]
    search = _Search(name, key, split == "train", {path.resolve() for path in held_out})
    return search.on_hub() if name.startswith("hf://") else search.on_disk()


@dataclass
class _Search:
    source: str
    key: str
    is_training: bool
    held_out: set[Path]
    left_out: dict[str, str] = field(default_factory=dict)
    """The reason for each file that is not read."""

    def on_disk(self) -> list[Path]:
        path = Path(self.source).expanduser()
        if path.is_file():
            return [path]
        if path.is_dir():
            listing = list_folder(path)
            return self._in_folder(listing, declared_subsets(listing))
        if path.exists():
            raise UserError(f"{self.key}: {self.source} is not a plain file. Save its content in one.")
        return self._in_matches(*list_matches(str(path)))

    def on_hub(self) -> list[Path]:
        repository, revision, inside = list_hub(self.source, self.key)
        if inside in repository.names:
            return [repository.path(inside)]
        listing = repository.under(inside)
        if listing.names:
            is_converted = revision == "refs/convert/parquet" and not inside
            return self._in_folder(listing, converted_subsets(listing) if is_converted else declared_subsets(listing))
        base, pattern = split_pattern(inside)
        listing = repository.under(base)
        matches = [name for name in matching(listing.names, pattern) if not _is_hidden(name)]
        return self._in_matches(Listing(matches, listing.fetch), pattern)

    def _in_matches(self, listing: Listing, pattern: str) -> list[Path]:
        """The files that match, less those of another split, unless the pattern spells that split out."""
        files = [name for name in listing.names if PurePosixPath(name).name not in _METADATA]
        if not files:
            raise UserError(
                f"{self.key}: {self.source} does not exist. "
                "Give a file, a folder, a pattern such as 'a/*.jsonl', or an hf:// path."
            )
        # Code has no splits: test_parser.py is as much to be learnt as parser.py.
        labels = label_files([name for name in files if _has_data_suffix(name)], splits_named(pattern))
        others = [name for name, label in labels.items() if (label.split == TRAIN) != self.is_training]
        self.left_out |= dict.fromkeys(others, _OTHER_SPLIT)
        chosen = [name for name in files if name not in self.left_out]
        if not chosen:
            raise self._no_split(files)
        return self._fetch(listing, chosen)

    def _in_folder(self, listing: Listing, subsets: Sequence[Subset]) -> list[Path]:
        subset = default_subset(subsets, self.source, self.key) if subsets else Subset("")
        prefix = f"{subset.folder}/" if subset.folder else ""
        data = _data_files(listing.names)
        files = [name.removeprefix(prefix) for name in data if name.startswith(prefix)]
        declared = {split: _matching_any(files, patterns) for split, patterns in (subset.splits or {}).items()}
        splits = declared or sharded_splits(files)
        in_subset = {name for names in splits.values() for name in names} if subset.splits else set(files)
        if not in_subset:
            raise self._no_data(subset)
        if list(splits) in ([], [""]):
            chosen = self._by_path([name for name in files if name in in_subset])
        else:
            chosen = self._by_split(splits, files)
        # The reasons so far are by names within the subset's folder.
        reasons = {prefix + name: self.left_out.get(name, _NO_SPLIT) for name in in_subset}
        outside = _OTHER_SUBSET if len(subsets) > 1 else _NO_SPLIT
        self.left_out = dict.fromkeys(data, outside) | reasons
        chosen = [prefix + name for name in chosen]
        shards = as_saved(chosen, listing)
        if not shards:
            raise self._no_data(subset)
        self.left_out |= dict.fromkeys(chosen, _NOT_DATA)
        return self._fetch(listing, shards)

    def _by_path(self, files: Sequence[str]) -> list[str]:
        labels = label_files(files)
        self.left_out |= dict.fromkeys(labels, _OTHER_SPLIT)
        self._note_pages([name for name in files if name not in labels and split_of(name) in HELD_OUT])
        for split in [TRAIN] if self.is_training else HELD_OUT:
            named = [name for name, label in labels.items() if label.split == split]
            in_folders = [name for name in named if labels[name].is_folder]
            if in_folders:
                self.left_out |= dict.fromkeys(named, _NO_SPLIT)
            if named:
                return in_folders or named
        unlabelled = [name for name in files if name not in labels]
        if not unlabelled or (labels and not self.is_training):
            raise self._no_split(list(labels))
        return unlabelled

    def _by_split(self, splits: Mapping[str, list[str]], files: Sequence[str]) -> list[str]:
        """Chooses among splits that have names of their own, such as `train_sft`."""
        self.left_out |= {name: _OTHER_SPLIT for names in splits.values() for name in names}
        wanted: list[str | None] = [TRAIN] if self.is_training else [*HELD_OUT]
        if self.is_training or not any(map(split_of, splits)):
            wanted.append(None)
        for kind in wanted:
            names = [kind] if kind in splits else [split for split in splits if split_of(split) == kind]
            if names:
                break
        chosen = {file for split in names for file in splits[str(split)]}
        if self.is_training:  # a dataset card's pattern for training may cover its other splits too
            chosen -= {file for split in splits if split_of(split) in HELD_OUT for file in splits[split]}
        if not chosen:
            raise self._no_split([name for name in files if name in self.left_out])
        if len(names) > 1:
            messages.warn(
                f"{self.key}: the splits {', '.join(map(str, names))} of {self.source} are read as one. "
                "For one alone, give a pattern of its files."
            )
        return [name for name in files if name in chosen]

    def _fetch(self, listing: Listing, chosen: Sequence[str]) -> list[Path]:
        folder = listing.fetch(chosen)
        overlap = {name for name in chosen if self.held_out and (folder / name).resolve() in self.held_out}
        if len(overlap) < len(chosen):
            self.left_out |= dict.fromkeys(overlap, "in data.val")
            chosen = [name for name in chosen if name not in overlap]
        read = set(chosen)
        reasons = {name: self.left_out.get(name, _NOT_DATA) for name in listing.names if name not in read}
        if reasons:
            groups = (
                f"{reason}: {_abridged([name for name in reasons if reasons[name] == reason])}"
                for reason in dict.fromkeys(reasons.values())
            )
            # A data file that belongs to no split at all may well have been meant.
            say = messages.warn if _NO_SPLIT in reasons.values() else messages.note
            say(
                f"{self.key}: reading {len(chosen):,} of the {len(listing.names):,} files of {self.source}. "
                f"Left out as {'; as '.join(groups)}."
            )
        return [folder / name for name in chosen]

    def _note_pages(self, names: Sequence[str]) -> None:
        pages = [name for name in names if format_suffix(PurePosixPath(name)) == ".md"]
        if pages and self.is_training:
            messages.note(
                f"{self.key}: these are taken for pages, and not for a held-out split: {_abridged(pages)}. "
                "To hold them out, move them to a folder named test."
            )

    def _no_data(self, subset: Subset) -> UserError:
        if subset.splits or subset.folder:
            return UserError(
                f"{self.key}: {self.source} has no data file where its subset {subset.name} should be. "
                "Restore the files, or give a pattern of those that are there, such as '**/*.jsonl'."
            )
        return UserError(
            f"{self.key}: {self.source} has no {', '.join(DATA_SUFFIXES)} file. "
            "For others, give a pattern such as '**/*.py'."
        )

    def _no_split(self, files: Sequence[str]) -> UserError:
        if self.is_training:
            return UserError(
                f"{self.key}: {self.source} has no training split, only {_abridged(files)}. To train on held-out data "
                "all the same, name the file, or give a pattern that spells out its split, such as 'test*'."
            )
        return UserError(
            f"{self.key}: {self.source} has no validation or test split; its splits are in {_abridged(files)}. "
            f"Name the file to validate on, or unset {self.key} and set data.val_fraction."
        )


def _matching_any(files: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [name for pattern in patterns for name in matching(files, pattern)]


def _data_files(names: Sequence[str]) -> list[str]:
    visible = [name for name in names if _has_data_suffix(name) and not _is_hidden(name)]
    files = [name for name in visible if PurePosixPath(name).name not in _METADATA]
    paperwork = {name for name in files if _PAPERWORK.fullmatch(PurePosixPath(name).name)}
    if any(name.lower().endswith(".md") and name not in paperwork for name in files):
        # Among pages, a subfolder's README is one more page.
        paperwork = {name for name in paperwork if "/readme" not in name.lower()}
    return [name for name in files if name not in paperwork]


def _has_data_suffix(name: str) -> bool:
    return not name.endswith("/") and format_suffix(PurePosixPath(name)) in DATA_SUFFIXES


def _is_hidden(name: str) -> bool:
    *folders, file = name.split("/")
    return file.startswith((".", "~$")) or any(folder.startswith((".", "~$", "__")) for folder in folders)


def _abridged(names: Sequence[str]) -> str:
    """The names; of many, the first few and a count of each kind."""
    if len(names) <= _MOST_NAMES:
        return ", ".join(names)
    kinds = Counter(PurePosixPath(name).suffix or "with no suffix" for name in names[_MOST_NAMES:])
    counts = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common(5))
    return f"{', '.join(names[:_MOST_NAMES])} and {len(names) - _MOST_NAMES:,} more ({counts})"
