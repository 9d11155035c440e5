"""The paths that Orbax is given: a checkpoint's own if that is safe, and otherwise links to it in a temporary folder.

Orbax takes a path for a glob pattern, for a URL and for a key of TensorStore's. Under one with `[...]` it finds none
of the parts that it has just written, skips their merge, and reports success.
"""

import contextlib
import json
import re
import tempfile
import uuid
from collections.abc import Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import tensorstore

from jtrain.errors import UserError
from jtrain.parallel import processes

_PLAIN = re.compile(r"(?!.*(\.__lock|\.\.))[A-Za-z0-9_./ -]+")
_INDEX = "manifest.ocdbt"
_MERGED_JSON = re.compile(r"state/(_METADATA|_sharding|array_metadatas/.*)")


def require_reachable(folder: Path) -> None:
    if not _is_plain(folder):
        with _making_links(folder), tempfile.TemporaryDirectory(dir=_temporary_parent()) as temporary:
            Path(temporary, "link").symlink_to(folder)


@contextlib.contextmanager
def for_writing(folder: Path) -> Iterator[Path]:
    """A path to `folder`, which Orbax will create. All processes call it, and get the same path, as Orbax demands."""
    paths, tokens = zip(*processes.gather([str(folder), uuid.uuid4().hex]), strict=True)
    if len(set(paths)) == 1 and _is_plain(folder):
        yield folder
        return
    link = _temporary_parent() / f"jtrain-{tokens[0]}"
    with _making_links(folder), contextlib.suppress(FileExistsError):  # by another process of this host
        link.symlink_to(folder.parent)
    try:
        yield link / folder.name
    finally:
        link.unlink(missing_ok=True)  # a save ends with a barrier, so no process still needs it


@contextlib.contextmanager
def for_reading(folder: Path, names: Collection[str], has_other_files: bool) -> Iterator[Path]:
    """A folder with just those files of `folder`, merged if Orbax left them in parts. `folder` is not changed."""
    folder = folder.absolute()
    is_in_parts = f"state/{_INDEX}" not in names and any(name.endswith(_INDEX) for name in names)
    if _is_plain(folder) and not has_other_files and not is_in_parts:
        yield folder
        return
    with _making_links(folder):
        temporary = tempfile.TemporaryDirectory(prefix="jtrain-", dir=_temporary_parent())
    with temporary:
        view = Path(temporary.name, "arrays")
        if is_in_parts:
            _merge(folder, names, view)
        else:
            for name in names:
                _link(view / name, folder / name)
        yield view


def _is_plain(path: Path) -> bool:
    return bool(_PLAIN.fullmatch(str(path)))


def _temporary_parent() -> Path:
    """The same on all hosts, whose TMPDIR may differ."""
    usual = Path(tempfile.gettempdir())
    return usual if _is_plain(usual) and jax.process_count() == 1 else Path("/tmp")


@contextlib.contextmanager
def _making_links(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Orbax can reach {target} only through links in a temporary folder, and they cannot be made: {error}. "
            "Free some space there, set TMPDIR to a local folder, or use a path of only letters, digits and `_-.`."
        ) from error


def _link(path: Path, target: Path) -> None:
    with _making_links(target):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(target)


def _merge(folder: Path, names: Collection[str], view: Path) -> None:
    """Each group of arrays has a folder of its own, and in that each process a store. No array is copied."""
    documents: dict[str, Any] = {}
    for name in names:
        group, inside = name.split("/", 1) if ".partial_save" in name else ("", name)
        if _MERGED_JSON.fullmatch(inside):
            documents[inside] = _joined(documents.get(inside), json.loads((folder / name).read_bytes()))
        elif len(parts := PurePosixPath(inside).parts) > 2:
            _link(view.joinpath(parts[0], parts[1] + group.rpartition("_")[2], *parts[2:]), folder / name)
        elif not (view / inside).is_symlink():
            _link(view / inside, folder / name)
    for name, document in documents.items():
        (view / name).parent.mkdir(exist_ok=True)
        (view / name).write_text(json.dumps(document))
    context, transaction = tensorstore.Context(), tensorstore.Transaction(atomic=True)
    merged = _open_store(view / "state", context).with_transaction(transaction)
    for index in sorted(view.glob(f"state/*/{_INDEX}")):
        _open_store(index.parent, context).experimental_copy_range_to(merged).result()
    transaction.commit_sync()


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, dict):
        return first | {key: _joined(first.get(key), value) for key, value in second.items()}
    return first + second if isinstance(first, list) else second


def _open_store(folder: Path, context: Any) -> Any:
    spec = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{folder}/"}}
    return tensorstore.KvStore.open(spec, context=context).result()
