"""What is known of a parameter besides its values: its shape, axes, kind and names in a model file.

Outside the model, weights are flat dicts such as `{"layers.mlp.up_proj.weight": array}`, which JAX dispatches fastest.
Those keys are stored in checkpoints and seed stochastic rounding, so a module's attributes cannot be renamed.
"""

import enum
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

Weights = dict[str, Any]

LAYERS = "layers"
"""The name of the leading axis along which the layers' parameters are stacked."""


class Kind(enum.Enum):
    MATRIX = enum.auto()
    EMBEDDING = enum.auto()
    NORM = enum.auto()
    BIAS = enum.auto()
    LORA_A = enum.auto()
    LORA_B = enum.auto()
    TOKEN_ROWS = enum.auto()
    EXPERTS = enum.auto()
    """A matrix for each expert."""
    ROUTER = enum.auto()
    CONVOLUTION = enum.auto()
    OTHER = enum.auto()


@dataclass(frozen=True)
class Parameter:
    """It has a shape and a dtype, so it can stand in for its array wherever no values are needed."""

    kind: Kind
    shape: tuple[int, ...]
    file_names: tuple[str, ...]
    """Of its tensors in a safetensors file: one for each layer if it is stacked."""
    axes: tuple[str, ...] = ()
    """Empty in a user's own model, whose axes have no names."""
    adapts: str | None = None
    """For an adapter, the name of the frozen parameter that it changes."""

    dtype = np.dtype(np.float32)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_stacked(self) -> bool:
        return LAYERS in self.axes

    @property
    def decays(self) -> bool:
        """Whether weight decay applies. Token rows stand in for frozen ones, and so should not shrink."""
        return self.kind not in (Kind.NORM, Kind.BIAS, Kind.TOKEN_ROWS)

    @property
    def allows_16_bits(self) -> bool:
        """The others are small, and stay in fp32 under mixed precision."""
        return self.kind in (Kind.MATRIX, Kind.EXPERTS, Kind.ROUTER, Kind.EMBEDDING, Kind.LORA_A, Kind.LORA_B)

    @property
    def is_projection(self) -> bool:
        """Those are what QLoRA holds in NF4."""
        return self.kind in (Kind.MATRIX, Kind.EXPERTS)


Parameters = Mapping[str, Parameter]


def file_shapes(parameters: Parameters) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor in a model file."""
    return {
        name: parameter.shape[1:] if parameter.is_stacked else parameter.shape
        for parameter in parameters.values()
        for name in parameter.file_names
    }


def count(weights: Mapping[str, Any]) -> int:
    return sum(array.size for array in weights.values())


def size_in_bytes(tree: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(tree))
