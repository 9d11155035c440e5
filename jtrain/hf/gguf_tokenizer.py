"""A tokenizer for llama.cpp and Ollama: its vocabulary in GGUF's terms, and its chat template in a Modelfile."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gguf

from jtrain import messages
from jtrain.data.chat_template import RenderError
from jtrain.data.conversations import Conversation
from jtrain.data.tokenizer import Tokenizer
from jtrain.data.tokenizer_config import QWEN3_5_PATTERN
from jtrain.errors import UserError

_MARK = "JTRAINTURN"
"""Stands for a turn's text while a chat template is rendered."""

# llama.cpp cannot be given the rules of a pre-tokenizer, only the name of one that it knows.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_PRE_TOKENIZERS = {
    (_WORDS + r"\p{N}" + _REST,): "qwen2",
    (QWEN3_5_PATTERN,): "qwen35",
    (_WORDS + r"\p{N}{1,3}" + _REST,): "llama-bpe",
    (TEKKEN_PATTERN,): "tekken",
    ("each digit", "as GPT-2"): "smollm",
    ("as GPT-2",): "gpt-2",
}

_SPACE = "\u2581"
"""SentencePiece's sign for a space."""
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
_PREPEND_SPACE = {"type": "Prepend", "prepend": _SPACE}
_BYTES = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_REMEDY = "Export with --format=hf --merge, and use llama.cpp's convert_hf_to_gguf.py."

_Pair = tuple[str, str]


class Vocabulary:
    """A tokenizer in GGUF's terms. The model's `vocab_size` may exceed its size. The usual stop token comes first."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, stop_ids: Sequence[int]) -> None:
        self._tokenizer, self._size, self._stop_ids = tokenizer, vocab_size, stop_ids
        definition = json.loads(tokenizer.backend.to_str())
        model = _byte_level(definition) or _sentence_piece(definition, has_template=bool(tokenizer.templates))
        if model is None:
            raise UserError(
                "GGUF export knows the tokenizers of Qwen, Llama 3, Mistral, SmolLM and GPT-2, and this is another. "
                + _REMEDY
            )
        self._model = model

    def add_to(self, writer: gguf.GGUFWriter) -> None:
        tokenizer, kinds = self._tokenizer, gguf.TokenType
        texts = {number: text for text, number in tokenizer.backend.get_vocab().items()}
        types = {number: self._model.type_of(text) for number, text in texts.items()}
        for number, token in tokenizer.backend.get_added_tokens_decoder().items():
            types[number] = kinds.CONTROL if token.special else kinds.USER_DEFINED
        tokens = [texts.get(number, f"[PAD{number}]") for number in range(self._size)]
        self._model.add_to(writer, tokens)
        writer.add_token_list(tokens)
        writer.add_token_types([types.get(number, kinds.UNUSED) for number in range(self._size)])
        writer.add_add_bos_token(bool(tokenizer.start_ids))
        writer.add_bos_token_id((tokenizer.start_ids or [tokenizer.eos_id])[0])
        writer.add_pad_token_id(tokenizer.pad_id)
        stop_fields = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
        for add, token_id in zip(stop_fields, self._stop_ids, strict=False):
            add(token_id)
        if tokenizer.templates:  # llama.cpp, too, takes tool_use for a request with tools
            writer.add_chat_template([{"name": name, "template": text} for name, text in tokenizer.templates.items()])


class _ByteLevel(NamedTuple):
    """BPE over bytes, within the words that a pre-tokenizer finds."""

    pre_tokenizer: str
    merges: list[_Pair]

    def type_of(self, text: str) -> gguf.TokenType:
        return gguf.TokenType.NORMAL

    def add_to(self, writer: gguf.GGUFWriter, tokens: Sequence[str]) -> None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_merges(list(map(" ".join, self.merges)) or ["[none] [none]"])  # llama.cpp insists on a list


def _byte_level(definition: Mapping[str, Any]) -> _ByteLevel | None:
    is_byte_bpe = definition["model"]["type"] == "BPE" and (definition["decoder"] or {}).get("type") == "ByteLevel"
    is_plain = (definition["normalizer"] or {"type": "NFC"})["type"] == "NFC"
    merges = _merges(definition["model"])
    # Without merges, it does not matter how text is split.
    name = _PRE_TOKENIZERS.get(_splitting_steps(definition["pre_tokenizer"])) if merges else "gpt-2"
    return _ByteLevel(name, merges) if is_byte_bpe and is_plain and name else None


def _merges(model: Mapping[str, Any]) -> list[_Pair]:
    pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model.get("merges", []))
    return [(left, right) for left, right in pairs]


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


class _SentencePiece(NamedTuple):
    """BPE over the characters of a whole text, with bytes for those that it lacks."""

    scores: dict[str, float]
    adds_space: bool
    """Before a text, and after each added token."""

    def type_of(self, text: str) -> gguf.TokenType:
        return gguf.TokenType.BYTE if text in _BYTES else gguf.TokenType.NORMAL

    def add_to(self, writer: gguf.GGUFWriter, tokens: Sequence[str]) -> None:
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([self.scores.get(text, 0.0) for text in tokens])
        writer.add_add_space_prefix(self.adds_space)


def _sentence_piece(definition: Mapping[str, Any], has_template: bool) -> _SentencePiece | None:
    model, added = definition["model"], definition["added_tokens"]
    if model["type"] != "BPE" or not model["byte_fallback"] or not model["vocab"].keys() >= _BYTES:
        return None
    if model["continuing_subword_prefix"] or model["end_of_word_suffix"] or model.get("ignore_merges"):
        return None
    match definition["normalizer"], definition["pre_tokenizer"]:
        case {"type": "Sequence", "normalizers": steps}, None if steps == [_PREPEND_SPACE, _MARK_SPACES]:
            for token in (token["content"] for token in added if token["normalized"]):
                raise UserError(f"The added token {token} is normalized, and llama.cpp would not do that. {_REMEDY}")
            adds_space, differs = True, None
        case None, {"type": "Metaspace", "replacement": "\u2581", "split": False, "prepend_scheme": scheme}:
            adds_space, differs = _nearest_to_metaspace(scheme, has_template)
        case _:
            return None
    scores = _scores(model, {token["content"] for token in added})
    if differs:
        messages.warn(f"llama.cpp cannot place spaces quite as this tokenizer does: {differs}.")
    return _SentencePiece(scores, adds_space)


def _nearest_to_metaspace(scheme: str, has_template: bool) -> tuple[bool, str | None]:
    """Whether llama.cpp should add spaces, and what then still differs."""
    if scheme == "never":
        return False, None
    if scheme == "always":
        return True, "it adds one before a text and after a special token even if one is there"
    if has_template:  # a conversation starts with a special token, and so gets no space anywhere
        return False, "it adds none before a text. Start a prompt with a space, unless it starts with a special token"
    return True, "it adds one before a text even if one is there, and after each special token"


def _scores(model: Mapping[str, Any], added: set[str]) -> dict[str, float]:
    """llama.cpp has no list of merges here: it joins any neighbours that spell a token, the highest score first.

    A token arises from the same merge in any text as on its own, so that merge's rank is its score.
    """
    ranks, scores = {pair: rank for rank, pair in enumerate(_merges(model))}, {}
    for text in (text for text in model["vocab"] if text not in added):
        pair = _last_pair(text, ranks)
        if pair in ranks:
            scores[text] = -float(ranks[pair])
        elif pair:
            raise UserError(f"llama.cpp would join {pair[0]!r} and {pair[1]!r}, and this tokenizer does not. {_REMEDY}")
    return scores


def _last_pair(text: str, ranks: Mapping[_Pair, int]) -> _Pair | None:
    """The two pieces that BPE merges the text into, if it gets that far."""
    pieces = list(text)
    while len(pieces) > 2:
        possible = [(ranks[pair], at) for at, pair in enumerate(itertools.pairwise(pieces)) if pair in ranks]
        if not possible:
            return None
        at = min(possible)[1]
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    return (pieces[0], pieces[1]) if len(pieces) == 2 else None


def modelfile(gguf_name: str, tokenizer: Tokenizer, stop_ids: Sequence[int], is_chat: bool) -> str:
    """The text of Ollama's Modelfile."""
    template = _go_template(tokenizer) if is_chat else "{{ .Prompt }}"
    # A Modelfile has no escapes. The GGUF file names the stop tokens too.
    texts = (tokenizer.decode([token]) for token in stop_ids)
    stops = (text for text in texts if text.isprintable() and re.fullmatch(r'[^" ]+', text))
    lines = [f"FROM ./{gguf_name}", *([f'TEMPLATE """{template}"""'] if template else [])]
    return "\n".join([*lines, *(f'PARAMETER stop "{text}"' for text in stops), ""])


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
