"""Dynamic loss scaling, which keeps fp16 gradients inside fp16's narrow range."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

_FIRST = 2.0**15
_LARGEST = 2.0**40
_GROWTH_INTERVAL = 500


class LossScale(NamedTuple):
    factor: Array
    good_steps: Array

    @classmethod
    def first(cls) -> "LossScale":
        return cls(jnp.float32(_FIRST), jnp.int32(0))

    def after(self, loss_is_finite: Array, gradient_is_finite: Array) -> tuple["LossScale", Array]:
        """The next scale, and whether the step should be tried again with it."""
        overflowed = loss_is_finite & ~gradient_is_finite
        retry = overflowed & (self.factor > 1)
        good_steps = jnp.where(overflowed, 0, self.good_steps + gradient_is_finite)
        grows = good_steps >= _GROWTH_INTERVAL
        factor = jnp.where(grows, jnp.minimum(2 * self.factor, _LARGEST), self.factor)
        # If even the smallest scale fails, the batch is at fault, and the next one should not inherit that scale.
        factor = jnp.where(overflowed, jnp.where(retry, factor / 2, _FIRST), factor)
        return LossScale(factor, jnp.where(grows, 0, good_steps)), retry
