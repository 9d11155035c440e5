"""The optax chain."""

from collections.abc import Mapping
from typing import Any

import jax
import optax

from jtrain.config.schema import OptimizerSettings


def make_optimizer(
    settings: OptimizerSettings,
    schedule: optax.Schedule,
    grad_clip: float,
    decayed: Mapping[str, bool],
    lora_plus_ratio: float,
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
    rule.append(("rate", optax.scale_by_learning_rate(schedule)))
    if lora_plus_ratio != 1:
        # After Adam, which would undo a scaling of the gradient.
        groups = {name: "b" if name.endswith(".adapter.b") else "rest" for name in decayed}
        rule.append(
            ("lora_plus", optax.partition({"b": optax.scale(lora_plus_ratio), "rest": optax.identity()}, groups))
        )
    return optax.named_chain(*clip, *rule)


def updates_applied(optimizer_state: Any) -> jax.Array:
    return optimizer_state["rate"].count
