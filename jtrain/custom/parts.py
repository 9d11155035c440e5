"""A Flax model as flat dicts of arrays, and back."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jtrain.errors import UserError
from jtrain.nn.names import Weights


class ModelParts:
    def __init__(self, model: nnx.Module) -> None:
        if not isinstance(model, nnx.Module):
            raise UserError("A task's model must be a flax.nnx.Module. Wrap a Linen one in flax.nnx.bridge.ToNNX.")
        self._graphs: dict[bool, Any] = {}
        copy = nnx.clone(model)
        for training in (True, False):
            copy.train() if training else copy.eval()
            self._graphs[training], *states = nnx.split(copy, nnx.RngState, nnx.Param, ...)
        self._random, weights, variables = states
        # In fp32 whatever the model's own type, or small updates would be rounded away.
        self.weights = {name: array.astype(jnp.float32) for name, array in _flatten(weights).items()}
        self.variables = _flatten(variables)
        """What the optimiser changes, and all other arrays but random keys."""
        if not self.weights:
            raise UserError("The task's model has no nnx.Param, so nothing would train.")
        self._states = weights, variables

    def model(self, arrays: Weights, key: jax.Array, *, training: bool) -> Any:
        """Its random streams start anew from `key`, so they need no place in a checkpoint."""

        def reseed(index: int, array: jax.Array) -> jax.Array:
            if not jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
                return jnp.zeros_like(array)
            return jax.random.split(jax.random.fold_in(key, index), array.shape)

        leaves, structure = jax.tree.flatten(self._random)
        random = jax.tree.unflatten(structure, [reseed(index, leaf) for index, leaf in enumerate(leaves)])
        return nnx.merge(
            self._graphs[training],
            random,
            *jax.tree.map_with_path(lambda path, own: arrays[_name(path[1:])].astype(own.dtype), self._states),
        )

    @staticmethod
    def variables_of(model: nnx.Module) -> Weights:
        return _flatten(nnx.state(model, nnx.Not(nnx.Any(nnx.RngState, nnx.Param, nnx.Intermediate))))


def _name(path: tuple) -> str:
    # Slashes, so that no name looks like one of the decoder's stacked layers.
    return "/".join(str(part.key) for part in path if isinstance(part, jax.tree_util.DictKey))


def _flatten(state: nnx.State) -> Weights:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}
