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
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jtrain.kernels.experts.matmul import InStack
from jtrain.kernels.rounding import needs_rounding, round_master
from jtrain.parallel.layout import AXES, SHARD, Layout, Role
from jtrain.parameters import Kind, Weights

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


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PerLayer:
    """Stands in for a stack, with an array for each layer. `scan_layers` unrolls its loop over those."""

    layers: Sequence[Any]

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, layer: int) -> Any:
        return self.layers[layer]


def is_per_layer(leaf: Any) -> bool:
    return isinstance(leaf, PerLayer)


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
    """A device's `local` weights, for `all_gather` and arithmetic in `dtype`, with no gradient.

    `shapes` are global.
    """
    are_whole = layout.stage < Role.WEIGHT or layout.shards == 1

    def defer(name: str, shape: Any, value: Array) -> Any:
        axis = layout.split_axis(name, shape.shape, Role.WEIGHT)
        if needs_rounding(layout.parameters[name], local[name], dtype):
            return Deferred(value, None, axis, is_whole=axis is None, dtype=dtype, is_master=True)
        is_bulk = value is jax.tree.leaves(local[name])[0]  # of NF4, the codes
        if are_whole and is_bulk and layout.parameters[name].kind == Kind.EXPERTS:
            return InStack.of(value)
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


Body = Callable[[int, Array, Array, Any, Any], tuple[Array, Any]]
"""Takes a layer's place in the pattern, its input, the pattern's repeat, its weights and what all layers share.

It returns its output, and arrays to be stacked or None. It may close over no traced array."""

Shards = dict[int, Deferred]
"""The stacks of sharded weights, by their places among a layer's leaves."""

Wholes = dict[int, Array]
"""One layer of each, gathered."""


class _Between(NamedTuple):
    """What travels between two layers beside the hidden states."""

    next_weights: Wholes
    last_weights: Wholes
    """Zeros that nothing reads. In the backward pass, their cotangent holds the weights of the layer before."""


def scan_layers(
    body: Body, x: Array, pattern: Sequence[Any], shared: Any, checkpoint: Callable[[Any, bool], Any]
) -> tuple[Array, Any]:
    """Applies a layer of each of the `pattern`'s stacks in turn, until all are used.

    `checkpoint` wraps the part that a backward pass recomputes.

    At stage 3 it prefetches. Going forward, the scan's carry brings each layer its gathered weights. Going backward,
    the carry's cotangent does: the weights' gradient leaves through their sinks, so that place is free. No gathered
    weight is kept between the two passes.
    """
    if any(map(is_per_layer, jax.tree.leaves(pattern, is_per_layer))):
        return _unrolled(body, x, pattern, shared, checkpoint), None
    repeats, period = jnp.arange(len(jax.tree.leaves(pattern[0])[0])), len(pattern)
    flat = [jax.tree.flatten(stack, is_deferred) for stack in pattern]
    sharded = [{at: x for at, x in enumerate(leaves) if is_deferred(x) and not x.is_whole} for leaves, _ in flat]
    # What is scanned of a sharded weight is its sink. Its shards are read a layer ahead, so they stay outside.
    rests = [
        [x.sink if at in own else x for at, x in enumerate(leaves)]
        for (leaves, _), own in zip(flat, sharded, strict=True)
    ]
    shards = [{at: dataclasses.replace(leaf, sink=None) for at, leaf in own.items()} for own in sharded]

    def apply_gathered(place: int, wholes: Wholes, x: Array, rest: list[Any], repeat: Array, shared: Any) -> Any:
        own = list(rest)
        for at, whole in wholes.items():
            shard = shards[place][at]
            own[at] = dataclasses.replace(shard, value=whole.astype(shard.dtype), sink=rest[at], is_whole=True)
        return body(place, x, repeat, jax.tree.unflatten(flat[place][1], own), shared)

    def scanned(carry: tuple[_Between, Array], each: tuple[list[Any], Array]) -> tuple[tuple[_Between, Array], list]:
        (between, x), (rests, repeat), results = carry, each, []
        for place, rest in enumerate(rests):
            apply = checkpoint(functools.partial(apply_gathered, place), period > 1)
            if any(shards):
                between, (x, result) = _layer(apply, place, between, x, rest, repeat, shared, shards)
            else:
                x, result = apply({}, x, rest, repeat, shared)
            results += [] if result is None else [result]
        return (between, x), results

    carry, results = lax.scan(scanned, (_ahead_of(shards, 0, 0), x), (rests, repeats))
    stacked = jax.tree.map(lambda *stacks: jnp.concatenate(stacks), *results) if results else None
    return _turn_around(*carry, shards) if any(shards) else carry[1], stacked


def _unrolled(
    body: Body, x: Array, pattern: Sequence[Any], shared: Any, checkpoint: Callable[[Any, bool], Any]
) -> Array:
    # Under `jit`, each place of the pattern is traced and differentiated once.
    bodies = [jax.jit(checkpoint(functools.partial(body, place), True)) for place in range(len(pattern))]
    for repeat in range(len(next(filter(is_per_layer, jax.tree.leaves(pattern, is_per_layer))))):
        for apply, stack in zip(bodies, pattern, strict=True):
            layer = jax.tree.map(operator.itemgetter(repeat), stack, is_leaf=is_per_layer)
            x, result = apply(x, jnp.int32(repeat), layer, shared)
            assert result is None, "a model with experts is never unrolled"
    return x


def _gather_layer(shards: list[Shards], repeat: Array | int, place: int) -> Wholes:
    """`place` may lie in the repeat before or after. Past either end, it gathers from that end's repeat again."""
    repeat, own = repeat + place // len(shards), shards[place % len(shards)]
    wholes = {at: leaf.gather(jnp.clip(repeat, 0, len(leaf.value) - 1)) for at, leaf in own.items()}
    # Only floats have a cotangent to travel in. bf16 holds NF4's bytes exactly.
    return {at: x.astype(jnp.bfloat16) if x.dtype == jnp.uint8 else x for at, x in wholes.items()}


def _ahead_of(shards: list[Shards], repeat: Array | int, place: int) -> _Between:
    """What a layer gets in the forward pass."""
    return _Between(_gather_layer(shards, repeat, place), _like_layer(shards, place - 1))


def _behind(shards: list[Shards], repeat: Array | int, place: int) -> _Between:
    """What a layer gets in the backward pass."""
    return _Between(_like_layer(shards, place + 1), _gather_layer(shards, repeat, place))


def _like_layer(shards: list[Shards], place: int) -> Wholes:
    shapes = jax.eval_shape(lambda shards: _gather_layer(shards, 0, place), shards)
    return {at: jnp.zeros(x.shape, x.dtype) for at, x in shapes.items()}


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _layer(
    apply: Callable,
    place: int,
    between: _Between,
    x: Array,
    rest: Any,
    repeat: Array,
    shared: Any,
    shards: list[Shards],
) -> tuple[_Between, Any]:
    return _ahead_of(shards, repeat, place + 1), apply(between.next_weights, x, rest, repeat, shared)


def _layer_forward(
    apply: Callable,
    place: int,
    between: _Between,
    x: Array,
    rest: Any,
    repeat: Array,
    shared: Any,
    shards: list[Shards],
) -> tuple[tuple[_Between, Any], Any]:
    y, pull_back = jax.vjp(lambda *inputs: apply(*inputs, repeat, shared), between.next_weights, x, rest)
    pull_back.args_res[0] = None  # type: ignore[attr-defined]
    return (_ahead_of(shards, repeat, place + 1), y), (pull_back, repeat, shards)


def _layer_backward(apply: Callable, place: int, saved: Any, cotangents: tuple[_Between, Any]) -> tuple[Any, ...]:
    (pull_back, repeat, shards), (between, d_y) = saved, cotangents
    pull_back.args_res[0] = between.last_weights
    _, d_x, d_rest = pull_back(d_y)
    return _behind(shards, repeat, place - 1), d_x, d_rest, None, None, None


@jax.custom_vjp
def _turn_around(between: _Between, x: Array, shards: list[Shards]) -> Array:
    """Starts the backward pass with the last layer's weights."""
    return x


def _turn_around_backward(shards: list[Shards], d_x: Array) -> tuple[_Between, Array, None]:
    return _behind(shards, len(jax.tree.leaves(shards)[0]), -1), d_x, None


_layer.defvjp(_layer_forward, _layer_backward)
_turn_around.defvjp(lambda between, x, shards: (x, shards), _turn_around_backward)
