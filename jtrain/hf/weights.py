"""Between our stacked arrays and Hugging Face's tensor for each layer."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jtrain.nn.names import Weights, is_stacked
from jtrain.parallel.plan import put, short_lived

TABLES = ("model.embed_tokens.weight", "lm_head.weight")

Reader = Callable[[str, Any], Any]
"""Given a tensor's name in a model file and the spec of the array that it goes into, returns the tensor."""


def file_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """The names in a model file of one of our arrays."""
    if is_stacked(name):
        return [f"model.layers.{layer}.{name.removeprefix('layers.')}" for layer in range(shape[0])]
    return [name if name.startswith("lm_head.") else f"model.{name}"]


def file_shapes(weights: Weights) -> dict[str, tuple[int, ...]]:
    return {
        file_name: array.shape[1:] if is_stacked(name) else array.shape
        for name, array in weights.items()
        for file_name in file_names(name, array.shape)
    }


@functools.partial(jax.jit, donate_argnums=0, static_argnums=3)
def _set_layer(stack: jax.Array, layer: int, tensor: jax.Array, sharding: NamedSharding) -> jax.Array:
    stack = jax.lax.dynamic_update_index_in_dim(stack, tensor.astype(stack.dtype), layer, 0)
    return jax.lax.with_sharding_constraint(stack, sharding)


@functools.partial(jax.jit, static_argnums=2)
def _whole(array: jax.Array, layer: int | None, replicated: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(array if layer is None else array[layer], replicated)


def load_weights(read: Reader, wanted: Weights) -> Weights:
    """Fills arrays of the `wanted` shapes, types and shardings, with one tensor on the host at a time."""
    weights = {}
    for name, spec in wanted.items():
        sources = file_names(name, spec.shape)
        if not is_stacked(name):
            weights[name] = put(read(sources[0], spec).astype(spec.dtype, copy=False), spec.sharding)
            continue
        parts, structure = jax.tree.flatten(spec)  # a quantised matrix has several
        stacks = [jnp.zeros(part.shape, part.dtype, device=part.sharding) for part in parts]
        for layer, source in enumerate(sources):
            for index, (part, tensor) in enumerate(zip(parts, jax.tree.leaves(read(source, spec)), strict=True)):
                shard = put(tensor, NamedSharding(part.sharding.mesh, P(*list(part.sharding.spec)[1:])))
                stacks[index] = _set_layer(stacks[index], layer, shard, part.sharding).block_until_ready()
        weights[name] = jax.tree.unflatten(structure, stacks)
    return weights


def file_tensors(weights: Weights) -> Iterator[tuple[str, np.ndarray]]:
    """Gathers a tensor at a time, so every process must run through it."""
    for name, array in sorted(weights.items()):
        for layer, file_name in enumerate(file_names(name, array.shape)):
            yield file_name, on_host(array, layer if is_stacked(name) else None)


def on_host(array: Any, layer: int | None = None) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array if layer is None else array[layer]
    if layer is None and array.is_fully_addressable:
        return np.asarray(short_lived(array))  # joined on the host: a device may have no room for a whole table
    return np.asarray(_whole(array, layer, NamedSharding(array.sharding.mesh, P())))
