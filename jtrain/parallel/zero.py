"""ZeRO (Rajbhandari et al. 2020), or FSDP, written by hand for code that runs inside `Layout.per_device`.

| Stage | Weights | Gradients                                                |
|-------|---------|----------------------------------------------------------|
| 0     | whole   | all-reduced once a step                                  |
| 1     | whole   | reduce-scattered once a step                             |
| 2     | whole   | reduce-scattered as each layer's appears                 |
| 3     | sharded | the same; weights are all-gathered one layer ahead       |
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.kernels.rounding import needs_rounding, round_master
from jtrain.parallel.layout import AXES, SHARD, Layout, Role
from jtrain.parameters import Weights

Tree = TypeVar("Tree")
Input = TypeVar("Input", Array, None)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Deferred:
    """Stands in for a weight until `all_gather`, so that a scan over layers can slice it first."""

    value: Array
    sink: Array | None
    """A dummy that receives the gradient: in fp32, and shaped like this device's share of it."""
    axis: int | None = dataclasses.field(metadata={"static": True})
    is_whole: bool = dataclasses.field(metadata={"static": True})
    dtype: jnp.dtype = dataclasses.field(metadata={"static": True})
    """The type of the arithmetic, which is also the type in which it is all-gathered."""
    gradient_dtype: Any = dataclasses.field(default=jnp.float32, metadata={"static": True})
    """The type in which its gradient is reduce-scattered."""
    is_master: bool = dataclasses.field(default=False, metadata={"static": True})
    """Whether it is rounded to `dtype` stochastically."""

    def gather(self, layer: Array | None = None) -> Array:
        shard = self.value if layer is None else self.value[layer]
        return _gather(self._rounded(shard).astype(self.dtype), self.axis)

    def whole(self) -> Array:
        value = lax.stop_gradient(self._rounded(self.value) if self.is_whole else self.gather())
        return value if self.sink is None else _divert_gradient(self.axis, value.astype(self.gradient_dtype), self.sink)

    def _rounded(self, value: Array) -> Array:
        return round_master(value, self.dtype) if self.is_master else value


def is_deferred(leaf: Any) -> bool:
    return isinstance(leaf, Deferred)


def all_gather(module: Tree) -> Tree:
    """`module` with whole weights in the place of `Deferred` ones."""
    return all_gather_for(module, None)[0]


def all_gather_for(module: Tree, x: Input) -> tuple[Tree, Input]:
    """`all_gather`, for a module that is about to take `x`.

    Its gradients are then ready with that of `x`, and travel while the backward pass goes on. XLA would make them last.
    """
    leaves, structure = jax.tree.flatten(module, is_deferred)
    deferred = {place: leaf for place, leaf in enumerate(leaves) if is_deferred(leaf)}
    wholes = {place: leaf.whole() for place, leaf in deferred.items()}
    trained = [place for place, leaf in deferred.items() if leaf.sink is not None]
    scattered = {place: wholes[place] for place in trained if deferred[place].axis is not None}
    if x is not None and scattered:
        scattered, x = _gradients_together((scattered, x))
        wholes |= scattered
    wholes |= {place: wholes[place].astype(jnp.float32) for place in trained}  # the MLP's tiles sum in this type
    return jax.tree.unflatten(structure, [wholes.get(place, leaf) for place, leaf in enumerate(leaves)]), x


def _gather(shard: Array, axis: int | None) -> Array:
    return shard if axis is None else lax.all_gather(shard, SHARD, axis=shard.ndim + axis, tiled=True)


def reduce_scatter(whole: Array, axis: int | None) -> Array:
    return whole if axis is None else lax.psum_scatter(whole, SHARD, scatter_dimension=whole.ndim + axis, tiled=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _divert_gradient(axis: int | None, whole: Array, sink: Array) -> Array:
    return whole


def _scatter_to_sink(axis: int | None, _: None, gradient: Array) -> tuple[None, Array]:
    return None, reduce_scatter(gradient, axis).astype(jnp.float32)


@jax.custom_vjp
def _gradients_together(arrays: Tree) -> Tree:
    return arrays


_divert_gradient.defvjp(lambda axis, whole, sink: (whole, None), _scatter_to_sink)
_gradients_together.defvjp(lambda arrays: (arrays, None), lambda _, gradients: (lax.optimization_barrier(gradients),))


def deferred(layout: Layout, shapes: Weights, local: Weights, dtype: jnp.dtype) -> Weights:
    """A device's `local` weights, ready for `all_gather` and for arithmetic in `dtype`. `shapes` are global."""

    def defer(name: str, shape: Any, value: Array) -> Any:
        axis = layout.split_axis(name, shape.shape, Role.WEIGHT)
        if needs_rounding(layout.parameters[name], local[name], dtype):
            return Deferred(value, None, axis, is_whole=axis is None, dtype=dtype, is_master=True)
        return value if axis is None else Deferred(value, None, axis, is_whole=False, dtype=value.dtype)

    return {name: jax.tree.map(functools.partial(defer, name), shapes[name], local[name]) for name in local}


def write_back(layout: Layout, weights: Weights, updated: Weights) -> Weights:
    """Brings `updated`, which is sharded as the optimiser's state is, into the place of `weights`. On global arrays.

    At stages 1 and 2 that is an all-gather, done a layer at a time and in place, so that it needs no second copy.
    """
    axes = {name: layout.split_axis(name, x.shape, Role.OPTIMIZER) for name, x in weights.items()}
    split = {name: axis for name, axis in axes.items() if axis is not None and layout.stage < Role.WEIGHT}
    if not split:
        return updated

    def gather_all(old: Weights, own: Weights) -> Weights:
        def gather_layer(layer: Array, stacks: Weights) -> Weights:
            return {name: stack.at[layer].set(_gather(own[name][layer], split[name])) for name, stack in stacks.items()}

        stacks = {name: old[name] for name in split if layout.parameters[name].is_stacked}
        if stacks:
            stacks = lax.fori_loop(0, len(next(iter(stacks.values()))), gather_layer, stacks)
        return own | {name: _gather(own[name], axis) for name, axis in split.items() if name not in stacks} | stacks

    whole, sharded = layout.specs(weights, Role.WEIGHT), layout.specs(weights, Role.OPTIMIZER)
    return layout.per_device(gather_all, (whole, sharded), whole)(weights, updated)


def sum_over_devices(values: Tree) -> Tree:
    return lax.psum(values, AXES)


def largest_of_devices(values: Tree) -> Tree:
    return lax.pmax(values, AXES)


Body = Callable[[Array, Array, Any, Any], Array]
"""Takes a layer's input, its number, its weights and what all layers share. It may close over no traced array."""

Shards = dict[int, Deferred]
"""The stacks of sharded weights, by their places among a layer's leaves."""

Wholes = dict[int, Array]
"""One layer of each, gathered."""


def scan_layers(
    body: Body, x: Array, layers: Any, shared: Any, checkpoint: Callable[[Any], Any], unroll: bool
) -> Array:
    """Applies each of the stacked `layers` in turn. `checkpoint` wraps the part that a backward pass recomputes.

    At stage 3 it prefetches. Going forward, the scan's carry brings each layer its gathered weights. Going backward,
    the carry's cotangent does: the weights' gradient leaves through their sinks, so that place is free. No gathered
    weight is kept between the two passes.
    """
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

    carry, _ = lax.scan(scanned, (_gather_layer(shards, 0), x), (rest, numbers))
    return _turn_around(*carry, shards)


def _gather_layer(shards: Shards, number: Array | int) -> Wholes:
    """Past either end, it gathers that end's layer again."""
    wholes = {place: leaf.gather(jnp.clip(number, 0, len(leaf.value) - 1)) for place, leaf in shards.items()}
    # Only floats have a cotangent to travel in. bf16 holds NF4's bytes exactly.
    return {place: x.astype(jnp.bfloat16) if x.dtype == jnp.uint8 else x for place, x in wholes.items()}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(
    apply: Callable[..., Array], wholes: Wholes, x: Array, rest: Any, number: Array, shared: Any, shards: Shards
) -> tuple[Wholes, Array]:
    return _gather_layer(shards, number + 1), apply(wholes, x, rest, number, shared)


def _layer_forward(
    apply: Callable[..., Array], wholes: Wholes, x: Array, rest: Any, number: Array, shared: Any, shards: Shards
) -> tuple[tuple[Wholes, Array], Any]:
    y, pull_back = jax.vjp(lambda *inputs: apply(*inputs, number, shared), wholes, x, rest)
    pull_back.args_res[0] = None  # type: ignore[attr-defined]
    return (_gather_layer(shards, number + 1), y), (pull_back, number, shards)


def _layer_backward(apply: Callable[..., Array], saved: Any, cotangents: tuple[Wholes, Array]) -> tuple[Any, ...]:
    (pull_back, number, shards), (wholes, d_y) = saved, cotangents
    pull_back.args_res[0] = wholes
    _, d_x, d_rest = pull_back(d_y)
    return _gather_layer(shards, number - 1), d_x, d_rest, None, None, None


@jax.custom_vjp
def _turn_around(wholes: Wholes, x: Array, shards: Shards) -> Array:
    """Starts the backward pass with the last layer's weights."""
    return x


def _turn_around_backward(shards: Shards, d_x: Array) -> tuple[Wholes, Array, None]:
    return _gather_layer(shards, len(next(iter(shards.values())).value) - 1), d_x, None


_layer.defvjp(_layer_forward, _layer_backward)
_turn_around.defvjp(lambda wholes, x, shards: (x, shards), _turn_around_backward)
