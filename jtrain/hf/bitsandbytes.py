"""Checkpoints that bitsandbytes has quantised."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from jtrain.errors import UserError
from jtrain.hf.tensors import TensorFiles
from jtrain.kernels.nf4.format import BLOCK, GROUP, LEVELS, SCALE_LEVELS, Nf4

_STATE = ".quant_state.bitsandbytes__nf4"
SIDE_TENSORS = (_STATE, ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
_REMEDY = "Use the model's 16-bit release, with lora.quantize_base=true."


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
        raise UserError(f"{source}: the weights are quantised, and not as bitsandbytes' NF4. {_REMEDY}")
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
    if blocks != (BLOCK, GROUP) or state["shape"][-1] % BLOCK:
        raise UserError(f"{files.folder}: the rows of {name} are not in blocks of {BLOCK}. {_REMEDY}")
    return state


def read_nf4(files: TensorFiles, name: str) -> Nf4:
    state = read_state(files, name)
    outputs, is_double = state["shape"][0], "nested_offset" in state
    tables = {".quant_map": LEVELS} | ({".nested_quant_map": SCALE_LEVELS} if is_double else {})
    if not all(np.allclose(files.read(name + suffix), levels, atol=1e-6) for suffix, levels in tables.items()):
        raise UserError(f"{files.folder}: {name} is quantised to other levels than NF4's. {_REMEDY}")
    # The codes may be stored under a wider type, for PyTorch's sharding.
    arrays = files.read(name).view(np.uint8).reshape(outputs, -1), files.read(name + ".absmax").reshape(outputs, -1)
    if not is_double:
        return Nf4(*arrays)
    return Nf4(*arrays, files.read(name + ".nested_absmax"), np.float32(state["nested_offset"]))
