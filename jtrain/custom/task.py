"""What a user brings."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from jtrain.custom.parts import ModelParts
from jtrain.errors import UserError
from jtrain.hf.tensors import TensorFiles


@dataclass(frozen=True, kw_only=True)
class Task:
    model: nnx.Module
    """Its weights are where training starts. It is never changed."""
    loss: Callable[[Any, Any], Any]
    """From the model and a batch to the mean loss over its rows, or to that and a dict of other means."""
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
