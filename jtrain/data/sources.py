"""The files that a path, a folder, a pattern or a Hub data set stands for."""

import glob
import re
from pathlib import Path

from jtrain import messages
from jtrain.config.schema import SAMPLE_DATA
from jtrain.data.records import JSON_SUFFIXES, TABLE_SUFFIXES, kind_suffix
from jtrain.download import download
from jtrain.errors import UserError

_HUB_PATH = re.compile(r"hf://(?:datasets/)?(?P<name>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?/?(?P<inside>.*)")
_DATA_SUFFIXES = (*JSON_SUFFIXES, *TABLE_SUFFIXES, ".parquet", ".txt", ".md", ".bin")
_PAPERWORK = re.compile(r"(readme|license|licence|dataset_infos?)\b", re.IGNORECASE)
_SPLITS = {"train": ("train",), "val": ("validation", "valid", "val", "dev", "eval", "test")}


def find_files(name: str, split: str, key: str) -> list[Path]:
    """`split` is `train` or `val`, and chooses among a folder's files if their names have splits."""
    if name == SAMPLE_DATA:
        return [Path(__file__).with_name("sample") / f"{split}.jsonl"]
    path = _from_hub(name, split, key) if name.startswith("hf://") else Path(name).expanduser()
    if path.is_file():
        return [path]
    if path.is_dir():
        return _in_folder(path, split, key)
    if path.exists():
        raise UserError(f"{key}: {name} is not a plain file. Save its content in one.")
    matches = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))  # noqa: PTH207
    if not matches:
        raise UserError(
            f"{key}: {name} does not exist. Give a file, a folder, a pattern such as 'a/*.jsonl', or an hf:// path."
        )
    return matches


def _from_hub(name: str, split: str, key: str) -> Path:
    if not (match := _HUB_PATH.fullmatch(name)):
        raise UserError(f"{key}: {name} must have the form hf://datasets/OWNER/NAME[@REVISION][/PATH].")
    inside = match["inside"].rstrip("/")
    under = f"{inside}/" if inside else ""
    # Only the split, if there is one: the rest may be large.
    tries = [[*([inside] if inside else []), *(f"{under}*{word}*" for word in _SPLITS[split])], [f"{under}*"]]
    for patterns in tries:
        folder = download(match["name"], match["revision"], patterns, f"{key}: {name}", repo_type="dataset")
        if (folder / inside).is_file() or any(path.is_file() for pattern in patterns for path in folder.rglob(pattern)):
            break
    return folder / inside


def _in_folder(folder: Path, split: str, key: str) -> list[Path]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file() and not _PAPERWORK.match(path.name))
    visible = [
        path for path in found if not any(part.startswith((".", "~$")) for part in path.relative_to(folder).parts)
    ]
    files = [path for path in visible if kind_suffix(path) in _DATA_SUFFIXES]
    words = {path: re.split(r"[^a-z]+", str(path.relative_to(folder)).lower()) for path in files}
    for word in _SPLITS[split]:
        if chosen := [path for path in files if word in words[path]]:
            files = chosen
            break
    if not files:
        raise UserError(
            f"{key}: {folder} has no {', '.join(_DATA_SUFFIXES)} file. For others, give a pattern such as '**/*.py'."
        )
    if left := sorted(set(visible) - set(files)):
        names = ", ".join(str(path.relative_to(folder)) for path in left[:3])
        messages.note(f"{key}: reading {len(files)} files of {folder}, and not {len(left)} others, such as {names}.")
    return files
