"""`Task`, with which a user brings a Flax model of their own, and how its model and data are prepared."""

import hashlib
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jtrain.data.packing import NO_SEQUENCE, Work
from jtrain.errors import UserError
from jtrain.hf.safetensors import TensorFiles
from jtrain.parameters import Kind, Parameter, Weights


class ModelParts:
    """A Flax model as flat dicts of arrays, and back."""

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
        arrays = self.weights | self.variables
        self.parameters = {name: Parameter(_guess_kind(name, x), x.shape, (name,)) for name, x in arrays.items()}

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


def _guess_kind(name: str, array: jax.Array) -> Kind:
    """A user's modules declare nothing, so this goes by the names that Flax's layers use."""
    for suffix, kind in (("bias", Kind.BIAS), ("scale", Kind.NORM), ("embedding", Kind.EMBEDDING)):
        if name.endswith(suffix):
            return kind
    return Kind.MATRIX if array.ndim == 2 else Kind.OTHER


def _name(path: tuple) -> str:
    """Checkpoints and exports hold these names."""
    return "/".join(str(part.key) for part in path if isinstance(part, jax.tree_util.DictKey))


def _flatten(state: nnx.State) -> Weights:
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state)}


@dataclass(frozen=True, kw_only=True)
class Task:
    model: nnx.Module
    """Its weights are where training starts. It is never changed."""
    loss: Callable[[Any, Any], Any]
    """From the model and a batch to the mean loss over its examples, or to that and a dict of other means."""
    train: Any
    """A dict of arrays with a row for each example, or anything with a length whose items are trees of arrays."""
    val: Any = None
    evaluate: Callable[[Any, Any], Any] | None = None
    """Like `loss`, for validation."""
    augment: Callable[[Any, np.random.Generator], Any] | None = None
    """Changes one training example. The generator is seeded by the run's seed, the epoch and the example."""
    optimizer: optax.GradientTransformation | None = None
    """In place of the config's optimiser and schedule."""

    def load(self, folder: str | os.PathLike[str]) -> Any:
        """The model in a run's `final/` or `best/`, in evaluation mode."""
        parts, files = ModelParts(self.model), TensorFiles(Path(folder))
        arrays = parts.weights | parts.variables
        if {name: entry.shape for name, entry in files.entries.items()} != {n: x.shape for n, x in arrays.items()}:
            raise UserError(f"{folder} holds the weights of another model than this task's.")
        return parts.model({name: jnp.asarray(files.read(name)) for name in arrays}, jax.random.key(0), training=False)


class ExampleBatch(NamedTuple):
    """Arrays of `[micro-batch, example, ...]`. Slots without an example are cut off before the model sees them."""

    examples: Any
    serials: Any


class Examples:
    """A task's data set, from which batches are drawn."""

    def __init__(self, data: Any, name: str, augment: Callable | None = None, seed: int = 0) -> None:
        self._data, self._name, self._augment, self._seed = data, name, augment, seed
        if isinstance(data, Mapping):
            self._data = {column: np.asarray(array) for column, array in data.items()}
            lengths = {array.shape[:1] for array in self._data.values()}
            if len(lengths) != 1 or () in lengths:
                raise UserError(f"The arrays in the task's {name} must all have the same number of rows.")
            ((self._length,),) = lengths
        elif hasattr(data, "__len__") and hasattr(data, "__getitem__"):
            self._length = len(data)
        else:
            raise UserError(f"The task's {name} must be a dict of arrays or a sequence: an iterator cannot be resumed.")
        if not self._length:
            raise UserError(f"The task's {name} is empty.")
        self._blank = jax.tree.map(np.zeros_like, self._example(0, epoch=0))

    def __len__(self) -> int:
        return self._length

    def fingerprint(self) -> str:
        """Of all arrays; of a sequence, whose items may be costly or random, only of its length and shapes."""
        arrays = self._data if isinstance(self._data, dict) else self._blank
        hashed = hashlib.sha256(str(self._length).encode())
        for array in jax.tree.leaves(arrays):
            hashed.update(np.ascontiguousarray(array).view(np.uint8).data)
        return hashed.hexdigest()[:32]

    def gather(self, indices: np.ndarray, serials: np.ndarray) -> ExampleBatch:
        serials = serials.astype(np.int64)
        if isinstance(self._data, dict) and not self._augment:
            return ExampleBatch(
                {name: x[np.maximum(indices, 0)] for name, x in self._data.items()}, serials.astype(np.uint32)
            )
        pairs = zip(indices.ravel().tolist(), (serials.ravel() // self._length).tolist(), strict=True)
        examples = [self._blank if index == NO_SEQUENCE else self._example(index, epoch) for index, epoch in pairs]
        try:
            stacked = jax.tree.map(lambda *xs: np.stack(xs).reshape(*indices.shape, *xs[0].shape), *examples)
        except ValueError as error:
            raise UserError(f"The examples of the task's {self._name} must all have one shape: {error}") from None
        return ExampleBatch(stacked, serials.astype(np.uint32))

    def work(self, indices: np.ndarray) -> Work:
        return Work(len(indices))

    def _example(self, index: int, epoch: int) -> Any:
        is_table = isinstance(self._data, dict)
        example = {name: array[index].copy() for name, array in self._data.items()} if is_table else self._data[index]
        if self._augment:
            example = self._augment(example, np.random.default_rng([self._seed, epoch, index]))
        return jax.tree.map(np.asarray, example, is_leaf=lambda node: isinstance(node, list))
