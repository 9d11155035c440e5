"""One training step, from a batch to the new state: forward pass, loss, backward pass, guards and optimiser.

A step is made from shapes alone. It needs no weights, data or run directory, and compiles for GPUs that are not here.
"""

import abc
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jtrain.data.packing import Batch
from jtrain.kernels.dispatch import matmul_precision
from jtrain.models.decoder import ForwardPass
from jtrain.models.experts import Load
from jtrain.models.spec import ModelSpec
from jtrain.objectives import Objective, Statistics
from jtrain.objectives.balance import Balance
from jtrain.objectives.chunked_head import ChunkedHead
from jtrain.parallel.layout import Layout, Role, in_host_memory
from jtrain.parallel.zero import write_back
from jtrain.parameters import Weights
from jtrain.stored import StoredAs
from jtrain.train.gradients import Accumulator, accumulate, noise_scale, require_jax_internals
from jtrain.train.guards import Guards, GuardState, LossScale, Verdict, select
from jtrain.train.optimizer import Optimizer
from jtrain.train.reference import Reference


class TrainState(NamedTuple):
    """What a step changes and a checkpoint holds. Frozen weights are passed beside it."""

    weights: Annotated[Weights, StoredAs("weights")]
    variables: Annotated[Weights, StoredAs("variables")]
    """What the model itself changes, such as batch statistics."""
    optimizer: Annotated[Any, StoredAs("optimizer")]
    loss_scale: Annotated[LossScale, StoredAs("loss_scale")]
    """Used under fp16. It is always there, so that a run can change its precision."""
    guards: Annotated[GuardState, StoredAs("guards")]
    rate_factor: Annotated[Array, StoredAs("rate_factor")]
    """Multiplies every update. It is 1 unless a rollback has lowered the learning rate."""


class LossAndGradient(NamedTuple):
    loss: Array
    targets: Array
    gradient: Weights
    """Of the mean loss times the loss scale, sharded as the optimiser's state is."""
    variables: Weights
    scalars: dict[str, Array]


class Metrics(NamedTuple):
    loss: Array
    targets: Array
    grad_norm: Array
    lr: Array | None
    scalars: dict[str, Array]
    verdict: Verdict
    retry: Array
    """The gradient overflowed fp16, and the same batch should be given again."""


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainStep(abc.ABC):
    """The step of any model. A subclass says how its loss and gradient come about."""

    layout: Layout
    weights: Weights
    """The shapes of what trains."""
    variables: Weights = field(default_factory=dict)
    optimizer: Optimizer
    guards: Guards
    grad_clip: float
    scales_loss: bool

    def train_step(self, state: TrainState, *inputs: Any) -> tuple[TrainState, Metrics]:
        scale = state.loss_scale.factor if self.scales_loss else jnp.float32(1)
        return self._update(state, self.differentiate(state, scale, *inputs), scale)

    @abc.abstractmethod
    def differentiate(self, state: TrainState, scale: Array, *inputs: Any, **named: Any) -> LossAndGradient: ...

    @jax.named_scope("optimizer")
    def _update(self, state: TrainState, result: LossAndGradient, scale: Array) -> tuple[TrainState, Metrics]:
        layout = self.layout
        norm = optax.tree.norm(result.gradient) / scale
        guards, verdict = self.guards.judge(state.guards, result.loss, norm, result.targets)
        # Clipped here, because optax's own clipping would go over the gradient twice more to find the norm again.
        factor = jnp.minimum(verdict.factor, self.grad_clip / norm) if self.grad_clip else verdict.factor
        gradient = jax.tree.map(lambda x: x * (factor / scale), result.gradient)

        # From ZeRO stage 1 on, each device updates only its own shard.
        weights = jax.lax.with_sharding_constraint(state.weights, layout.shardings(state.weights, Role.OPTIMIZER))
        weights, moments = self.optimizer.apply(gradient, weights, state.optimizer, state.rate_factor, verdict.skipped)
        variables = select(verdict.skipped, state.variables, result.variables)

        loss_scale, retry = state.loss_scale, jnp.bool_(False)
        if self.scales_loss:
            loss_scale, retry = loss_scale.after(jnp.isfinite(result.loss), jnp.isfinite(norm))
        lr = self.optimizer.learning_rate(state.optimizer, state.rate_factor)
        metrics = Metrics(result.loss, result.targets, norm, lr, result.scalars, verdict, retry)
        weights = write_back(layout, state.weights, weights)
        return TrainState(weights, variables, moments, loss_scale, guards, state.rate_factor), metrics

    def jit(self, **options: Any) -> Any:
        """`train_step`, writing the new state over the old."""
        out_shardings = jax.tree.map(lambda shape: shape.sharding, self.state), self.layout.replicated
        return jax.jit(self.train_step, donate_argnums=0, out_shardings=out_shardings, **options)

    @functools.cached_property
    def state(self) -> TrainState:
        """The state's shapes and shardings."""
        layout = self.layout
        moments, *small = jax.eval_shape(self._first_values, self.weights)
        moments = layout.placed(moments, Role.OPTIMIZER)
        if self.optimizer.is_offloaded:
            moments = jax.tree.map(lambda x: in_host_memory(x) if x.ndim else x, moments)
        variables, small = layout.placed((self.variables, small), None)
        return TrainState(layout.placed(self.weights), variables, moments, *small)

    def first_state(self, weights: Weights, variables: Weights) -> TrainState:
        """The arrays are taken over, not copied."""
        _, _, *rest = self.state
        shardings = jax.tree.map(lambda shape: shape.sharding, tuple(rest))
        return TrainState(weights, variables, *jax.jit(self._first_values, out_shardings=shardings)(weights))

    def _first_values(self, weights: Weights) -> tuple[Any, LossScale, GuardState, Array]:
        return self.optimizer.chain.init(weights), LossScale.first(), GuardState.first(), jnp.float32(1)


@dataclass(frozen=True, eq=False, kw_only=True)
class LanguageStep(TrainStep):
    """The step of a language model, for any objective."""

    spec: ModelSpec
    forward: ForwardPass
    objective: Objective
    frozen: Weights
    """Shapes and shardings, like `batch`. An embedding table that stays on the host is None."""
    batch: Batch
    kernels: dict[str, str]
    """The backend of each operation."""
    compiler_options: dict[str, Any]
    reference: Reference | None = None
    balance: Balance | None = None
    """If the model has experts."""
    measures_noise: bool = True
    """The gradient noise scale, which needs targets of equal weight, and a known number of micro-batches."""

    def differentiate(
        self,
        state: TrainState,
        scale: Array,
        frozen: Weights,
        batch: Batch,
        micro_batches: Array,
        reference: Weights | None = None,
    ) -> LossAndGradient:
        """`micro_batches` is the number of the batch's micro-batches that hold a sequence."""
        objective, weights = self.objective, (state.weights, frozen, reference or {})
        specs = self.reference.specs if self.reference else {}
        statistics, load, gradient, first_parts = accumulate(self, weights, specs, batch, micro_batches, scale)
        loss, scalars = objective.mean_loss(statistics), objective.scalars(statistics)
        scalars |= noise_scale(first_parts, gradient, scale, statistics) if self.measures_noise else {}
        if self.balance and load:
            loss, scalars = loss + self.balance.weight * self.balance.loss(load), scalars | self.balance.scalars(load)
        return LossAndGradient(loss, statistics.count.sum(), gradient, {}, scalars)

    def load(self, weights: Weights, batch: Batch) -> Any:
        with matmul_precision(self.forward.dtype):
            return self.forward(self.spec.model(weights), batch)[1]

    def add_gradient(
        self, accumulator: Accumulator, reference: Weights, batch: Batch, scale: Array, d_load: Callable[[Any], Any]
    ) -> tuple[Statistics, Load | None]:
        """Adds the gradient of one micro-batch's summed loss, on one device. Here `scale` includes 1 / count.

        `d_load` gives the balance loss's gradient for the experts' load.
        """
        forward = self.forward

        def run_model(inputs: Weights) -> tuple[Array, Load | None]:
            return forward(self.spec.model(accumulator.weights(inputs)), batch)

        with matmul_precision(forward.dtype):
            outputs = None
            if self.reference:
                outputs, batch = self.reference.run_first(reference, accumulator.weights(accumulator.inputs), batch)
            (hidden_nd, load), backward = jax.vjp(run_model, accumulator.inputs)
            # The head is not differentiated by JAX: `ChunkedHead` adds its gradient to `head_sum`, chunk by chunk.
            with accumulator.whole_sum(self.spec.trained_head) as head_sum:
                model = self.spec.model(accumulator.weights(accumulator.inputs))
                kernel = forward.fusions.cross_entropy
                head = ChunkedHead(model.head(forward.dtype), forward.head_chunk, scale, head_sum, kernel=kernel)
                statistics, d_hidden_nd = self.objective.loss(hidden_nd, head, batch, outputs)
            # Each layer's gradient is added in place as it appears, so a second whole gradient never exists.
            backward.with_refs(accumulator.sums)((d_hidden_nd, d_load(load)))  # type: ignore[attr-defined]
        return statistics, load

    def compile(self, options: dict[str, Any] | None = None) -> jax.stages.Compiled:
        """Call the result with the state, the frozen weights, a batch and its number of micro-batches.

        If there is a reference model, its weights come last.
        """
        require_jax_internals(self.layout.stage)
        layout = self.layout
        micro_batches = jax.ShapeDtypeStruct((), jnp.int32, sharding=layout.replicated)
        reference = [self.reference.weights] if self.reference else []
        with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
            traced = self.jit().trace(self.state, self.frozen, self.batch, micro_batches, *reference)
            return traced.lower(lowering_platforms=(layout.platform,)).compile(self.compiler_options | (options or {}))
