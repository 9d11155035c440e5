"""A state's arrays to and from Orbax's files, within a bound on the host's memory."""

import gc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
from orbax.checkpoint import v1 as ocp

from jtrain.parallel.plan import is_offloaded, short_lived

SMALLEST_GROUP_BYTES = 32 << 20
"""Each group costs a tenth of a second, so a state that is no larger is one group."""

_CHUNK_BYTES = 32 << 20


def by_path(tree: Any) -> dict[str, Any]:
    """Flat, so that the format does not depend on optax's classes."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=":"): leaf for path, leaf in jax.tree.leaves_with_path(tree)
    }


def group_bytes(tree: Any) -> int:
    """The most that is read or written at once, by all processes together. An array is never split."""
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


def write_in_groups(folder: Path, state: Any) -> None:
    """Returns when all is written. The host holds a copy of one group at a time."""
    with _saving_context(state):
        for group in _groups(state):
            ocp.partial.save(folder, jax.tree.map(_for_orbax, group))
            gc.collect()  # Orbax leaves the group's copies in reference cycles
        ocp.partial.finalize(folder)


def start_writing(folder: Path, state: Any) -> Callable[[], Any]:
    """Copies the whole state to the host. The result waits until all processes have written theirs."""
    with _saving_context(state):
        return ocp.save_async(folder, jax.tree.map(_for_orbax, by_path(state))).result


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


def _groups(tree: Any) -> list[dict[str, Any]]:
    limit = group_bytes(tree)
    groups: list[dict[str, Any]] = []
    for name, leaf in sorted(by_path(tree).items(), key=lambda item: -_bytes(item[1])):
        roomy = (group for group in groups if sum(map(_bytes, group.values())) + _bytes(leaf) <= limit)
        if (group := next(roomy, None)) is None:
            groups.append(group := {})
        group[name] = leaf
    return groups


def _bytes(leaf: Any) -> int:
    return leaf.size * leaf.dtype.itemsize
