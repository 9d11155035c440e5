"""Exporting for llama.cpp and Ollama: a GGUF file with its tokenizer, and a Modelfile. Needs the extra `gguf`."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from jtrain import messages
from jtrain.data.chat_template import RenderError
from jtrain.data.conversations import Conversation
from jtrain.data.tokenizer import Tokenizer
from jtrain.errors import UserError
from jtrain.hf.safetensors import require_finite
from jtrain.models.architecture import Architecture

_FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
_FAMILIES = {"qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3, "llama": gguf.MODEL_ARCH.LLAMA}
_Q8_BLOCK = 32
_MARK = "JTRAINTURN"
"""Stands for a turn's text while a chat template is rendered."""

# llama.cpp cannot be given the rules of a pre-tokenizer, only the name of one that it knows.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PRE_TOKENIZERS = {
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    ("each digit", "as GPT-2"): "smollm",
    ("as GPT-2",): "gpt-2",
}


class Vocabulary:
    """A tokenizer in GGUF's terms. The model's `vocab_size` may exceed its size. The usual stop token comes first."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: Sequence[int]) -> None:
        self._tokenizer, self._size, self._stop_ids = tokenizer, vocab_size, stop_ids
        definition = json.loads(tokenizer.backend.to_str())
        self._merges = [m if isinstance(m, str) else " ".join(m) for m in definition["model"].get("merges", [])]
        is_byte_bpe = definition["model"]["type"] == "BPE" and (definition["decoder"] or {}).get("type") == "ByteLevel"
        is_plain = (definition["normalizer"] or {"type": "NFC"})["type"] == "NFC"
        name = _PRE_TOKENIZERS.get(_splitting_steps(definition["pre_tokenizer"]))
        self._pre_tokenizer = name if self._merges else "gpt-2"  # without merges, it does not matter how text is split
        if not (is_byte_bpe and is_plain and self._pre_tokenizer):
            raise UserError(
                "GGUF export knows the byte-level tokenizers of Qwen, Llama 3, SmolLM and GPT-2, and this is another. "
                "Export with --format=hf --merge, and use llama.cpp's convert_hf_to_gguf.py."
            )

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        tokenizer, kinds = self._tokenizer, gguf.TokenType
        texts = {number: text for text, number in tokenizer.backend.get_vocab().items()}
        types = dict.fromkeys(texts, kinds.NORMAL)
        for number, token in tokenizer.backend.get_added_tokens_decoder().items():
            types[number] = kinds.CONTROL if token.special else kinds.USER_DEFINED
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(str(self._pre_tokenizer))
        writer.add_token_list([texts.get(number, f"[PAD{number}]") for number in range(self._size)])
        writer.add_token_types([types.get(number, kinds.UNUSED) for number in range(self._size)])
        writer.add_token_merges(self._merges or ["[none] [none]"])  # llama.cpp insists on a list
        writer.add_add_bos_token(bool(tokenizer.start_ids))
        writer.add_bos_token_id((tokenizer.start_ids or [tokenizer.eos_id])[0])
        writer.add_pad_token_id(tokenizer.pad_id)
        stop_fields = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token_id in zip(stop_fields, self._stop_ids, strict=False):
            add(token_id)
        if tokenizer.templates:  # llama.cpp, too, takes tool_use for a request with tools
            writer.add_chat_template([{"name": name, "template": text} for name, text in tokenizer.templates.items()])


def require_supported(arch: Architecture) -> None:
    if arch.family not in _FAMILIES:
        raise UserError(f"jtrain cannot write a model of type {arch.family} for llama.cpp. Use --format=hf.")
    if arch.family == "qwen2" and arch.heads * arch.head_dim != arch.hidden_size:
        raise UserError("llama.cpp runs a Qwen2 only if its heads together are hidden_size wide. Use --format=hf.")
    if arch.family == "qwen3" and arch.qkv_bias:
        raise UserError("llama.cpp runs a Qwen3 only without attention biases. Use --format=hf.")
    if _FAMILIES[arch.family] != gguf.MODEL_ARCH.LLAMA and arch.rope_scaling:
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
    """Writes a tensor at a time. `named` yields those that `shapes` lists, in its order, under Hugging Face's names."""
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[_FAMILIES[arch.family]])
    writer.add_name(messages.one_line(name))
    writer.add_file_type(_FILE_TYPES[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_architecture(writer, arch)
    vocabulary.add_to(writer)

    extra = _rope_factors(arch)
    names = gguf.get_tensor_name_map(_FAMILIES[arch.family], arch.layers)
    shapes = {**shapes, **{source: tensor.shape for source, tensor in extra.items()}}
    types = {source: _stored_type(shape, file_type) for source, shape in shapes.items()}
    in_f16 = list(types.values()).count(Type.F16)
    if file_type == "q8_0" and in_f16:
        messages.note(f"{in_f16} matrices have rows that are no multiple of {_Q8_BLOCK} long, and stay in f16.")
    for source, shape in shapes.items():
        in_bytes = gguf.quant_shape_to_byte_shape(shape, types[source])
        own_name = source if source in extra else names.get_name(source, try_suffixes=(".weight", ".bias"))
        if own_name is None:
            raise UserError(f"llama.cpp has no place for the tensor {source}. Use --format=hf.")
        writer.add_tensor_info(own_name, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), raw_dtype=types[source])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for expected, (source, tensor) in zip(shapes, itertools.chain(named, extra.items()), strict=True):
            assert source == expected
            writer.write_tensor_data(_encoded(source, _in_llama_cpp_order(arch, source, tensor), types[source]))
    finally:
        writer.close()


def modelfile(gguf_name: str, tokenizer: Tokenizer, stop_ids: Sequence[int], is_chat: bool) -> str:
    """The text of Ollama's Modelfile."""
    template = _go_template(tokenizer) if is_chat else "{{ .Prompt }}"
    # A Modelfile has no escapes. The GGUF file names the stop tokens too.
    texts = (tokenizer.decode([token]) for token in stop_ids)
    stops = (text for text in texts if text.isprintable() and re.fullmatch(r'[^" ]+', text))
    lines = [f"FROM ./{gguf_name}", *([f'TEMPLATE """{template}"""'] if template else [])]
    return "\n".join([*lines, *(f'PARAMETER stop "{text}"' for text in stops), ""])


def _splitting_steps(step: dict[str, Any] | None) -> tuple[str, ...]:
    match step:
        case {"type": "Sequence", "pretokenizers": steps}:
            return tuple(name for inner in steps for name in _splitting_steps(inner))
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return (pattern,)
        case {"type": "Digits", "individual_digits": True}:
            return ("each digit",)
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits}:
            return ("as GPT-2",) if splits else ()
    return ("unknown",)


def _add_architecture(writer: gguf.GGUFWriter, arch: Architecture) -> None:
    writer.add_vocab_size(arch.vocab_size)
    writer.add_block_count(arch.layers)
    writer.add_context_length(arch.max_positions)
    writer.add_embedding_length(arch.hidden_size)
    writer.add_feed_forward_length(arch.intermediate_size)
    writer.add_head_count(arch.heads)
    writer.add_head_count_kv(arch.kv_heads)
    writer.add_key_length(arch.head_dim)
    writer.add_value_length(arch.head_dim)
    writer.add_rope_dimension_count(arch.head_dim)
    writer.add_rope_freq_base(arch.rope_theta)
    writer.add_layer_norm_rms_eps(arch.norm_eps)


def _rope_factors(arch: Architecture) -> dict[str, np.ndarray]:
    """The tensor that says by how much RoPE scaling slows each frequency, if the model needs one."""
    if not arch.rope_scaling:
        return {}
    frequencies = arch.rope_theta ** -(np.arange(0, arch.head_dim, 2) / arch.head_dim)
    return {"rope_freqs.weight": frequencies / arch.rope_scaling.apply(frequencies)}


def _stored_type(shape: tuple[int, ...], file_type: str) -> Type:
    if len(shape) == 1:
        return Type.F32
    return Type.Q8_0 if file_type == "q8_0" and shape[1] % _Q8_BLOCK == 0 else Type.F16


def _in_llama_cpp_order(arch: Architecture, name: str, tensor: np.ndarray) -> np.ndarray:
    """Reorders a Llama's q and k: llama.cpp rotates neighbouring pairs of a head, and transformers its two halves."""
    if _FAMILIES[arch.family] != gguf.MODEL_ARCH.LLAMA or not (".q_proj." in name or ".k_proj." in name):
        return tensor
    return tensor.reshape(-1, 2, arch.head_dim // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)


def _encoded(name: str, tensor: np.ndarray, kind: Type) -> np.ndarray:
    exact = np.ascontiguousarray(tensor, np.float32)
    require_finite(name, exact)
    if kind != Type.F32 and not max(exact.max(), -exact.min()) <= np.finfo(np.float16).max:
        raise UserError(f"{name} has values that 16-bit floats cannot hold. Use --format=hf.")
    return gguf.quantize(exact, kind)


def _go_template(tokenizer: Tokenizer) -> str | None:
    """The chat template in Go's syntax, for Ollama, derived from what the Jinja one writes around each turn."""
    turns = _text_around(tokenizer, "user", "assistant", "user")
    if turns is None:
        messages.warn("The chat template could not be put into Ollama's form, so the Modelfile leaves it to Ollama.")
        return None
    opening, after_user, after_reply, before_answer = map(_literal, turns)
    with_system = _text_around(tokenizer, "system", "user")
    if with_system:
        before, after = map(_literal, with_system[:2])
        opening = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + opening + "{{ end }}"
    each_message = "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
    user = '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}' + before_answer + "{{ else }}" + after_user
    assistant = '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}' + after_reply
    return opening + each_message + user + "{{ end }}" + assistant + "{{ end }}{{ end }}{{ end }}"


def _text_around(tokenizer: Tokenizer, *roles: str) -> list[str] | None:
    """The text before, between and after these turns; None if the template does not take them."""
    assert tokenizer.template is not None
    conversation = Conversation([{"role": role, "content": _MARK} for role in roles])
    try:
        text = tokenizer.template.render(conversation, add_generation_prompt=True)
    except RenderError:
        return None
    pieces = text.removeprefix(tokenizer.decode(tokenizer.start_ids)).split(_MARK)  # Ollama adds the BOS itself
    return pieces if len(pieces) == len(roles) + 1 else None


def _literal(text: str) -> str:
    """The text as a Go string, so that none of it can be taken for an action or end the template."""
    return '{{ "' + "".join(map(_escaped, text)) + '" }}'


def _escaped(character: str) -> str:
    if character.isprintable() and character not in '"\\':
        return character
    if character == "\n":
        return "\\n"
    return "".join(f"\\x{byte:02x}" for byte in character.encode())
