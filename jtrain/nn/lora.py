"""Low-rank adapters (Hu et al. 2021), and the conversion that puts them into a model."""

from collections.abc import Iterable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx

from jtrain.errors import UserError, suggest
from jtrain.nn.linear import Linear, project

_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP = ("gate_proj", "up_proj", "down_proj")
_SHORTHANDS = {"all_linear": _ATTENTION + _MLP, "attention": _ATTENTION, "qv": ("q_proj", "v_proj"), "mlp": _MLP}


@dataclass(frozen=True)
class LoraSpec:
    rank: int
    alpha: float
    targets: tuple[str, ...]

    @property
    def scale(self) -> float:
        return self.alpha / self.rank


def expand_targets(names: Iterable[str]) -> tuple[str, ...]:
    """Projection names, in the model's order, from names and shorthands."""
    projections = _SHORTHANDS["all_linear"]
    chosen: set[str] = set()
    for name in names:
        name = name.replace("-", "_")  # PEFT writes all-linear
        if name not in projections and name not in _SHORTHANDS:
            raise UserError(
                f"lora.target_modules: {name} matches nothing. {suggest(name, [*projections, *_SHORTHANDS])}"
            )
        chosen.update(_SHORTHANDS.get(name, (name,)))
    if not chosen:
        raise UserError("lora.target_modules is empty, so nothing would train. Set it to all_linear.")
    return tuple(name for name in projections if name in chosen)


class Lora(nnx.Module):
    def __init__(self, weight_shape: tuple[int, ...], spec: LoraSpec, key: jax.Array) -> None:
        *layers, outputs, inputs = weight_shape
        bound = inputs**-0.5  # as PEFT starts A
        self.a = nnx.Param(jax.random.uniform(key, (*layers, spec.rank, inputs), minval=-bound, maxval=bound))
        self.b = nnx.Param(jnp.zeros((*layers, outputs, spec.rank)))
        self.spec = spec

    def __call__(self, x: jax.Array) -> jax.Array:
        return project(project(x, self.a[...]) * self.spec.scale, self.b[...])


def add_lora(model: nnx.Module, spec: LoraSpec, key: jax.Array) -> None:
    projections = [(path[-1], module) for path, module in nnx.iter_modules(model) if isinstance(module, Linear)]
    for index, (name, linear) in enumerate(projections):
        if name in spec.targets:
            linear.adapter = Lora(linear.weight.shape, spec, jax.random.fold_in(key, index))
