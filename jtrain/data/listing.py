"""The names of the files in a folder, here or on the Hub, and a way to get those that are wanted."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from jtrain.download import download, list_dataset
from jtrain.errors import UserError

_HUB_PATH = re.compile(
    r"hf://(?:datasets/)?(?P<name>[\w.-]+/[\w.-]+)"
    r"(?:@(?P<revision>refs/convert/[\w.-]+|refs/pr/\d+|[^/]+))?/?(?P<inside>.*)"
)
_WILDCARD = re.compile(r"(\*\*/|\*\*|\*|\?|\[[^/\]]+\])")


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


def in_order(names: Sequence[str]) -> list[str]:
    return sorted(names, key=lambda name: name.split("/"))


def list_folder(folder: Path) -> Listing:
    """Links are followed, and no folder is entered twice."""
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
    return Listing(in_order(names), lambda names: folder)


def list_matches(pattern: str) -> tuple[Listing, str]:
    """The files that match, relative to the pattern's fixed beginning; and the rest of the pattern."""
    folder, rest = _split_on_disk(pattern)
    matches = filter(Path.is_file, matches_on_disk(pattern))
    # `**` follows links, around a loop too.
    unique: dict[Path, str] = {}
    for path in sorted(matches, key=lambda path: (len(path.parts), path)):
        unique.setdefault(path.parent.resolve() / path.name, path.relative_to(folder).as_posix())
    return Listing(in_order(list(unique.values())), lambda names: folder), rest


def matches_on_disk(pattern: str) -> Iterator[Path]:
    folder, rest = _split_on_disk(pattern)
    return (folder / name for name in glob.iglob(rest, root_dir=folder, recursive=True))  # noqa: PTH207


def _split_on_disk(pattern: str) -> tuple[Path, str]:
    """The name of a folder that exists is no pattern, even if it is `[2026] project`."""
    path = Path(pattern)
    existing = next(filter(os.path.isdir, path.parents), Path())
    base, rest = split_pattern(str(path.relative_to(existing)))
    return existing / base, rest


def split_pattern(pattern: str) -> tuple[str, str]:
    """`logs` and `2*/*.csv` for `logs/2*/*.csv`."""
    folder = _WILDCARD.split(pattern)[0].rpartition("/")
    return folder[0] or folder[1], pattern[len(folder[0] + folder[1]) :]


def matching(names: Sequence[str], pattern: str) -> list[str]:
    """As in a shell: `*` stays within a name, and `**` crosses folders."""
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
        names = in_order(listed)
        return Listing(names, fetch), revision, inside
    # With no connection this gives what was downloaded before; any other failure gets its message.
    folder = get([inside, f"{inside}/*"] if inside else ["*"])
    return list_folder(folder) if folder.is_dir() else Listing([], lambda names: folder), revision, inside
