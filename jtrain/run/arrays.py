"""Writing and reading a checkpoint's arrays with Orbax, in groups that bound the host's memory.

Orbax takes a path for a glob pattern, for a URL and for a key of TensorStore's. Under one with `[...]` it finds none
of the parts that it has just written, skips their merge, and reports success. So it gets a checkpoint's own path only
if that is plain, and otherwise links to it in a temporary folder.
"""

import contextlib
import ctypes
import gc
import json
import math
import re
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import jax
import numpy as np
import tensorstore
from orbax.checkpoint import v1 as ocp

from jtrain.errors import UserError
from jtrain.parallel import processes
from jtrain.parallel.layout import is_offloaded, short_lived

SMALLEST_GROUP_BYTES = 32 << 20
"""Each group costs a tenth of a second, so a state that is no larger is one group."""

_CHUNK_BYTES = 32 << 20
_PLAIN_PATH = re.compile(r"(?!.*(\.__lock|\.\.))[A-Za-z0-9_./ -]+")
_INDEX = "manifest.ocdbt"
_MERGED_JSON = re.compile(r"state/(_METADATA|_sharding|array_metadatas/.*)")


def by_path(tree: Any) -> dict[str, Any]:
    """A tree's leaves by their paths, so that the stored format does not depend on optax's classes."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=":"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def group_bytes(tree: Any) -> int:
    """The most bytes that are read or written at once, by all processes together. An array is never split."""
    return max(SMALLEST_GROUP_BYTES, *map(_bytes, jax.tree.leaves(tree)))


def read(folder: Path, wanted: Any, *, alone: bool = False) -> Any:
    """A tree like `wanted`, whose leaves give shapes and shardings. It may be a part of what was saved."""
    context = ocp.Context()
    context.pytree.loading.partial_load = True
    if alone and jax.process_count() > 1:  # without waiting for the other processes
        options, own = context.multiprocessing, jax.process_index()
        options.primary_host, options.active_processes, options.barrier_sync_key_prefix = own, {own}, f"alone{own}"
    arrays: dict[str, Any] = {}
    with context:
        for group in _groups(wanted):
            arrays |= jax.block_until_ready(ocp.load(folder, group))
    return jax.tree.unflatten(jax.tree.structure(wanted), [arrays[name] for name in by_path(wanted)])


def open_all(folder: Path) -> None:
    """Raises unless the reader finds every array. It reads no values, and one process or thread may do it alone."""
    if not ocp.metadata(folder).metadata:  # Orbax only logs the cause
        raise ValueError("Orbax cannot open them")


def read_back(folder: Path, shapes: Any) -> None:
    """Reads this process's share of the arrays to the host, a group at a time, and drops them.

    The processes of a host together stay within one group, so with several, the largest arrays are left out.
    """
    count, own = jax.process_count(), jax.process_index()
    limit = max(SMALLEST_GROUP_BYTES, group_bytes(shapes) // count)
    groups = _groups({name: leaf for name, leaf in by_path(shapes).items() if _bytes(leaf) <= limit})
    errors = []
    # Orbax numbers its barriers by counting calls, so all processes make equally many, even after a failure.
    for turn in range(math.ceil(len(groups) / count)):
        group = groups[(turn * count + own) % len(groups)]
        _return_freed_memory()
        try:
            read(folder, {name: _on_host(leaf) for name, leaf in group.items()}, alone=True)
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def write_in_groups(folder: Path, state: Any) -> None:
    """Writes the state, and returns when it is done. The host holds a copy of one group at a time."""
    with _for_writing(folder) as path, _saving_context(state):
        for group in _groups(state):
            ocp.partial.save(path, jax.tree.map(_for_orbax, group))
            gc.collect()  # Orbax leaves the group's copies in reference cycles
        ocp.partial.finalize(path)


def start_writing(folder: Path, state: Any) -> Callable[[], None]:
    """Copies the whole state to the host. Returns a function that waits until all processes have written theirs."""
    with contextlib.ExitStack() as stack, _saving_context(state):
        path = stack.enter_context(_for_writing(folder))
        response = ocp.save_async(path, jax.tree.map(_for_orbax, by_path(state)))
        in_use = stack.pop_all()

    def wait() -> None:
        with in_use:
            response.result()

    return wait


def require_reachable(folder: Path) -> None:
    """Refuses a folder that Orbax can reach only through links, if those cannot be made."""
    if not _PLAIN_PATH.fullmatch(str(folder)):
        with _making_links(folder), tempfile.TemporaryDirectory(dir=_temporary_parent()) as temporary:
            Path(temporary, "link").symlink_to(folder)


@contextlib.contextmanager
def for_reading(folder: Path, names: Collection[str], has_other_files: bool) -> Iterator[Path]:
    """A folder with just those files of `folder`, merged if Orbax left them in parts. `folder` is not changed."""
    folder = folder.absolute()
    is_in_parts = f"state/{_INDEX}" not in names and any(name.endswith(_INDEX) for name in names)
    if _PLAIN_PATH.fullmatch(str(folder)) and not has_other_files and not is_in_parts:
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


def _saving_context(state: Any) -> Any:
    context = ocp.Context()
    saving = context.array.saving
    # XLA's pinned pool grows in powers of two, and never gives memory back.
    saving.enable_pinned_host_transfer = False
    # Trained floats shrink by an eighth, and take three times as long to write.
    saving.use_compression = False
    saving.storage_options.chunk_byte_size = _CHUNK_BYTES
    context.memory.write_concurrent_bytes = 2 * group_bytes(state)
    return context


def _for_orbax(array: jax.Array) -> jax.Array:
    """The same values in an array that only the writer holds."""
    if is_offloaded(array):  # Orbax would keep a pointer to it, and a step cannot take over a buffer that is held
        return jax.device_put(array, array.sharding.with_memory_kind("device"))
    return short_lived(array)


def _return_freed_memory() -> None:
    """Has glibc give back what the writer's threads have freed, which can be more than a group."""
    with contextlib.suppress(AttributeError):  # other C libraries have no such function
        ctypes.CDLL(None).malloc_trim(0)


def _on_host(leaf: Any) -> np.ndarray:
    """Asks Orbax for a NumPy array like `leaf`. A random key is stored as its bits."""
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        leaf = jax.eval_shape(jax.random.key_data, leaf)
    return np.empty(leaf.shape, leaf.dtype)


def _groups(tree: Any) -> list[dict[str, Any]]:
    """The leaves by path, packed into groups of at most `group_bytes`: the largest first, each where it first fits."""
    limit = group_bytes(tree)
    groups: list[dict[str, Any]] = []
    for name, leaf in sorted(by_path(tree).items(), key=lambda item: -_bytes(item[1])):
        group = next((group for group in groups if sum(map(_bytes, group.values())) + _bytes(leaf) <= limit), {})
        if not group:
            groups.append(group)
        group[name] = leaf
    return groups


def _bytes(leaf: Any) -> int:
    return leaf.size * leaf.dtype.itemsize


@contextlib.contextmanager
def _for_writing(folder: Path) -> Iterator[Path]:
    """A path to `folder`, which Orbax will create. All processes call it, and get the same path, as Orbax demands."""
    paths, tokens = zip(*processes.gather([str(folder), uuid.uuid4().hex]), strict=True)
    if len(set(paths)) == 1 and _PLAIN_PATH.fullmatch(str(folder)):
        yield folder
        return
    link = _temporary_parent() / f"jtrain-{tokens[0]}"
    with _making_links(folder), contextlib.suppress(FileExistsError):  # by another process of this host
        link.symlink_to(folder.parent)
    try:
        yield link / folder.name
    finally:
        link.unlink(missing_ok=True)  # a save ends with a barrier, so no process still needs it


def _temporary_parent() -> Path:
    """The folder for the links, which is the same on all hosts, whose TMPDIR may differ."""
    usual = tempfile.gettempdir()
    return Path(usual if _PLAIN_PATH.fullmatch(usual) and jax.process_count() == 1 else "/tmp")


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
    """Makes `view` one store out of those of each group and process, by links. No array is copied."""
    documents: dict[str, Any] = {}
    for name in names:
        group, inside = name.split("/", 1) if ".partial_save" in name else ("", name)
        parts = PurePosixPath(inside).parts
        if _MERGED_JSON.fullmatch(inside):
            documents[inside] = _joined(documents.get(inside), json.loads((folder / name).read_bytes()))
        elif len(parts) > 2:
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
