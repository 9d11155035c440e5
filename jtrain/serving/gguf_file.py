"""Writing a GGUF file, a tensor at a time. Needs the extra `gguf`."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from jtrain import messages
from jtrain.errors import UserError
from jtrain.hf.tensors import require_finite
from jtrain.models.architecture import Architecture
from jtrain.serving.vocabulary import Vocabulary

_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_FAMILIES = {"qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3, "llama": gguf.MODEL_ARCH.LLAMA}
_Q8_BLOCK = 32
_ROPE_FACTORS = "rope_freqs.weight"


def require_supported(arch: Architecture) -> None:
    if arch.family == "qwen2" and arch.heads * arch.head_dim != arch.width:
        raise UserError("llama.cpp runs a Qwen2 only if its heads together are hidden_size wide. Use --format=hf.")
    if arch.family == "qwen3" and arch.qkv_bias:
        raise UserError("llama.cpp runs a Qwen3 only without attention biases. Use --format=hf.")
    if arch.family != "llama" and arch.rope_scaling:
        raise UserError("llama.cpp applies Llama 3's RoPE scaling only to a Llama. Use --format=hf.")


def write_gguf(
    path: Path,
    name: str,
    arch: Architecture,
    vocabulary: Vocabulary,
    shapes: Mapping[str, tuple[int, ...]],
    named: Iterable[tuple[str, np.ndarray]],
    file_type: str,
) -> None:
    """`named` yields the tensors that `shapes` lists, in its order, under Hugging Face's names."""
    writer = gguf.GGUFWriter(path, arch.family)
    writer.add_name(messages.one_line(name))
    writer.add_file_type(_FILE_TYPES[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _describe(writer, arch)
    vocabulary.add_to(writer)

    extra = dict(_rope_factors(arch))
    names, shapes = gguf.get_tensor_name_map(_FAMILIES[arch.family], arch.layers), {**shapes}
    shapes |= {name: tensor.shape for name, tensor in extra.items()}
    types = {name: _stored_type(shape, file_type) for name, shape in shapes.items()}
    if file_type == "q8_0" and (wide := sum(kind == Type.F16 for kind in types.values())):
        messages.note(f"{wide} matrices have rows that are no multiple of {_Q8_BLOCK} long, and stay in f16.")
    for source, shape in shapes.items():
        in_bytes = gguf.quant_shape_to_byte_shape(shape, types[source])
        own_name = names.get_name(source, try_suffixes=(".weight", ".bias")) or source
        writer.add_tensor_info(own_name, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), raw_dtype=types[source])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for expected, (source, tensor) in zip(
            shapes, (pair for part in (named, extra.items()) for pair in part), strict=True
        ):
            assert source == expected
            writer.write_tensor_data(_encoded(source, _in_llama_cpp_order(arch, source, tensor), types[source]))
    finally:
        writer.close()


def _describe(writer: gguf.GGUFWriter, arch: Architecture) -> None:
    writer.add_vocab_size(arch.vocab_size)
    writer.add_block_count(arch.layers)
    writer.add_context_length(arch.max_positions)
    writer.add_embedding_length(arch.width)
    writer.add_feed_forward_length(arch.mlp_width)
    writer.add_head_count(arch.heads)
    writer.add_head_count_kv(arch.kv_heads)
    writer.add_key_length(arch.head_dim)
    writer.add_value_length(arch.head_dim)
    writer.add_rope_dimension_count(arch.head_dim)
    writer.add_rope_freq_base(arch.rope_theta)
    writer.add_layer_norm_rms_eps(arch.norm_eps)


def _rope_factors(arch: Architecture) -> Iterator[tuple[str, np.ndarray]]:
    """How many times slower each frequency is."""
    if arch.rope_scaling:
        frequencies = arch.rope_theta ** -(np.arange(0, arch.head_dim, 2) / arch.head_dim)
        yield _ROPE_FACTORS, frequencies / arch.rope_scaling.apply(frequencies)


def _stored_type(shape: tuple[int, ...], file_type: str) -> Type:
    if len(shape) == 1:
        return Type.F32
    return Type.Q8_0 if file_type == "q8_0" and shape[1] % _Q8_BLOCK == 0 else Type.F16


def _in_llama_cpp_order(arch: Architecture, name: str, tensor: np.ndarray) -> np.ndarray:
    """For a Llama it rotates neighbouring pairs of a head, where transformers pairs the head's two halves."""
    if arch.family != "llama" or not (".q_proj." in name or ".k_proj." in name):
        return tensor
    return tensor.reshape(-1, 2, arch.head_dim // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)


def _encoded(name: str, tensor: np.ndarray, kind: Type) -> np.ndarray:
    exact = np.ascontiguousarray(tensor, np.float32)
    require_finite(name, exact)
    if kind != Type.F32 and not max(exact.max(), -exact.min()) <= np.finfo(np.float16).max:
        raise UserError(f"{name} has values that 16-bit floats cannot hold. Use --format=hf.")
    return gguf.quantize(exact, kind)
