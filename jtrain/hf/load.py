"""Reading a pretrained model's tensors, dense or quantised by bitsandbytes, and moving tensors to and from the devices.

The files have a tensor for each layer, and the model has one array for all layers. One tensor is held at a time.
"""

import functools
import json
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jtrain import messages
from jtrain.errors import UserError
from jtrain.hf.safetensors import FLOAT_TYPES, TensorFiles
from jtrain.kernels.nf4.format import BLOCK, GROUP, LEVELS, SCALE_LEVELS, Nf4, dequantise, quantise, quantise_scales
from jtrain.models.spec import ModelSpec
from jtrain.parallel.layout import put, short_lived
from jtrain.parameters import Parameters, Weights, file_shapes

TABLES = ("model.embed_tokens.weight", "lm_head.weight")

_STATE = ".quant_state.bitsandbytes__nf4"
_SIDE_TENSORS = (_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_UNTRAINED = ("model.visual.", "mtp.")  # Qwen3.5's vision tower, and its head for multi-token prediction
_NF4_REMEDY = "Use the model's 16-bit release, with lora.quantize_base=true."
_REMEDY = "Check that config.json, model.config and model.architecture belong to these weights."


@functools.partial(jax.jit, donate_argnums=0, static_argnums=3)
def _set_layer(stack: jax.Array, layer: int, tensor: jax.Array, sharding: NamedSharding) -> jax.Array:
    stack = jax.lax.dynamic_update_index_in_dim(stack, tensor.astype(stack.dtype), layer, 0)
    return jax.lax.with_sharding_constraint(stack, sharding)


@functools.partial(jax.jit, static_argnums=2)
def _whole(array: jax.Array, layer: int | None, replicated: NamedSharding) -> jax.Array:
    return jax.lax.with_sharding_constraint(array if layer is None else array[layer], replicated)


def load_weights(read: Callable[[str, int], Any], wanted: Weights, parameters: Parameters) -> Weights:
    """Fills arrays of the `wanted` shapes, types and shardings. `read` takes a parameter's name and a layer."""
    weights = {}
    for name, like in wanted.items():
        if not parameters[name].is_stacked:
            weights[name] = put(read(name, 0).astype(like.dtype, copy=False), like.sharding)
            continue
        parts, structure = jax.tree.flatten(like)  # a quantised matrix has several
        stacks = [jnp.zeros(part.shape, part.dtype, device=part.sharding) for part in parts]
        for layer in range(like.shape[0]):
            for index, (part, tensor) in enumerate(zip(parts, jax.tree.leaves(read(name, layer)), strict=True)):
                shard = put(tensor, NamedSharding(part.sharding.mesh, P(*list(part.sharding.spec)[1:])))
                stacks[index] = _set_layer(stacks[index], layer, shard, part.sharding).block_until_ready()
        weights[name] = jax.tree.unflatten(structure, stacks)
    return weights


def file_tensors(weights: Weights, parameters: Parameters) -> Iterator[tuple[str, np.ndarray]]:
    """Each tensor under its name in a file. It all-gathers one at a time, so every process must run through it."""
    for name, array in sorted(weights.items()):
        for layer, file_name in enumerate(parameters[name].file_names):
            yield file_name, _on_host(array, layer if parameters[name].is_stacked else None)


def _on_host(array: Any, layer: int | None) -> np.ndarray:
    if isinstance(array, np.ndarray):
        return array if layer is None else array[layer]
    if layer is None and array.is_fully_addressable:
        return np.asarray(short_lived(array))  # joined on the host: a device may have no room for a whole table
    return np.asarray(_whole(array, layer, NamedSharding(array.sharding.mesh, P())))


def expert_parts(name: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The names and shapes under which files hold a layer's experts one by one, in their order. Empty for any other."""
    owner, _, projection = name.rpartition(".")
    if not owner.endswith(".experts"):
        return {}
    parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
    return {f"{owner}.{n}.{part}.weight": (shape[1] // len(parts), shape[2]) for n in range(shape[0]) for part in parts}


class Pretrained:
    """A model folder's tensors, checked against its config."""

    def __init__(
        self, folder: Path, spec: ModelSpec, own_rows: Collection[int], new_tokens: Mapping[int, Sequence[int]]
    ) -> None:
        """The files' tables may stop short of `own_rows`. `new_tokens` gives the pieces that each was made of."""
        self.files, self._new_tokens = TensorFiles(folder, of_language_model=True), new_tokens
        self._parameters, self._shapes = spec.base, file_shapes(spec.base)
        self._parts: dict[str, list[str]] = {}
        """Of experts that are stored one by one."""
        stored = dict(self._shapes)
        for name, shape in self._shapes.items():
            parts = expert_parts(name, shape)
            if parts and name not in self.files.entries:
                self._parts[name] = list(parts)
                del stored[name]
                stored |= parts
        with self.files.kept_open():
            for name, shape in stored.items():
                table = self.files.entries.get(name) if name in TABLES else None
                grows = table and set(range(table.shape[0], shape[0])) <= set(own_rows) and table.shape[0] < shape[0]
                self._check_tensor(name, (table.shape[0], shape[1]) if table and grows else shape)
        ignored = ("rotary_emb.inv_freq", *_SIDE_TENSORS)
        others = {name for name in self.files.entries if name not in stored and not name.endswith(ignored)}
        self._untrained = sorted(name for name in others if spec.arch.may_be_multimodal and name.startswith(_UNTRAINED))
        self._check_unused(others.difference(self._untrained), spec.arch.layers)
        self.dtype = FLOAT_TYPES[self.files.entries[TABLES[0]].dtype]

    def read(self, name: str) -> np.ndarray:
        if name in self._parts:
            with self.files.kept_open():
                return np.stack([self.read(part) for part in self._parts[name]]).reshape(self._shapes[name])
        if is_quantised(self.files, name):
            flat = dequantise(read_nf4(self.files, name, flat=True))
            return np.asarray(flat).reshape(read_state(self.files, name)["shape"])
        tensor = self.files.read(name)
        if name in TABLES and (self._new_tokens or tensor.shape != self._shapes[name]):
            tensor = np.pad(tensor, ((0, self._shapes[name][0] - len(tensor)), (0, 0)))
            for token, pieces in self._new_tokens.items():
                tensor[token] = tensor[list(pieces)].astype(np.float32).mean(0)
        return tensor

    def read_nf4(self, name: str, double: bool) -> Nf4:
        if not self._is_quantised(name):
            return quantise(self.read(name), double)
        if name in self._parts:
            with self.files.kept_open():
                parts = [read_nf4(self.files, part) for part in self._parts[name]]
            codes, scales = np.stack([x.codes for x in parts]), np.stack([x.block_scales() for x in parts])
            stored = Nf4(*(x.reshape(*self._shapes[name][:2], -1) for x in (codes, scales)))
        else:
            stored = read_nf4(self.files, name)
        if stored.is_double == double:
            return stored
        return quantise_scales(stored) if double else Nf4(stored.codes, stored.block_scales())

    def dense_projections(self) -> list[str]:
        matrices = (parameter for parameter in self._parameters.values() if parameter.is_projection)
        return [name for matrix in matrices for name in matrix.file_names if not self._is_quantised(name)]

    def holds_fused(self, name: str) -> bool:
        return name not in self._parts

    def is_in_fp32(self, name: str) -> bool:
        return name in self.files.entries and self.files.entries[name].dtype == "F32"

    def untrained_tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Those that are no part of the language model."""
        for name in self._untrained:
            yield name, self.read(name).astype(self.dtype) if self._is_quantised(name) else self.read(name)

    def _is_quantised(self, name: str) -> bool:
        return all(is_quantised(self.files, part) for part in self._parts.get(name, [name]))

    def _check_tensor(self, name: str, shape: tuple[int, ...]) -> None:
        entry = self.files.entries.get(name)
        if entry is None:
            raise UserError(f"{self.files.folder} has no tensor {name}. {_REMEDY}")
        if is_quantised(self.files, name):
            entry = entry._replace(shape=read_state(self.files, name)["shape"])
            _require_blocks(self.files, name, entry.shape[-1])
        elif entry.dtype not in FLOAT_TYPES:
            raise UserError(f"{entry.file}: {name} has type {entry.dtype}. Use the model's 16-bit release.")
        if entry.shape != shape:
            raise UserError(f"{entry.file}: {name} has shape {entry.shape}, but the config needs {shape}. {_REMEDY}")

    def _check_unused(self, unused: set[str], layers: int) -> None:
        files = self.files
        if TABLES[1] in unused:
            if not np.array_equal(files.read(TABLES[0]), files.read(TABLES[1])):
                raise UserError(
                    f"{files.folder}: the config ties the head to the embedding, but the files hold a different head. "
                    "Set model.architecture.tie_word_embeddings=false."
                )
            unused.remove(TABLES[1])
        in_layers = (re.fullmatch(r"model\.layers\.(\d+)\..*", name) for name in unused)
        beyond = {match[0] for match in in_layers if match and int(match[1]) >= layers}
        strays = unused - beyond
        if strays:
            raise UserError(f"{files.folder} has a tensor {min(strays)} that the model has no place for. {_REMEDY}")
        if beyond:
            messages.warn(f"{files.folder} has more than the config's {layers} layers. The rest are left out.")


def is_double_quantised(config: Mapping[str, Any], source: str) -> bool | None:
    """What a `config.json` says about its weights; None if they are dense."""
    quantisation = config.get("quantization_config")
    if not quantisation:
        return None
    if not (
        isinstance(quantisation, dict)
        and quantisation.get("load_in_4bit")
        and quantisation.get("bnb_4bit_quant_type") == "nf4"
    ):
        raise UserError(f"{source}: the weights are quantised, and not as bitsandbytes' NF4. {_NF4_REMEDY}")
    return bool(quantisation.get("bnb_4bit_use_double_quant"))


def is_quantised(files: TensorFiles, name: str) -> bool:
    return name + _STATE in files.entries


def read_state(files: TensorFiles, name: str) -> dict[str, Any]:
    try:
        state = json.loads(files.read(name + _STATE).tobytes())
        blocks = state["blocksize"], state.get("nested_blocksize", GROUP)
        state["shape"] = tuple(state["shape"])
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{files.folder}: the quantisation state of {name} is damaged. Download it again.") from None
    _require_blocks(files, name, math.prod(state["shape"]), blocks)
    return state


def _require_blocks(files: TensorFiles, name: str, length: int, blocks: tuple[int, int] = (BLOCK, GROUP)) -> None:
    if blocks != (BLOCK, GROUP) or length % BLOCK:
        raise UserError(f"{files.folder}: the rows of {name} are not in blocks of {BLOCK}. {_NF4_REMEDY}")


def read_nf4(files: TensorFiles, name: str, flat: bool = False) -> Nf4:
    """`flat` gives it as one row. bitsandbytes' blocks run on across rows, as they do in a vision tower's MLP."""
    state = read_state(files, name)
    rows, is_double = (1,) if flat else state["shape"][:-1], "nested_offset" in state
    tables = {".quant_map": LEVELS} | ({".nested_quant_map": SCALE_LEVELS} if is_double else {})
    if not all(np.allclose(files.read(name + suffix), levels, atol=1e-6) for suffix, levels in tables.items()):
        raise UserError(f"{files.folder}: {name} is quantised to other levels than NF4's. {_NF4_REMEDY}")
    # The codes may be stored under a wider type, for PyTorch's sharding.
    arrays = files.read(name).view(np.uint8).reshape(*rows, -1), files.read(name + ".absmax").reshape(*rows, -1)
    if not is_double:
        return Nf4(*arrays)
    return Nf4(*arrays, files.read(name + ".nested_absmax"), np.float32(state["nested_offset"]))
