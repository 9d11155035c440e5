"""A language task over a step's micro-batches and devices."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jtrain.data.packing import NO_TARGET, Batch
from jtrain.kernels import hints
from jtrain.kernels.rounding import needs_rounding, round_master
from jtrain.objectives.next_token import LanguageTask, Tally
from jtrain.parallel.layout import SHARD, Role, ShardingPlan
from jtrain.parallel.zero import Accumulator, deferred, largest_of_devices, sum_over_devices
from jtrain.parameters import Weights, decays
from jtrain.train.step import Outcome, TrainState


def differentiate(
    task: LanguageTask, plan: ShardingPlan, state: TrainState, scale: Array, frozen: Weights, batch: Batch, steps: Array
) -> Outcome:
    """`steps` is the number of micro-steps that hold a row."""
    shapes, micro_steps = state.weights | frozen, len(batch.tokens)
    # The noise scale compares the whole gradient with a part's. From stage 2, a device never holds its own part.
    parts_are_shared = plan.stage >= Role.ACCUMULATOR and plan.shards > 1
    has_parts = micro_steps * (plan.mesh.size // plan.shards if parts_are_shared else plan.mesh.size) > 1
    compared = [
        n for n in state.weights if not parts_are_shared or plan.split_axis(n, shapes[n].shape, Role.ACCUMULATOR)
    ]
    has_parts &= bool(compared)

    def accumulate(trainable: Weights, frozen: Weights, batch: Batch, steps: Array, scale: Array) -> Any:
        # One divisor for the whole step, so that every target weighs the same however the rows are dealt out.
        targets = sum_over_devices(jnp.sum(batch.targets != NO_TARGET))
        share = 1 / jnp.maximum(targets, 1)
        if task.casts_once:
            trainable = {name: _cast(name, x, task.dtype) if decays(name) else x for name, x in trainable.items()}
        accumulator = Accumulator(plan, shapes, trainable, frozen, task.dtype)

        def measure_part() -> Array:
            return optax.tree.norm([accumulator.sums[name][...] / scale for name in compared], squared=True)

        def add_micro_step(index: Any, carry: tuple[Tally, Array]) -> tuple[Tally, Array]:
            tally = task.add_gradient(accumulator, jax.tree.map(lambda x: x[index], batch), share * scale)
            with hints.trips(1 / micro_steps):
                part = lax.cond(index == 0, measure_part, lambda: carry[1]) if has_parts else carry[1]
            return carry[0].plus(tally), part

        carry = Tally.empty(batch.tokens.shape[-1]), jnp.float32(0)
        with hints.trips(micro_steps):
            tally, part = (
                add_micro_step(0, carry) if micro_steps == 1 else lax.fori_loop(0, steps, add_micro_step, carry)
            )
        own = jnp.sum(batch.targets[0] != NO_TARGET) * share
        own_times_part = own * (lax.psum(own, SHARD) if parts_are_shared else own)
        return _over_devices(tally), accumulator.total(), sum_over_devices((part, own, own_times_part))

    in_specs = (*plan.specs((state.weights, frozen), Role.WEIGHT), plan.rows.spec, P(), P())
    out_specs = (P(), plan.specs(state.weights, Role.OPTIMIZER), P())
    tally, gradient, parts = plan.per_device(accumulate, in_specs, out_specs)(
        state.weights, frozen, batch, steps, scale
    )
    scalars = tally.scalars()
    if has_parts:
        scalars |= _noise(optax.tree.norm([gradient[name] / scale for name in compared], squared=True), tally, *parts)
    return Outcome(tally.mean_loss, tally.targets.sum(), gradient, {}, scalars)


def _cast(name: str, weight: Array, dtype: jnp.dtype) -> Array:
    return (round_master(weight, dtype) if needs_rounding(name, weight, dtype) else weight).astype(dtype)


def _noise(whole: Array, tally: Tally, parts: Array, shares: Array, squared_shares: Array) -> dict[str, Array]:
    """Unbiased estimates of the true gradient's squared norm, and of one target's variance (McCandlish et al. 2018).

    A sum over a share `s` of the step's `n` targets has the expected squared norm `s**2 * signal + s * variance / n`.
    """
    signal = (whole * shares - parts) / (shares - squared_shares)
    return {"gradient_signal": signal, "gradient_variance": (whole - signal) * tally.targets.sum()}


def make_eval_step(task: LanguageTask, plan: ShardingPlan, compiler_options: dict[str, Any]) -> Any:
    @functools.partial(jax.jit, compiler_options=compiler_options)
    def eval_step(weights: Weights, batch: Batch) -> Tally:
        def local(own: Weights, batch: Batch) -> Tally:
            own = deferred(plan, weights, own, task.dtype)
            return _over_devices(task.loss(own, jax.tree.map(lambda x: x[0], batch)))

        return plan.per_device(local, (plan.specs(weights, Role.WEIGHT), plan.rows.spec), P())(weights, batch)

    return eval_step


def _over_devices(tally: Tally) -> Tally:
    return Tally(*sum_over_devices(tally[:3]), largest_of_devices(tally.largest_log_sum))
