"""The optax chain."""

from collections.abc import Mapping
from typing import Any

import jax
import optax

from jtrain.config.schema import OptimizerSettings


def make_optimizer(
    settings: OptimizerSettings, schedule: optax.Schedule, grad_clip: float, decayed: Mapping[str, bool]
) -> optax.GradientTransformation:
    """The links' names are part of the checkpoint format, and let links come and go between resumes."""
    if settings.name == "sgd":
        moments = optax.trace(settings.momentum) if settings.momentum else optax.identity()
    else:
        moments = optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps)
    rule = [("moments", moments)]
    if settings.weight_decay:
        decay = ("decay", optax.add_decayed_weights(settings.weight_decay, dict(decayed)))
        rule = [*rule, decay] if settings.name == "adamw" else [decay, *rule]
    clip = [("clip", optax.clip_by_global_norm(grad_clip))] if grad_clip else []
    return optax.named_chain(*clip, *rule, ("rate", optax.scale_by_learning_rate(schedule)))


def updates_applied(optimizer_state: Any) -> jax.Array:
    return optimizer_state["rate"].count
