"""The two configs of a model folder, as transformers 4 and 5 both read them."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jtrain.files import write_json
from jtrain.models.architecture import FAMILIES, parse_architecture, rope_fields


def write_model_config(folder: Path, config: Mapping[str, Any], dtype: np.dtype) -> None:
    arch = parse_architecture(config, "config.json")
    written = {**config, **rope_fields(arch), "num_key_value_heads": arch.kv_heads}
    written["architectures"] = [FAMILIES[arch.family].class_name]
    written["dtype"] = written["torch_dtype"] = dtype.name  # as transformers 5 and 4 spell it
    written.pop("quantization_config", None)  # what we write is dense
    written.pop("transformers_weights", None)  # the name of the base's file
    write_json(folder / "config.json", written)


def listed_stop_ids(generation_config: Mapping[str, Any]) -> list[int]:
    listed = generation_config.get("eos_token_id")
    return [] if listed is None else listed if isinstance(listed, list) else [listed]


def write_generation_config(folder: Path, base: Mapping[str, Any], stop_ids: Iterable[int], pad_id: int) -> None:
    """Keeps the base model's settings, and adds the tokens that the training data ends on."""
    config = {"pad_token_id": pad_id, **base, "eos_token_id": list(dict.fromkeys([*stop_ids, *listed_stop_ids(base)]))}
    config.pop("_from_model_config", None)  # with it, transformers may prefer config.json's stop token
    write_json(folder / "generation_config.json", config)
