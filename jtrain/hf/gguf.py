"""Exporting for llama.cpp and Ollama: a GGUF file with its tokenizer, and a Modelfile. Needs the extra `gguf`."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from jtrain import messages
from jtrain.errors import UserError
from jtrain.hf.gguf_model import (
    Tensor,
    add_architecture,
    architecture_name,
    require_supported,
    rope_factors,
    tensors_for,
)
from jtrain.hf.gguf_tokenizer import Vocabulary, modelfile
from jtrain.hf.safetensors import require_finite
from jtrain.models.architecture import Architecture

__all__ = ["Vocabulary", "modelfile", "require_supported", "write_gguf"]

_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_Q8_BLOCK = 32
_ROPE_FACTORS = "rope_freqs.weight"


def write_gguf(
    path: Path,
    name: str,
    arch: Architecture,
    vocabulary: Vocabulary,
    shapes: Mapping[str, tuple[int, ...]],
    named: Iterable[tuple[str, np.ndarray]],
    file_type: str,
) -> None:
    """Writes a tensor at a time. `named` yields those that `shapes` lists, in its order, under Hugging Face's names."""
    writer = gguf.GGUFWriter(path, architecture_name(arch))
    writer.add_name(messages.one_line(name))
    writer.add_file_type(_FILE_TYPES[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_architecture(writer, arch)
    vocabulary.add_to(writer)

    tensors = {source: tensors_for(arch, source, shape) for source, shape in shapes.items()}
    types = {tensor.name: _stored_type(tensor, file_type) for parts in tensors.values() for tensor in parts}
    in_f16 = list(types.values()).count(Type.F16)
    if file_type == "q8_0" and in_f16:
        messages.note(f"{in_f16} matrices have rows that are no multiple of {_Q8_BLOCK} long, and stay in f16.")
    for tensor in (tensor for parts in tensors.values() for tensor in parts):
        _announce(writer, tensor.name, tensor.shape, types[tensor.name])
    factors = rope_factors(arch)
    if factors is not None:
        _announce(writer, _ROPE_FACTORS, factors.shape, Type.F32)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for expected, (source, values) in zip(shapes, named, strict=True):
            assert source == expected
            for tensor in tensors[source]:
                writer.write_tensor_data(_encoded(source, tensor.made_from(values), types[tensor.name]))
        if factors is not None:
            writer.write_tensor_data(_encoded(_ROPE_FACTORS, factors, Type.F32))
    finally:
        writer.close()


def _announce(writer: gguf.GGUFWriter, name: str, shape: tuple[int, ...], kind: Type) -> None:
    in_bytes = gguf.quant_shape_to_byte_shape(shape, kind)
    writer.add_tensor_info(name, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), raw_dtype=kind)


def _stored_type(tensor: Tensor, file_type: str) -> Type:
    if tensor.stays_in_f32:
        return Type.F32
    return Type.Q8_0 if file_type == "q8_0" and tensor.shape[-1] % _Q8_BLOCK == 0 else Type.F16


def _encoded(name: str, tensor: np.ndarray, kind: Type) -> np.ndarray:
    exact = np.ascontiguousarray(tensor, np.float32)
    require_finite(name, exact)
    if kind != Type.F32 and not max(exact.max(), -exact.min()) <= np.finfo(np.float16).max:
        raise UserError(f"{name} has values that 16-bit floats cannot hold. Use --format=hf.")
    return gguf.quantize(exact, kind)
