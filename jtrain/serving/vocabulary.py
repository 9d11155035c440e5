"""A tokenizer in llama.cpp's terms. It has no rules for splitting text, only names for those that it knows."""

import json
from collections.abc import Sequence
from typing import Any

import gguf

from jtrain.data.tokenizer import Tokenizer
from jtrain.errors import UserError

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_SPLITTERS = {
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    ("each digit", "as GPT-2"): "smollm",
    ("as GPT-2",): "gpt-2",
}


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, rows: int, stop_ids: Sequence[int]) -> None:
        """The model has `rows` tokens, which may be more than the tokenizer's. Its usual stop comes first."""
        self._tokenizer, self._rows, self._stop_ids = tokenizer, rows, stop_ids
        definition = json.loads(tokenizer.backend.to_str())
        self._merges = [m if isinstance(m, str) else " ".join(m) for m in definition["model"].get("merges", [])]
        is_byte_bpe = definition["model"]["type"] == "BPE" and (definition["decoder"] or {}).get("type") == "ByteLevel"
        is_plain = (definition["normalizer"] or {"type": "NFC"})["type"] == "NFC"
        # With nothing to merge, it does not matter where text is split.
        self._splitter = _SPLITTERS.get(_splitting_steps(definition["pre_tokenizer"])) if self._merges else "gpt-2"
        if not (is_byte_bpe and is_plain and self._splitter):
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
        writer.add_tokenizer_pre(str(self._splitter))
        writer.add_token_list([texts.get(number, f"[PAD{number}]") for number in range(self._rows)])
        writer.add_token_types([types.get(number, kinds.UNUSED) for number in range(self._rows)])
        writer.add_token_merges(self._merges or ["[none] [none]"])  # llama.cpp insists on a list
        writer.add_add_bos_token(bool(tokenizer.start_ids))
        writer.add_bos_token_id((tokenizer.start_ids or [tokenizer.eos_id])[0])
        writer.add_pad_token_id(tokenizer.pad_id)
        for add, token_id in zip(
            (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), self._stop_ids, strict=False
        ):
            add(token_id)
        if tokenizer.templates:  # llama.cpp, too, takes tool_use for a request with tools
            writer.add_chat_template([{"name": name, "template": text} for name, text in tokenizer.templates.items()])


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
