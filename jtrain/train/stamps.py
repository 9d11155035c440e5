"""`jtrain.json`, which says what a folder holds and lists the files in it that jtrain wrote. The rest is the user's."""

import contextlib
import re
from pathlib import Path, PurePosixPath
from typing import Any

from jtrain import messages
from jtrain.errors import UserError
from jtrain.files import input_digest, read_json_object
from jtrain.hf.tensors import TensorFiles

FORMAT_VERSION = 1
STAMP = "jtrain.json"

_CARD = "README.md"
_WEIGHTS = re.compile(r"(adapter_)?model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")
_BESIDE_WEIGHTS = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
_OTHER_NAMES = (
    *(_CARD, *_BESIDE_WEIGHTS, "config.json", "adapter_config.json"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
)
_FIRST_CARD = re.compile(rb"---\n[^#]*---\n\n# .*\n\nTrained with jtrain\. Load this folder with \S+\n\n(\|.*\|\n)+")


def read_stamp(folder: Path) -> dict[str, Any]:
    return read_json_object(folder / STAMP) if (folder / STAMP).is_file() else {}


def readable_stamp(folder: Path) -> dict[str, Any]:
    """Empty if it is missing or damaged."""
    try:
        return read_stamp(folder)
    except UserError:
        return {}


def describe_file(path: Path) -> list:
    """Its entry in a stamp's `files`. One that cannot be read matches none."""
    try:
        return [path.stat().st_size, input_digest(path)]
    except (OSError, UserError):
        return []


def listed_files(folder: Path) -> dict[str, list] | None:
    """None if there is no stamp, or one of the first release, which lists nothing."""
    files = readable_stamp(folder).get("files")
    if not isinstance(files, dict):
        return None
    paths = {name: PurePosixPath(name) for name in files}
    return {name: files[name] for name, path in paths.items() if not path.is_absolute() and ".." not in path.parts}


def own_names(folder: Path) -> list[str]:
    """The files that are there under a name that jtrain wrote, or without a list, under any that it uses."""
    if (listed := listed_files(folder)) is not None:
        return [name for name in listed if (folder / name).is_file()]
    paths = [path for pattern in _OTHER_NAMES for path in folder.glob(pattern)]
    paths += [path for path in folder.glob("*") if _WEIGHTS.fullmatch(path.name)]
    names = sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())
    if not (stamp := readable_stamp(folder)):
        return names
    of_the_other_kind = ("model", "config.json") if "base" in stamp else ("adapter_",)  # such as the user's merge
    return [name for name in names if not name.startswith(of_the_other_kind)]


def describe_own_files(folder: Path) -> dict[str, list]:
    return {name: describe_file(folder / name) for name in own_names(folder)}


def holds_model(folder: Path) -> bool:
    """Or what is left of one."""
    return (folder / STAMP).exists() or any(map(_WEIGHTS.fullmatch, own_names(folder)))


def unchanged_names(folder: Path) -> set[str]:
    """The files that are known to be as jtrain wrote them. Only these may be deleted."""
    names = [name for name in own_names(folder) if not (folder / name).is_symlink()]
    if (listed := listed_files(folder)) is not None:
        return {name for name in names if describe_file(folder / name) == listed[name]}
    if not readable_stamp(folder):
        return set()
    written = (folder / STAMP).stat().st_mtime_ns  # after the other files

    def is_unchanged(name: str) -> bool:
        if name == _CARD:
            return bool(_FIRST_CARD.fullmatch((folder / name).read_bytes()))
        return bool(_WEIGHTS.fullmatch(name)) or (folder / name).stat().st_mtime_ns <= written

    return set(filter(is_unchanged, names))


def find_faults(folder: Path) -> dict[str, str]:
    """Each file of a model's folder that is `missing`, `damaged`, or `changed` as an edit would. Cards may change."""
    if "step" not in readable_stamp(folder):
        return {STAMP: "damaged" if (folder / STAMP).exists() else "missing"}
    listed = listed_files(folder)
    return _unlisted_faults(folder) if listed is None else listed_faults(folder, listed)


def listed_faults(folder: Path, listed: dict[str, list]) -> dict[str, str]:
    faults = {}
    for name, entry in listed.items():
        if not (folder / name).is_file():
            faults[name] = "missing"
        elif name != _CARD and describe_file(folder / name) != entry:
            faults[name] = "damaged" if _WEIGHTS.fullmatch(name) or _is_bad_json(folder / name) else "changed"
    return faults


def _unlisted_faults(folder: Path) -> dict[str, str]:
    """Without hashes, only what cannot be read is found."""
    names = own_names(folder)
    is_adapter = "base" in readable_stamp(folder)
    faults = {name: "damaged" for name in names if _is_bad_json(folder / name)}
    if is_adapter or set(_BESIDE_WEIGHTS) & set(names):  # a task's model has only weights
        needed = (*_BESIDE_WEIGHTS, "adapter_config.json" if is_adapter else "config.json")
        faults |= {name: "missing" for name in needed if name not in names}
    stem = "adapter_model" if is_adapter else "model"
    with contextlib.suppress(UserError):
        TensorFiles(folder, stem)
        return faults
    return faults | {f"{stem}.safetensors": "damaged" if any(map(_WEIGHTS.fullmatch, names)) else "missing"}


def _is_bad_json(path: Path) -> bool:
    try:
        return path.suffix == ".json" and not read_json_object(path)
    except UserError:
        return True


def is_broken(faults: dict[str, str]) -> bool:
    return any(fault != "changed" and name != _CARD for name, fault in faults.items())


def in_words(faults: dict[str, str]) -> str:
    return ", ".join(f"{name} is {fault}" for name, fault in faults.items())


def warn_of_changes(folder: Path) -> None:
    """For a folder that is about to be read, whoever wrote it."""
    faults = listed_faults(folder, listed_files(folder) or {})
    faults.pop(_CARD, None)
    if faults:
        messages.warn(f"{folder} is not as jtrain wrote it: {in_words(faults)}.")
