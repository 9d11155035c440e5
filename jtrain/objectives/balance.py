"""The load-balancing loss of a mixture of experts (Fedus et al. 2021), and what is logged of the experts' load.

It is the number of experts, times the sum over them of picks per token times mean probability. Both are pooled over
all layers, as in transformers, and over the whole step, so that no split into devices or micro-batches changes it.

Axes: l layers with experts, e expert.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from jtrain.models.architecture import Architecture
from jtrain.models.experts import Load

LOAD_SCALARS = ("aux_loss", "expert_load_max", "expert_load_std", "experts_idle")


@dataclass(frozen=True)
class Balance:
    arch: Architecture
    weight: float

    def zero_load(self) -> Load:
        assert self.arch.experts is not None
        zeros_le = jnp.zeros((self.arch.expert_layers, self.arch.experts.count), jnp.float32)
        return Load(zeros_le, zeros_le)

    def gradient(self, picks_le: Array, scale: Array) -> Load:
        """Of the weighted loss times `scale`, for the load of any part of a step that has these picks in all."""
        return Load(
            jnp.zeros_like(picks_le), jnp.broadcast_to(self.weight * scale * self._slopes(picks_le), picks_le.shape)
        )

    def loss(self, load: Load) -> Array:
        return jnp.sum(self._slopes(load.picks) * load.probabilities)

    def scalars(self, load: Load) -> dict[str, Array]:
        """An expert's load is its picks as a multiple of its layer's mean."""
        load_le = load.picks / jnp.maximum(load.picks.mean(1, keepdims=True), 1e-9)
        figures = self.loss(load), load_le.max(), load_le.std(), jnp.mean(load.picks == 0)
        return dict(zip(LOAD_SCALARS, figures, strict=True))

    def _slopes(self, picks_le: Array) -> Array:
        assert self.arch.experts is not None
        rows = jnp.maximum(picks_le.sum() / self.arch.experts.per_token, 1)
        return self.arch.experts.count * picks_le.sum(0) / rows / rows
