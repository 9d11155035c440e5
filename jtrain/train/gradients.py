"""Gradient accumulation: summing a step's gradient in place over micro-batches and devices, and measuring its noise."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jtrain.data.packing import Batch
from jtrain.errors import TrainingError, first_line
from jtrain.kernels import fp8, hints
from jtrain.kernels.rounding import needs_rounding, round_master
from jtrain.models.decoder import ForwardPass
from jtrain.models.experts import Load
from jtrain.models.layers import joined_names
from jtrain.objectives import Objective, Statistics
from jtrain.objectives.balance import Balance
from jtrain.parallel.layout import AXES, REPLICA, SHARD, Layout, Role
from jtrain.parallel.zero import Deferred, PerLayer, deferred, reduce_scatter, sum_over_devices
from jtrain.parameters import Kind, Parameter, Weights


class Accumulator:
    """One device's fp32 sums of gradients over a step's micro-batches.

    A step differentiates with respect to `inputs`, computes with `weights(inputs)`, and adds the result to `sums`.
    """

    def __init__(
        self, layout: Layout, shapes: Weights, trainable: Weights, frozen: Weights, forward: ForwardPass
    ) -> None:
        """`shapes` are global."""
        dtype = forward.dtype
        self._layout, self._shapes, self._trainable, self._dtype = layout, shapes, trainable, dtype
        self._frozen = deferred(layout, shapes, frozen, dtype)
        axes = {name: layout.split_axis(name, shapes[name].shape, Role.ACCUMULATOR) for name in trainable}
        self._axes = {name: axis for name, axis in axes.items() if axis is not None}
        self._masters = [name for name, x in trainable.items() if needs_rounding(layout.parameters[name], x, dtype)]
        self._diverted = [
            name for name, x in trainable.items() if name in (*self._axes, *self._masters) or x.dtype != jnp.float32
        ]
        self.sums = {name: jax.new_ref(self._zeros(name)) for name in trainable}

    @property
    def inputs(self) -> Weights:
        return self._trainable | {name: self._zeros(name) for name in self._diverted}

    def weights(self, inputs: Weights) -> Weights:
        return self._frozen | inputs | {name: self._deferred(name, inputs[name]) for name in self._diverted}

    @contextlib.contextmanager
    def whole_sum(self, name: str | None) -> Iterator[Any]:
        """A `jax.Ref` of the weight's whole shape, for a gradient that is made by hand."""
        if name is None or name not in self._axes:
            yield None if name is None else self.sums[name]
            return
        whole = jax.new_ref(jnp.zeros(self._shapes[name].shape, jnp.float32))
        yield whole
        self.sums[name][...] += reduce_scatter(jax.freeze(whole), self._axes[name])

    def total(self, after: Array) -> Weights:
        """The sum over all devices, sharded as the optimiser's state is.

        `after` was computed from the sums. Unless the all-reduce waits for it, XLA gives that a copy of them all.
        """

        def reduce(name: str, local: Array) -> Array:
            if self._layout.data_size == 1:  # a CPU would copy it
                return local
            axis = self._layout.split_axis(name, self._shapes[name].shape, Role.OPTIMIZER)
            if axis is None:
                return lax.psum(local, AXES)
            return lax.psum(local if name in self._axes else reduce_scatter(local, axis), REPLICA)

        sums, _ = lax.optimization_barrier((self._final_sums(), after))
        return {name: reduce(name, local) for name, local in sums.items()}

    def _final_sums(self) -> Weights:
        return jax.tree.map(jax.freeze, self.sums)

    def _zeros(self, name: str) -> Array:
        shape = list(self._shapes[name].shape)
        if name in self._axes:
            shape[self._axes[name]] //= self._layout.shards
        return jnp.zeros(shape, jnp.float32)

    def _deferred(self, name: str, sink: Array) -> Deferred:
        axis, is_whole = self._axes.get(name), self._layout.stage < Role.WEIGHT
        # A layer's matmuls have rounded its gradients to bf16 already. A sum in fp16 could overflow.
        is_rounded = axis is not None and self._layout.parameters[name].is_stacked and self._dtype == jnp.bfloat16
        gradient_dtype = jnp.bfloat16 if is_rounded else jnp.float32
        return Deferred(self._trainable[name], sink, axis, is_whole, self._dtype, gradient_dtype, name in self._masters)


class UnrolledAccumulator(Accumulator):
    """For an unrolled step. Once a step, it casts the weights, takes the stacks apart and joins the projections.

    Each layer's matrix then has a sum of its own, which the matmul that makes its gradient can add to in place.
    """

    def __init__(
        self, layout: Layout, shapes: Weights, trainable: Weights, frozen: Weights, forward: ForwardPass
    ) -> None:
        parameters, dtype = layout.parameters, forward.dtype
        trainable = {name: _cast(parameters[name], x, dtype) for name, x in trainable.items()}
        stacked = {name: parameters[name] for name in shapes if parameters[name].is_stacked}

        def outside_layers(weights: Weights) -> Weights:
            return {name: x for name, x in weights.items() if name not in stacked}

        super().__init__(layout, shapes, outside_layers(trainable), outside_layers(frozen), forward)
        self._groups = joined_names(stacked, forward.fusions)
        self._frozen |= self._per_layer(frozen)
        self._layers = self._per_layer(trainable)
        matrices = {
            name: x for name, x in (self._frozen | self._layers).items() if parameters[name].kind == Kind.MATRIX
        }
        self._in_fp8 = jax.tree.map(fp8.Scaled.of, matrices) if forward.in_fp8 else {}
        self.sums |= jax.tree.map(jax.new_ref, optax.tree.zeros_like(self._layers, jnp.float32))

    @property
    def inputs(self) -> Weights:
        def in_fp32(value: Array) -> Array:
            return value if value.dtype == jnp.float32 else jnp.zeros(value.shape, jnp.float32)

        return super().inputs | jax.tree.map(in_fp32, self._layers)

    def weights(self, inputs: Weights) -> Weights:
        def defer(value: Array, given: Array) -> Array | Deferred:
            return given if value.dtype == jnp.float32 else Deferred(value, given, None, True, self._dtype)

        layers = jax.tree.map(defer, self._layers, {name: inputs[name] for name in self._layers})
        in_fp8 = jax.tree.map(fp8.Weight, {name: (self._frozen | inputs)[name] for name in self._in_fp8}, self._in_fp8)
        return super().weights(inputs) | layers | in_fp8

    def _per_layer(self, weights: Weights) -> Weights:
        """A group's first name gets all its rows, and the others get None."""
        result: Weights = {}
        for names in (names for names in self._groups if names[0] in weights):
            layers = zip(*(jnp.unstack(weights[name]) for name in names), strict=True)
            result |= dict.fromkeys(names) | {names[0]: PerLayer([jnp.concatenate(parts) for parts in layers])}
        return result

    def _final_sums(self) -> Weights:
        sums = super()._final_sums()
        for names in (names for names in self._groups if names[0] in sums):
            edges = np.cumsum([self._shapes[name].shape[1] for name in names[:-1]], dtype=int)
            layers = [jnp.split(layer, edges) for layer in sums[names[0]].layers]
            sums |= {name: jnp.stack([parts[place] for parts in layers]) for place, name in enumerate(names)}
        return sums


class FirstParts(NamedTuple):
    """Sums over the parts of the gradient that the devices hold after the first micro-batch."""

    names: list[str]
    """The weights that were measured. It is empty if the step has only one part."""
    squared_norms: Array
    shares: Array
    """Of the step's targets."""
    squared_shares: Array


class Passes(Protocol):
    """What `accumulate` needs of a step."""

    @property
    def layout(self) -> Layout: ...

    @property
    def forward(self) -> ForwardPass: ...

    @property
    def objective(self) -> Objective: ...

    @property
    def balance(self) -> Balance | None: ...

    def load(self, weights: Weights, batch: Batch) -> Load:
        """The experts' load, from a forward pass alone."""

    def add_gradient(
        self, accumulator: Accumulator, reference: Weights, batch: Batch, scale: Array, d_load: Callable[[Any], Any]
    ) -> tuple[Statistics, Load | None]: ...


def accumulate(
    step: Passes,
    weights: tuple[Weights, Weights, Weights],
    reference_specs: Any,
    batch: Batch,
    micro_batches: Array,
    scale: Array,
) -> tuple[Statistics, Load | None, Weights, FirstParts]:
    """Calls `add_gradient` on each device's share of each micro-batch.

    `weights` are the trainable, the frozen, and those of a reference model, which `add_gradient` gets as they are.
    """
    layout, forward, objective, balance = step.layout, step.forward, step.objective, step.balance
    shapes, most_steps = weights[0] | weights[1], len(batch.tokens)
    # From stage 2, a device never holds its own part of the gradient, only a shard of its replica's.
    parts_are_shared = layout.stage >= Role.ACCUMULATOR and layout.shards > 1
    measured = list(weights[0])
    if parts_are_shared:
        measured = [name for name in measured if layout.split_axis(name, shapes[name].shape, Role.ACCUMULATOR)]
    if most_steps * (layout.replicas if parts_are_shared else layout.data_size) == 1:
        measured = []

    def on_device(own_weights: tuple[Weights, ...], batch: Batch, micro_batches: Array, scale: Array) -> Any:
        (trainable, frozen, reference), batch = own_weights, objective.prepared(batch)
        # One divisor for the whole step, so that every target weighs the same however the sequences are dealt out.
        share = 1 / jnp.maximum(sum_over_devices(objective.count(batch)), 1)
        kind = UnrolledAccumulator if forward.remat.unroll else Accumulator
        accumulator = kind(layout, shapes, trainable, frozen, forward)

        def measure_part() -> Array:
            sums = jax.tree.leaves([accumulator.sums[name] for name in measured])
            return optax.tree.norm([ref[...] / scale for ref in sums], squared=True)

        def micro_batch(index: Any) -> Batch:
            return jax.tree.map(lambda x: x[index], batch)

        def over_micro_batches(add: Callable[[Any, Any], Any], carry: Any) -> Any:
            with hints.trips(most_steps):
                return add(0, carry) if most_steps == 1 else lax.fori_loop(0, micro_batches, add, carry)

        def add_load(index: Any, load: Load) -> Load:
            return optax.tree.add(load, step.load(accumulator.weights(accumulator.inputs), micro_batch(index)))

        # The balance loss needs the whole step's picks before the first backward pass.
        no_load = balance.zero_load() if balance else None
        whole_load = over_micro_batches(add_load, no_load) if balance and balance.weight and most_steps > 1 else None

        def d_load(load: Load | None) -> Load | None:
            if not (load and balance and balance.weight):
                return no_load
            return balance.gradient(sum_over_devices((whole_load or load).picks), scale)

        def add_micro_batch(index: Any, carry: tuple[Statistics, Any, Array]) -> tuple[Statistics, Any, Array]:
            statistics, load = step.add_gradient(accumulator, reference, micro_batch(index), share * scale, d_load)
            with hints.trips(1 / most_steps):
                part = lax.cond(index == 0, measure_part, lambda: carry[2]) if measured else carry[2]
            return carry[0].plus(statistics), optax.tree.add(carry[1], load), part

        nothing = objective.zero_statistics(batch.tokens.shape[-1]), no_load, jnp.float32(0)
        statistics, load, part = over_micro_batches(add_micro_batch, nothing)
        own = objective.count(jax.tree.map(lambda x: x[0], batch)) * share
        own_times_part = own * (lax.psum(own, SHARD) if parts_are_shared else own)
        load, parts = sum_over_devices((load, (part, own, own_times_part)))
        return statistics.over_devices(), load, accumulator.total(after=part), parts

    in_specs = ((*layout.specs(weights[:2], Role.WEIGHT), reference_specs), layout.batch_sharding.spec, P(), P())
    out_specs = (P(), P(), layout.specs(weights[0], Role.OPTIMIZER), P())
    statistics, load, gradient, parts = layout.per_device(on_device, in_specs, out_specs)(
        weights, batch, micro_batches, scale
    )
    return statistics, load, gradient, FirstParts(measured, *parts)


def _cast(parameter: Parameter, weight: Array, dtype: jnp.dtype) -> Array:
    if not parameter.allows_16_bits:
        return weight
    return (round_master(weight, dtype) if needs_rounding(parameter, weight, dtype) else weight).astype(dtype)


def noise_scale(parts: FirstParts, gradient: Weights, scale: Array, statistics: Statistics) -> dict[str, Array]:
    """Unbiased estimates of the true gradient's squared norm, and of one target's variance (McCandlish et al. 2018).

    A sum over a share `s` of the step's `n` targets has the expected squared norm `s**2 * signal + s * variance / n`.
    """
    if not parts.names:
        return {}
    whole = optax.tree.norm([gradient[name] / scale for name in parts.names], squared=True)
    signal = (whole * parts.shares - parts.squared_norms) / (parts.shares - parts.squared_shares)
    return {"gradient_signal": signal, "gradient_variance": (whole - signal) * statistics.count.sum()}


@functools.cache
def require_jax_internals(zero_stage: int) -> None:
    """A step needs two undocumented parts of `jax.vjp`. If either changed, gradients could be wrong with no error."""

    def with_refs(x: Array) -> Array:
        total = jax.new_ref(x)
        jax.vjp(jnp.square, x)[1].with_refs(total)(jnp.ones_like(x))  # type: ignore[attr-defined]
        return jax.freeze(total)  # x plus the gradient 2x

    def args_res(x: Array) -> Array:
        backward = jax.vjp(lax.mul, x, x + 1)[1]
        backward.args_res[0] = 3 * x  # type: ignore[attr-defined]
        return backward(jnp.ones_like(x))[1]  # the first factor, as replaced

    for probe in (with_refs, args_res) if zero_stage == Role.WEIGHT else (with_refs,):
        try:
            problem = None if jax.jit(probe)(2.0) == 6 else "it gives another result"
        except (AttributeError, TypeError, ValueError, IndexError) as error:
            problem = first_line(error)
        if problem:
            raise TrainingError(
                f"jtrain needs `{probe.__name__}` of jax.vjp, which has changed in JAX {jax.__version__}: {problem}. "
                "Install a JAX in the range that jtrain requires, or a newer jtrain."
            )
