"""What a weight's name says about it.

Outside the model, weights are flat dicts such as `{"layers.mlp.up_proj.weight": array}`. They cost JAX least to
dispatch, and their names are the checkpoint format.
"""

from typing import Any

Weights = dict[str, Any]

EMBEDDING = "embed_tokens.weight"


def is_stacked(name: str) -> bool:
    """Whether the array's first axis is the layer."""
    return name.startswith("layers.")


def is_adapter(name: str) -> bool:
    return ".adapter." in name


def is_projection(name: str) -> bool:
    return name.endswith("_proj.weight")


def decays(name: str) -> bool:
    return not name.endswith(("norm.weight", ".bias", ".adapter.rows"))
