"""A model without its numbers: the structure, and the name, shape and role of each array.

A frozen embedding table that stays in the host's memory, as a NumPy array among the weights.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
from flax import nnx, traverse_util

from jtrain.data.packing import Batch
from jtrain.models.architecture import Architecture
from jtrain.models.decoder import Decoder
from jtrain.models.lora import LoraSpec, add_lora
from jtrain.parameters import EMBEDDING, Weights, is_adapter


class Blueprint:
    def __init__(self, arch: Architecture, lora: LoraSpec | None) -> None:
        self.arch, self.lora = arch, lora
        self._graph, state = nnx.split(nnx.eval_shape(lambda: self._create(jax.random.key(0))))
        self.shapes: Weights = _flatten(state)
        self.trainable = {name: shape for name, shape in self.shapes.items() if not lora or is_adapter(name)}
        self.frozen = {name: shape for name, shape in self.shapes.items() if name not in self.trainable}
        self.base = {name: shape for name, shape in self.shapes.items() if not is_adapter(name)}
        head = "embed_tokens." if arch.tied else "lm_head."
        self.trained_head = next((name for name in self.trainable if name.startswith(head)), None)
        """The head's table, or its `TokenRows`, if either trains."""

    def model(self, weights: Weights) -> Decoder:
        return nnx.merge(self._graph, traverse_util.unflatten_dict(weights, sep="."))

    def initial(self, names: Iterable[str], key: jax.Array) -> Weights:
        """New weights. Under `jit`, only the named ones are computed."""
        weights = _flatten(nnx.state(self._create(key)))
        return {name: weights[name] for name in names}

    def _create(self, key: jax.Array) -> Decoder:
        model_key, lora_key = jax.random.split(key)
        model = Decoder(self.arch, model_key)
        if self.lora:
            add_lora(model, self.lora, lora_key)
        return model


blueprint_of = functools.lru_cache(maxsize=4)(Blueprint)
"""Making one traces the whole model, and start-up asks for the same one several times."""


def count(weights: Weights) -> int:
    return sum(array.size for array in weights.values())


def size_in_bytes(tree: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))


def _flatten(state: nnx.State) -> Weights:
    return traverse_util.flatten_dict(nnx.to_pure_dict(state), sep=".")


class HostTable:
    """Takes the table out of `weights` if it is on the host. Its rows are looked up outside the compiled code."""

    def __init__(self, weights: Weights) -> None:
        table = weights.get(EMBEDDING)
        self._table = table if isinstance(table, np.ndarray) else None
        self.on_device = weights if self._table is None else weights | {EMBEDDING: None}

    def look_up(self, tokens: np.ndarray) -> np.ndarray | None:
        return None if self._table is None else self._table[tokens]

    def added_to(self, batch: Batch) -> Batch:
        return batch._replace(looked_up=self.look_up(batch.tokens))
