"""Learning-rate schedules."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

_WSD_DECAY_SHARE = 0.2


@dataclass(frozen=True)
class Schedule:
    """The rate of the update that follows `count` others. The first and the last update have a rate above zero."""

    kind: str
    peak: float
    warmup_steps: int
    total_steps: int

    def __call__(self, count: Any) -> jax.Array:
        count = jnp.asarray(count, jnp.float32)
        decay_steps = self.total_steps - self.warmup_steps
        if self.kind == "wsd":
            decay_steps = min(decay_steps, round(_WSD_DECAY_SHARE * self.total_steps))
        left = jnp.clip((self.total_steps - count) / max(decay_steps, 1), 0, 1)
        cosine = jnp.sin(jnp.pi / 2 * left) ** 2
        decay = {"constant": jnp.ones_like(left), "linear": left, "wsd": left, "cosine": cosine}[self.kind]
        return self.peak * jnp.where(count < self.warmup_steps, (count + 1) / max(self.warmup_steps, 1), decay)
