"""Learning-rate schedules.

The optax chain.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jtrain.config.schema import OptimizerSettings
from jtrain.parameters import is_stacked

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


Link = tuple[str, optax.GradientTransformation]


def make_optimizer(
    settings: OptimizerSettings, schedule: optax.Schedule, decayed: Mapping[str, bool], lora_plus_ratio: float = 1
) -> list[Link]:
    """The links' names are part of the checkpoint format, and let links come and go between resumes."""
    links = [("moments", _moments(settings))]
    if settings.weight_decay:
        decay = ("decay", optax.add_decayed_weights(settings.weight_decay, dict(decayed)))
        links = [*links, decay] if settings.name in ("adamw", "lamb") else [decay, *links]
    if settings.name == "lamb":
        links.append(("trust", optax.stateless(_trust_each_layer)))
    links.append(("rate", optax.scale_by_learning_rate(schedule)))
    if lora_plus_ratio != 1:
        # After Adam, which would undo a scaling of the gradient.
        groups = {name: "b" if name.endswith(".adapter.b") else "rest" for name in decayed}
        scales = {"b": optax.scale(lora_plus_ratio), "rest": optax.identity()}
        links.append(("lora_plus", optax.partition(scales, groups)))
    return links


def updates_applied(optimizer_state: Any) -> jax.Array:
    return optimizer_state["rate"].count


def _moments(settings: OptimizerSettings) -> optax.GradientTransformation:
    momentum = optax.trace(settings.momentum) if settings.momentum else optax.identity()
    match settings.name:
        case "sgd":
            return momentum
        case "rmsprop":
            return optax.chain(optax.scale_by_rms(settings.beta2, settings.eps, eps_in_sqrt=False), momentum)
        case "adagrad":
            return optax.scale_by_rss(0.0, settings.eps**2)  # its epsilon is under the root
    return optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps)


def _trust_each_layer(updates: dict[str, jax.Array], weights: dict[str, jax.Array]) -> dict[str, jax.Array]:
    def scale(update: jax.Array, weight: jax.Array) -> jax.Array:
        return optax.scale_by_trust_ratio().update(update, optax.EmptyState(), weight)[0]

    return {name: (jax.vmap(scale) if is_stacked(name) else scale)(x, weights[name]) for name, x in updates.items()}
