"""A model without its values: its structure, and each parameter as its module has declared it."""

import functools
from collections.abc import Iterable

import jax
import numpy as np
from flax import nnx, traverse_util

from jtrain.data.packing import Batch
from jtrain.models.architecture import Architecture
from jtrain.models.decoder import Decoder
from jtrain.models.lora import LoraSpec, add_lora
from jtrain.parameters import LAYERS, Kind, Parameter, Weights

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"

PEFT_NAMES = {
    Kind.LORA_A: "lora_A.weight",
    Kind.LORA_B: "lora_B.weight",
    Kind.TOKEN_ROWS: "token_adapter.trainable_tokens_delta",  # whole rows, despite the name
}


class ModelSpec:
    def __init__(self, arch: Architecture, lora: LoraSpec | None) -> None:
        self.arch, self.lora = arch, lora
        self._graph, state = nnx.split(nnx.eval_shape(lambda: self._create(jax.random.key(0))))
        self.parameters = {
            ".".join(map(str, path)): _describe(path, param, arch) for path, param in nnx.to_flat_state(state)
        }
        self.adapters = {name: parameter for name, parameter in self.parameters.items() if parameter.adapts}
        self.base = {name: parameter for name, parameter in self.parameters.items() if not parameter.adapts}
        self.trainable, self.frozen = (self.adapters, self.base) if lora else (self.base, {})
        head = EMBEDDING if arch.tied else HEAD
        self.trained_head = next((name for name, x in self.trainable.items() if head in (name, x.adapts)), None)
        """The name of the head's table, or of its `TokenRows`, if either trains."""

    @property
    def expert_matrices(self) -> tuple[tuple[int, ...], ...]:
        """The outputs and inputs of each matrix of one expert, and of its adapters."""
        matrices: set[tuple[int, ...]] = set()
        for name, weight in ((name, x) for name, x in self.base.items() if x.kind == Kind.EXPERTS):
            experts, outputs, inputs = weight.shape[-3:]
            ranks = [
                x.shape[-2] // experts for x in self.adapters.values() if (x.adapts, x.kind) == (name, Kind.LORA_A)
            ]
            matrices |= {(outputs, inputs), *((rank, inputs) for rank in ranks), *((outputs, rank) for rank in ranks)}
        return tuple(sorted(matrices))

    def model(self, weights: Weights) -> Decoder:
        return nnx.merge(self._graph, traverse_util.unflatten_dict(weights, sep="."))

    def initial(self, names: Iterable[str], key: jax.Array) -> Weights:
        """New weights. Under `jit`, only the named ones are computed."""
        weights = traverse_util.flatten_dict(nnx.to_pure_dict(nnx.state(self._create(key))), sep=".")
        return {name: weights[name] for name in names}

    def _create(self, key: jax.Array) -> Decoder:
        model_key, lora_key = jax.random.split(key)
        model = Decoder(self.arch, model_key)
        if self.lora:
            add_lora(model, self.lora, lora_key)
        return model


spec_of = functools.lru_cache(maxsize=4)(ModelSpec)
"""Making one traces the whole model, and start-up asks for the same one several times."""


def _describe(path: tuple, param: nnx.Param, arch: Architecture) -> Parameter:
    """Adds what a module cannot know of its parameter: whether it is stacked, and its names in the files."""
    prefix, adapts = "" if path[0] == "lm_head" else "model.", None
    if param.kind == Kind.EXPERTS:
        path = path[:-1]
    if param.kind in PEFT_NAMES:
        owner = path[:-2]
        prefix, adapts = f"base_model.model.{prefix}", ".".join([*owner, "weight"])
        if "experts" in owner:  # PEFT wraps their module for gate_up_proj, and that wrapper for down_proj
            owner = (*owner[:-1], "base_layer") if owner[-1] == "gate_up_proj" else owner[:-1]
        path = (*owner, PEFT_NAMES[param.kind])
    if len(param.shape) == len(param.axis_names):
        return Parameter(param.kind, param.shape, (prefix + ".".join(path),), param.axis_names, adapts)
    period = len(arch.pattern)
    place, inside = (int(path[1]), path[2:]) if period > 1 else (0, path[1:])
    file_names = tuple(f"{prefix}{path[0]}.{layer}.{'.'.join(inside)}" for layer in range(place, arch.layers, period))
    return Parameter(param.kind, param.shape, file_names, (LAYERS, *param.axis_names), adapts)


class HostEmbedding:
    """Takes a frozen embedding table out of `weights` if it is offloaded, and looks its rows up on the host."""

    def __init__(self, weights: Weights) -> None:
        table = weights.get(EMBEDDING)
        self._table = table if isinstance(table, np.ndarray) else None
        self.on_device = weights if self._table is None else weights | {EMBEDDING: None}

    def look_up(self, tokens: np.ndarray) -> np.ndarray | None:
        return None if self._table is None else self._table[tokens]

    def added_to(self, batch: Batch) -> Batch:
        return batch._replace(looked_up=self.look_up(batch.tokens))
