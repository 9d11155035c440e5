"""A scan over layers that, at ZeRO stage 3, gathers the next layer's weights while it computes with this one's.

Going forward, the scan's carry brings each layer its gathered weights. Going backward, the carry's cotangent does: the
weights' gradient leaves through their sinks, so that place is free. No gathered weight is kept between the two passes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.parallel.zero import Deferred, is_deferred

Body = Callable[[Array, Array, Any, Any], Array]
"""Takes a layer's input, its number, its weights and what all layers share. It may close over no traced array."""

Shards = dict[int, Deferred]
"""The stacks of sharded weights, by their places among a layer's leaves."""

Wholes = dict[int, Array]
"""One layer of each, gathered."""


def scan_layers(
    body: Body, x: Array, layers: Any, shared: Any, checkpoint: Callable[[Any], Any], unroll: bool
) -> Array:
    """Applies each of the stacked `layers` in turn. `checkpoint` wraps the part that a backward pass recomputes."""
    leaves, structure = jax.tree.flatten(layers, is_deferred)
    numbers = jnp.arange(len(jax.tree.leaves(layers)[0]))
    sharded = {place: leaf for place, leaf in enumerate(leaves) if is_deferred(leaf) and not leaf.is_whole}
    if not sharded:
        apply = checkpoint(lambda x, number, layer: body(x, number, layer, shared))
        return lax.scan(lambda x, each: (apply(x, *each), None), x, (numbers, layers), unroll=unroll)[0]

    # What is scanned of a sharded weight is its sink. Its shards are read a layer ahead, so they stay outside.
    rest = [leaf.sink if place in sharded else leaf for place, leaf in enumerate(leaves)]
    shards = {place: dataclasses.replace(leaf, sink=None) for place, leaf in sharded.items()}

    @checkpoint
    def apply_gathered(wholes: Wholes, x: Array, rest: list[Any], number: Array, shared: Any) -> Array:
        own = list(rest)
        for place, whole in wholes.items():
            value = whole.astype(shards[place].dtype)
            own[place] = dataclasses.replace(shards[place], value=value, sink=rest[place], is_whole=True)
        return body(x, number, jax.tree.unflatten(structure, own), shared)

    def scanned(carry: tuple[Wholes, Array], each: tuple[list[Any], Array]) -> tuple[tuple[Wholes, Array], None]:
        return _layer(apply_gathered, *carry, *each, shared, shards), None

    carry, _ = lax.scan(scanned, (_gather(shards, 0), x), (rest, numbers))
    return _turn_around(*carry, shards)


def _gather(shards: Shards, number: Array | int) -> Wholes:
    """Past either end, it gathers that end's layer again."""
    wholes = {place: leaf.gather(jnp.clip(number, 0, len(leaf.value) - 1)) for place, leaf in shards.items()}
    # Only floats have a cotangent to travel in. bf16 holds NF4's bytes exactly.
    return {place: x.astype(jnp.bfloat16) if x.dtype == jnp.uint8 else x for place, x in wholes.items()}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(
    apply: Callable[..., Array], wholes: Wholes, x: Array, rest: Any, number: Array, shared: Any, shards: Shards
) -> tuple[Wholes, Array]:
    return _gather(shards, number + 1), apply(wholes, x, rest, number, shared)


def _layer_forward(
    apply: Callable[..., Array], wholes: Wholes, x: Array, rest: Any, number: Array, shared: Any, shards: Shards
) -> tuple[tuple[Wholes, Array], Any]:
    y, pull_back = jax.vjp(lambda *inputs: apply(*inputs, number, shared), wholes, x, rest)
    pull_back.args_res[0] = None  # type: ignore[attr-defined]
    return (_gather(shards, number + 1), y), (pull_back, number, shards)


def _layer_backward(apply: Callable[..., Array], saved: Any, cotangents: tuple[Wholes, Array]) -> tuple[Any, ...]:
    (pull_back, number, shards), (wholes, d_y) = saved, cotangents
    pull_back.args_res[0] = wholes
    _, d_x, d_rest = pull_back(d_y)
    return _gather(shards, number - 1), d_x, d_rest, None, None, None


@jax.custom_vjp
def _turn_around(wholes: Wholes, x: Array, shards: Shards) -> Array:
    """Starts the backward pass with the last layer's weights."""
    return x


def _turn_around_backward(shards: Shards, d_x: Array) -> tuple[Wholes, Array, None]:
    return _gather(shards, len(next(iter(shards.values())).value) - 1), d_x, None


_layer.defvjp(_layer_forward, _layer_backward)
_turn_around.defvjp(lambda wholes, x, shards: (x, shards), _turn_around_backward)
