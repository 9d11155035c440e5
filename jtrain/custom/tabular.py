"""Regression with a small MLP. It uses nothing but `Task`, and so shows how to bring a model of your own."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jtrain.custom.task import Task

Table = dict[str, np.ndarray]


class Statistic(nnx.Variable):
    """Saved with the model, but not trained."""


class Mlp(nnx.Module):
    """Standardises its inputs and outputs, so that a column's unit does not matter."""

    def __init__(self, table: Table, width: int, layers: int, rngs: nnx.Rngs) -> None:
        self.input_mean, self.input_spread = _statistics(table["input"])
        self.target_mean, self.target_spread = _statistics(table["target"])
        widths = [table["input"].shape[1], *[width] * layers, table["target"].shape[1]]
        self.layers = nnx.List([nnx.Linear(*pair, rngs=rngs) for pair in itertools.pairwise(widths)])

    def __call__(self, x: jax.Array) -> jax.Array:
        x = (x - self.input_mean[...]) / self.input_spread[...]
        *hidden, last = self.layers
        for layer in hidden:
            x = jax.nn.gelu(layer(x))
        return last(x) * self.target_spread[...] + self.target_mean[...]


def _statistics(columns: np.ndarray) -> tuple[Statistic, Statistic]:
    mean, spread = columns.mean(0, np.float64), columns.std(0, np.float64)
    return Statistic(jnp.float32(mean)), Statistic(jnp.float32(np.where(spread > 0, spread, 1)))


def squared_error(model: Mlp, batch: dict[str, jax.Array]) -> tuple[jax.Array, dict[str, jax.Array]]:
    error = model(batch["input"]) - batch["target"]
    return jnp.mean(error**2), {"absolute_error": jnp.mean(jnp.abs(error))}


def regression(train: Table, val: Table | None, width: int, layers: int, seed: int) -> Task:
    return Task(model=Mlp(train, width, layers, nnx.Rngs(seed)), loss=squared_error, train=train, val=val)
