"""Guards that act inside the step: skipping, damping and clipping bad gradients, and dynamic loss scaling for fp16.

A guard scores a value before it records it, and records no step that it skips.
"""

from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jtrain.config.schema import GuardSettings
from jtrain.stored import StoredAs

Tree = TypeVar("Tree")

WATCH_STEPS = 25
"""Statistical guards only watch until they have seen this many steps."""
MOST_OUTLIERS_IN_A_ROW = 50
"""After skipping that many, it is the data that has changed, and the statistics start anew."""

_RATE = 0.05
_WINDOW = 100
# Least standard deviations. Without them, a value that has hardly varied would raise an alarm at the first ripple.
_ZCLIP_FLOOR = 0.05  # of the running mean
_OUTLIER_FLOORS = (0.02, 0.1)  # of the run's first losses and norms, which keep their scale when the loss nears zero
LEAST_LOSS_RISE = 0.1
"""A smaller one is no alarm, however many times the mean it is."""

_FIRST_SCALE, _LARGEST_SCALE, _GROWTH_INTERVAL = 2.0**15, 2.0**40, 500


class GuardState(NamedTuple):
    seen: Annotated[Array, StoredAs("seen")]
    mean: Annotated[Array, StoredAs("mean")]
    variance: Annotated[Array, StoredAs("variance")]
    """Both of the gradient's norm, running."""
    window: Annotated[Array, StoredAs("window")]
    """`[_WINDOW, 3]`: loss, norm and number of targets of the last accepted steps."""
    first_means: Annotated[Array, StoredAs("first_means")]
    outliers_in_a_row: Annotated[Array, StoredAs("outliers_in_a_row")]
    ceiling: Annotated[Array, StoredAs("ceiling")]
    """A step with a higher loss is skipped. At minus infinity, a step only measures its loss."""

    @classmethod
    def first(cls) -> "GuardState":
        zero, count = jnp.float32(0), jnp.int32(0)
        return cls(
            count, zero, zero, jnp.zeros((_WINDOW, 3), jnp.float32), jnp.zeros(2, jnp.float32), count, zero + jnp.inf
        )


class Verdict(NamedTuple):
    finite: Array
    skipped: Array
    outlier: Array
    outlier_z: Array
    """Of the loss and of the norm."""
    relearning: Array
    zclip_z: Array
    factor: Array
    """For the gradient: below 1 if it is damped or clipped."""


@dataclass(frozen=True)
class Guards:
    """A threshold of 0 turns its guard off."""

    zclip_z: float
    outlier_z: float
    skips_outliers: bool = False

    @classmethod
    def of(cls, settings: GuardSettings) -> "Guards":
        return cls(settings.zclip_z, settings.outlier_z, settings.skip_outliers)

    def judge(self, state: GuardState, loss: Array, norm: Array, targets: Array) -> tuple[GuardState, Verdict]:
        finite, is_armed = jnp.isfinite(loss) & jnp.isfinite(norm), state.seen >= WATCH_STEPS
        filled = (jnp.arange(_WINDOW) < state.seen)[:, None]
        means, deviations = state.window.mean(0, where=filled), state.window.std(0, where=filled)
        # A step with few targets, such as an epoch's last, is noisier by the root of their number, and no fault.
        trust = jnp.where(is_armed, jnp.sqrt(jnp.clip(targets / means[2], 1e-6, 1)), 1)
        norm = norm * trust

        floors = jnp.abs(state.first_means) * jnp.array(_OUTLIER_FLOORS)
        outlier_z = jnp.stack([(loss - means[0]) * trust, norm - means[1]]) / jnp.maximum(deviations[:2], floors)
        is_far = (outlier_z > self.outlier_z) & jnp.stack([loss - means[0] > LEAST_LOSS_RISE, True])
        is_over_ceiling = finite & (loss > state.ceiling)
        outlier = ((self.outlier_z > 0) & is_armed & finite & is_far.any()) | is_over_ceiling
        skipped = ~finite | is_over_ceiling | (outlier & self.skips_outliers)

        # ZClip (Kumar et al. 2025): the further a norm is past the threshold, the nearer the mean it is put.
        # Its own statistics never see a large norm. The window's do, so a rare kind of record is not clipped for ever.
        deviation = jnp.stack([jnp.sqrt(state.variance), _ZCLIP_FLOOR * state.mean, deviations[1]]).max()
        z = (norm - state.mean) / deviation
        clips = (self.zclip_z > 0) & is_armed & finite & (deviation > 0) & (z > self.zclip_z)
        allowed = jnp.where(clips, state.mean + self.zclip_z**2 / z * deviation, norm)
        # Recorded at the threshold, so that the statistics can follow a norm that has risen for good.
        recorded = jnp.where(clips, state.mean + self.zclip_z * deviation, norm)
        # Only the first of its kind is damped, since the window then holds its norm.
        allowed = jnp.where(outlier, state.window[:, 1].max(), allowed)
        factor = jnp.where((allowed > 0) & (allowed < norm), allowed / norm, 1)

        in_a_row = state.outliers_in_a_row + 1
        relearning = outlier & skipped & (in_a_row >= MOST_OUTLIERS_IN_A_ROW)
        rejected = state._replace(outliers_in_a_row=jnp.where(outlier, in_a_row, state.outliers_in_a_row))
        accepted = _record(state, jnp.stack([loss, norm, targets.astype(jnp.float32)]), recorded)
        state = select(relearning, GuardState.first(), select(skipped, rejected, accepted))
        return state, Verdict(finite, skipped, outlier, outlier_z, relearning, z, factor)


def _record(state: GuardState, values: Array, norm: Array) -> GuardState:
    is_watching, share = state.seen < WATCH_STEPS, 1 / (state.seen + 1)
    rate, distance = jnp.where(is_watching, share, _RATE), norm - state.mean
    return GuardState(
        state.seen + 1,
        state.mean + rate * distance,
        (1 - rate) * (state.variance + rate * distance**2),
        state.window.at[state.seen % _WINDOW].set(values),
        state.first_means + is_watching * share * (values[:2] - state.first_means),
        jnp.zeros_like(state.outliers_in_a_row),
        jnp.full_like(state.ceiling, jnp.inf),
    )


def select(condition: Array, chosen: Tree, otherwise: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


class LossScale(NamedTuple):
    """The factor on the loss that keeps fp16 gradients inside fp16's range."""

    factor: Annotated[Array, StoredAs("factor")]
    good_steps: Annotated[Array, StoredAs("good_steps")]

    @classmethod
    def first(cls) -> "LossScale":
        return cls(jnp.float32(_FIRST_SCALE), jnp.int32(0))

    def after(self, loss_is_finite: Array, gradient_is_finite: Array) -> tuple["LossScale", Array]:
        """The next scale, and whether the step should be tried again with it."""
        overflowed = loss_is_finite & ~gradient_is_finite
        retry = overflowed & (self.factor > 1)
        good_steps = jnp.where(overflowed, 0, self.good_steps + gradient_is_finite)
        grows = good_steps >= _GROWTH_INTERVAL
        factor = jnp.where(grows, jnp.minimum(2 * self.factor, _LARGEST_SCALE), self.factor)
        # If even the smallest scale fails, the batch is at fault, and the next one should not inherit that scale.
        factor = jnp.where(overflowed, jnp.where(retry, factor / 2, _FIRST_SCALE), factor)
        return LossScale(factor, jnp.where(grows, 0, good_steps)), retry
