"""Between our stacked arrays and Hugging Face's tensor for each layer."""

import functools
import re
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jtrain import messages
from jtrain.errors import UserError
from jtrain.hf.tensors import FLOAT_TYPES, TensorFiles
from jtrain.models.blueprint import Weights, is_stacked


def file_names(name: str, shape: tuple[int, ...]) -> list[str]:
    """The names in a model file of one of our arrays."""
    if is_stacked(name):
        return [f"model.layers.{layer}.{name.removeprefix('layers.')}" for layer in range(shape[0])]
    return [name if name.startswith("lm_head.") else f"model.{name}"]


def check_tensors(files: TensorFiles, shapes: Weights) -> None:
    """Refuses files that are not the model which the config describes."""
    remedy = "Check that config.json, model.config and model.architecture belong to these weights."
    unused = {name for name in files.entries if not name.endswith("rotary_emb.inv_freq")}
    for ours, array in shapes.items():
        shape = array.shape[1:] if is_stacked(ours) else array.shape
        for name in file_names(ours, array.shape):
            entry = files.entries.get(name)
            if entry is None:
                raise UserError(f"{files.folder} has no tensor {name}. {remedy}")
            if entry.dtype not in FLOAT_TYPES:
                raise UserError(f"{entry.file}: {name} has type {entry.dtype}. Use the model's 16-bit release.")
            if entry.shape != shape:
                raise UserError(f"{entry.file}: {name} has shape {entry.shape}, but the config needs {shape}. {remedy}")
            unused.discard(name)
    if "lm_head.weight" in unused:
        if not np.array_equal(files.read("lm_head.weight"), files.read("model.embed_tokens.weight")):
            raise UserError(
                f"{files.folder}: the config ties the head to the embedding, but the files hold a different head. "
                "Set model.architecture.tie_word_embeddings=false."
            )
        unused.remove("lm_head.weight")
    layers = next(array.shape[0] for name, array in shapes.items() if is_stacked(name))
    beyond = {name for name in unused if (m := re.match(r"model\.layers\.(\d+)\.", name)) and int(m[1]) >= layers}
    if unused - beyond:
        raise UserError(f"{files.folder} has a tensor {min(unused - beyond)} that the model has no place for. {remedy}")
    if beyond:
        messages.warn(f"{files.folder} has more than the config's {layers} layers. The rest are left out.")


def stored_dtype(files: TensorFiles) -> np.dtype:
    return FLOAT_TYPES[files.entries["model.embed_tokens.weight"].dtype]


@functools.partial(jax.jit, donate_argnums=0)
def _set_layer(stack: jax.Array, layer: int, tensor: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(stack, tensor, layer, 0)


def load_weights(read: Callable[[str], np.ndarray], wanted: Weights) -> Weights:
    """Fills arrays of the `wanted` shapes, types and shardings, with one tensor on the host at a time."""
    weights = {}
    for name, spec in wanted.items():
        tensors = (read(source).astype(spec.dtype, copy=False) for source in file_names(name, spec.shape))
        if not is_stacked(name):
            weights[name] = jax.device_put(next(tensors), spec.sharding)
            continue
        stack = jnp.zeros(spec.shape, spec.dtype, device=spec.sharding)
        for layer, tensor in enumerate(tensors):
            stack = _set_layer(stack, layer, tensor).block_until_ready()
        weights[name] = stack
    return weights


def file_tensors(weights: Weights, dtype: np.dtype) -> Iterator[tuple[str, np.ndarray]]:
    for name, array in weights.items():
        for layer, file_name in enumerate(file_names(name, array.shape)):
            yield file_name, np.asarray(array[layer] if is_stacked(name) else array).astype(dtype, copy=False)
