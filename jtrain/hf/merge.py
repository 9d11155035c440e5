"""Folding an adapter into its base, a tensor at a time."""

from collections.abc import Iterator

import numpy as np

from jtrain.hf.pretrained import Pretrained
from jtrain.hf.weights import file_shapes, file_tensors
from jtrain.kernels.nf4.format import dequantise
from jtrain.models.blueprint import Blueprint
from jtrain.nn.names import Weights, is_projection


def merged_tensors(
    blueprint: Blueprint, base: Pretrained, adapter: Weights, double_quantised: bool | None
) -> Iterator[tuple[str, np.ndarray]]:
    """Unless `double_quantised` is None, projections go through NF4 first, to be the base that training saw."""
    assert blueprint.lora is not None
    changes = dict(file_tensors(adapter))
    for name in file_shapes(blueprint.base):
        slot = name.removesuffix("weight") + "adapter"
        if double_quantised is not None and is_projection(name):
            tensor = np.asarray(dequantise(base.read_nf4(name, double_quantised)))
        else:
            tensor = base.read(name)
        if f"{slot}.a" in changes:
            tensor = tensor.astype(np.float32) + blueprint.lora.scale * changes[f"{slot}.b"] @ changes[f"{slot}.a"]
        if f"{slot}.rows" in changes:
            tensor = tensor.astype(np.float32)
            tensor[list(blueprint.lora.token_ids)] = changes[f"{slot}.rows"]
        yield name, tensor
