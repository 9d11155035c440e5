"""A tokenizer with its special tokens and chat template, loaded and saved to agree with transformers 4 and 5.

Each version changes `tokenizer.json` while loading it, by rules that depend on the tokenizer's class. Loading follows
the rules that they share, and otherwise the file. Saving puts all of it into the file, and names the generic class.
"""

import bisect
import copy
import functools
import hashlib
import itertools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import tokenizers

from jtrain import messages
from jtrain.data.chat_template import (
    CHATML,
    CHATML_TOKENS,
    DEFAULT,
    TOOL_USE,
    ChatTemplate,
    Span,
    Templates,
    chosen_templates,
    stored_templates,
    write_templates,
)
from jtrain.data.conversations import Conversation
from jtrain.errors import UserError, first_line
from jtrain.files import digest, read_json_object, read_text, write_json

MOST_AT_ONCE = 8 << 20
"""Characters that the tokenizer is given as one text. It needs some hundred bytes of memory for each."""
_CONFIG_FILE = "tokenizer_config.json"
TOKENIZER_FILES = ["tokenizer.json", _CONFIG_FILE, "special_tokens_map.json", "added_tokens.json"]

_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_FORMAT_FIELD = "jtrain_format_version"
"""Format 1, which has no such field, copied the base's config whether or not training had followed it."""
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FORMAT_1_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CLASS_DEFAULTS = {
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
# They make transformers change the tokenizer, or name files and code that an export does not have.
_NOT_COPIED = (
    *("add_eos_token", "legacy", "from_slow", "split_special_tokens", "fix_mistral_regex", "trust_remote_code"),
    *("auto_map", "backend", "processor_class", "name_or_path", "is_local", "local_files_only", "vocab_size"),
    *("tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file", "model_specific_special_tokens"),
)
_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_STRETCH = 1 << 16
# Tokenizers split these in different ways.
_SAMPLE_TEXTS = (
    "In the beginning, it's 1234567 o'clock; I'LL go.",
    "  def f(x):\n\n\treturn  x+1  \r\n",
    "cafe\u0301 caf\u00e9 \ufb01n \u4f60\u597d \U0001f642",
)


class Tokenizer:
    def __init__(
        self,
        definition: str,
        config: dict[str, Any],
        source: str,
        templates: Templates,
        parsed: tokenizers.Tokenizer | None = None,
    ) -> None:
        """From the contents of `tokenizer.json` and `tokenizer_config.json`. `parsed` saves parsing the first again."""
        self.backend = parsed or _parse_tokenizer(definition, source)
        self._definition, self._config = definition, dict(config)
        self.backend.no_truncation()
        self.backend.no_padding()
        self.size: int = max(self.backend.get_vocab().values(), default=0) + 1
        self.new_tokens: dict[int, list[int]] = {}
        """Each token that `with_tokens` made, and the ids that its text had before."""

        # The post-processor adds a BOS, which chat templates write themselves, and trims the offsets that we need.
        self.start_ids = _start_ids(self.backend)
        self.backend.post_processor = None
        self._normalizer = self.backend.normalizer

        self._named = _named_tokens(config)
        candidates = [self._named["eos_token"]] if "eos_token" in self._named else _USUAL_END_TOKENS
        eos = _first_known(self.backend, candidates)
        if eos is None:
            raise UserError(
                f"{source} has no {' or '.join(candidates)}. Set eos_token in a tokenizer_config.json beside it."
            )
        self.eos_id = cast(int, self.backend.token_to_id(eos))
        self._config["eos_token"] = self._named["eos_token"] = eos
        pad_id = self.backend.token_to_id(self._named.get("pad_token", eos))
        self.pad_id: int = self.eos_id if pad_id is None else pad_id

        self._config.pop("chat_template", None)
        self.templates = templates
        self._compiled: dict[str, ChatTemplate] = {}

    def with_templates(self, templates: Templates) -> "Tokenizer":
        result = copy.copy(self)
        result.templates, result._compiled = templates, {}
        return result

    @property
    def template(self) -> ChatTemplate | None:
        return self.template_for(has_tools=False)

    def template_for(self, has_tools: bool) -> ChatTemplate | None:
        """The template that transformers would choose."""
        if not self.templates:
            return None
        name = TOOL_USE if has_tools and TOOL_USE in self.templates else DEFAULT
        if name not in self.templates:
            raise UserError(
                f"The tokenizer has no default chat template. Set data.chat_template to {' or '.join(self.templates)}."
            )
        if name not in self._compiled:
            self._compiled[name] = ChatTemplate(self.templates[name], self._named, self._special_texts())
        return self._compiled[name]

    @property
    def template_variables(self) -> set[str]:
        """The variables that its templates read, and that a user may set."""
        templates = [self.template_for(has_tools) for has_tools in (False, True)]
        return {name for template in templates if template for name in template.variables}

    def template_advice(self) -> str:
        """How to give it a chat template."""
        missing = [token for token in CHATML_TOKENS if self.backend.token_to_id(token) is None]
        added = f" with data.add_tokens='{','.join(missing)}'" if missing else ""
        return f"Set data.chat_template=chatml{added}, or to the Hub id of this model's chat version."

    @functools.cached_property
    def special_pattern(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self._special_texts())))

    def _special_texts(self) -> list[str]:
        special = [token.content for token in self.backend.get_added_tokens_decoder().values() if token.special]
        return [*special, self._named["eos_token"]]

    def end_of_text_ids(self) -> list[int]:
        """The tokens that may end a document, the likeliest first: a chat model's own EOS may only end a turn."""
        return [token for token in map(self.backend.token_to_id, _USUAL_END_TOKENS) if token is not None] + [
            self.eos_id
        ]

    def tokens_over(self, text: str, ids: np.ndarray, spans: Sequence[Span]) -> list[Span]:
        """For each span of characters in `text`, the span of its `ids` that touch it."""
        # Asking the tokenizer for offsets makes it much slower. A byte-level one's follow from the tokens' sizes,
        # unless it has changed the text first.
        normalizer, sizes = self._normalizer, self._token_bytes
        if sizes is not None and (text.isascii() or normalizer is None or normalizer.normalize_str(text) == text):
            stops = sizes.take(ids).cumsum().data
            if len(stops) and stops[-1] == len(text.encode()):
                edges = spans if text.isascii() else [tuple(len(text[:at].encode()) for at in span) for span in spans]
                return [(bisect.bisect_right(stops, a), bisect.bisect_left(stops, b) + 1) for a, b in edges if b > a]
        offsets = self.backend.encode(text).offsets
        starts, ends = [start for start, _ in offsets], [end for _, end in offsets]
        return [(bisect.bisect_right(ends, a), bisect.bisect_left(starts, b)) for a, b in spans]

    @functools.cached_property
    def _token_bytes(self) -> np.ndarray | None:
        if not isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
            return None
        sizes = np.zeros(self.size, np.int64)
        vocabulary = self.backend.get_vocab(with_added_tokens=False)
        sizes[list(vocabulary.values())] = list(map(len, vocabulary))  # a character there stands for a byte
        for number, token in self.backend.get_added_tokens_decoder().items():
            sizes[number] = len(token.content.encode())
        return sizes

    def encode(self, text: str) -> list[int]:
        return self.backend.encode(text).ids

    def encode_up_to(self, text: str, most: int) -> list[int] | None:
        """The ids, or None if there are more than `most`. A text that has far more is not read to its end."""
        if len(text) > MOST_AT_ONCE:
            return None
        counts = (len(self.encode(text[at - _STRETCH : at])) for at in range(_STRETCH, len(text), _STRETCH))
        if any(count > 2 * most for count in itertools.accumulate(counts)):  # twice, since each cut may add tokens
            return None
        ids = self.encode(text)
        return ids if len(ids) <= most else None

    def decode(self, ids: list[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def with_tokens(self, tokens: Sequence[str]) -> "Tokenizer":
        backend = tokenizers.Tokenizer.from_str(self._definition)
        backend.add_special_tokens(list(tokens))
        result = Tokenizer(backend.to_str(), self._config, "data.add_tokens", self.templates)
        numbered = ((result.encode(token)[0], token) for token in tokens)
        result.new_tokens = {number: self.encode(token) for number, token in numbered if number >= self.size}
        return result

    def encode_prompt(
        self, prompt: str, *, chat: bool, system: str | None = None, most: int = sys.maxsize
    ) -> list[int] | None:
        """The ids, or None if over `most`. With `chat` and a template, of a user's turn that awaits its reply."""
        if not chat or self.template is None:
            ids = self.encode_up_to(prompt, most - len(self.start_ids))
            return None if ids is None else [*self.start_ids, *ids]
        opening = [] if system is None else [{"role": "system", "content": system}]
        conversation = Conversation([*opening, {"role": "user", "content": prompt}])
        return self.encode_up_to(self.template.render(conversation, add_generation_prompt=True), most)

    def decode_as_they_come(self, ids: Iterable[int]) -> Iterator[str]:
        """Streams the text, holding back the bytes of a character until it is whole."""
        stream = tokenizers.decoders.DecodeStream(skip_special_tokens=False)
        return filter(None, (stream.step(self.backend, token) for token in ids))

    def fingerprint(self) -> str:
        return digest(hashlib.sha256(self._definition.encode()).hexdigest(), self._named, self.templates)

    def end_of_turn_ids(self) -> list[int]:
        """The special tokens that end an assistant's turn, if the templates have any."""
        templates = [self.template_for(has_tools) for has_tools in (False, True)]
        last = [self.encode(end)[-1] for template in templates if template for end in template.turn_ends]
        return [token for token in dict.fromkeys(last) if token in self.backend.get_added_tokens_decoder()]

    def save(self, folder: Path, model_type: str | None = None) -> None:
        """`model_type` is that of the `config.json` that goes beside it."""
        (folder / "tokenizer.json").write_text(self._definition, encoding="utf-8")
        added = self.backend.get_added_tokens_decoder()
        config = _portable_config(self._definition, self._config, added, bool(self.start_ids), model_type)
        write_json(folder / _CONFIG_FILE, config | write_templates(folder, self.templates))

    def difference_from(self, other: "Tokenizer") -> str | None:
        """The first thing that `other` does in another way, on a sample with every added and named token."""
        added = [token.content for one in (self, other) for token in one.backend.get_added_tokens_decoder().values()]
        tokens = dict.fromkeys([*added, *self._named.values()])
        for text in (*_SAMPLE_TEXTS, *(f"a {token} b{token}" for token in tokens)):
            if self.encode(text) != other.encode(text):
                return f"the ids of {text!r}"
        if (self.start_ids, self.eos_id) != (other.start_ids, other.eos_id):
            return "the tokens around a text"
        if self.templates != other.templates:
            return "the chat template"
        for name in sorted(self._named.keys() | other._named.keys()):
            is_read = any(name in source for source in self.templates.values())
            if is_read and self._named.get(name) != other._named.get(name):
                return f"the chat template's {name}"
        return None


def load_tokenizer(
    path: Path, chat_template: str | None = None, *, rows: int | None = None, format_1: bool = False
) -> Tokenizer:
    """From a `tokenizer.json` or its folder. `chat_template` is the config key of that name.

    `rows` is the size of the model's vocabulary. `format_1` reads it as did the jtrain that wrote that format.
    """
    file = path / "tokenizer.json" if path.is_dir() else path
    if not file.is_file():
        raise UserError(f"There is no tokenizer at {file}. Set data.tokenizer to the model's tokenizer.json.")
    definition, templates = read_text(file), chosen_templates(chat_template, stored_templates(file.parent))
    backend = _parse_tokenizer(definition, str(file))
    changed, config = (False, _read_format_1_config(file.parent)) if format_1 else _apply_config(backend, file, rows)
    return Tokenizer(backend.to_str() if changed else definition, config, str(file), templates, backend)


def byte_tokenizer(chat_template: str | None = None) -> Tokenizer:
    """A token for each byte and ChatML's three, so that a model can be trained with nothing downloaded."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    config = {"eos_token": "<|endoftext|>", "pad_token": "<|endoftext|>"}
    return Tokenizer(backend.to_str(), config, "the byte tokenizer", chosen_templates(chat_template, {DEFAULT: CHATML}))


def is_format_1(folder: Path) -> bool:
    """Whether a folder that jtrain wrote has its tokenizer in format 1."""
    return _FORMAT_FIELD not in _read_if_there(folder / _CONFIG_FILE)


def _parse_tokenizer(definition: str, source: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{source} is not a tokenizer: {first_line(error)}. Download or copy it again.") from None


def _first_known(backend: tokenizers.Tokenizer, texts: Iterable[str]) -> str | None:
    return next((text for text in texts if backend.token_to_id(text) is not None), None)


def _text(token: Any) -> str | None:
    """A token is stored as its text, or as an object with its flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None


def _named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The tokens that a chat template sees as variables, such as `eos_token` or a model's own `image_token`."""
    fields = {name: config.get(name) for name in (*_STANDARD_NAMES, *config) if name.endswith("_token")}
    if isinstance(config.get("extra_special_tokens"), dict):
        fields |= config["extra_special_tokens"]
    texts = {name: _text(token) for name, token in fields.items()}
    return {name: text for name, text in texts.items() if text}


def _listed_tokens(config: Mapping[str, Any]) -> list[str]:
    texts = [_text(token) for name in _LISTS if isinstance(config.get(name), list) for token in config[name]]
    return [text for text in dict.fromkeys(texts) if text]


def _read_config(folder: Path) -> dict[str, Any]:
    """`tokenizer_config.json`, with what older layouts keep in `special_tokens_map.json`."""
    config, tokens = _read_if_there(folder / _CONFIG_FILE), _read_if_there(folder / "special_tokens_map.json")
    if "added_tokens_decoder" in config:  # transformers then ignores the map, but training needs an end token
        return {name: token for name, token in tokens.items() if name == "eos_token"} | config
    listed = list(dict.fromkeys([*_listed_tokens(config), *_listed_tokens(tokens)]))
    return config | tokens | {"additional_special_tokens": listed}


def _read_format_1_config(folder: Path) -> dict[str, Any]:
    """The config without the named tokens that the run's templates did not see."""
    config = _read_if_there(folder / _CONFIG_FILE)
    unseen = {*_named_tokens(config), "extra_special_tokens"} - set(_FORMAT_1_NAMES)
    return {name: value for name, value in config.items() if name not in unseen}


def _read_if_there(file: Path) -> dict[str, Any]:
    return read_json_object(file) if file.is_file() else {}


def _class_name(config: Mapping[str, Any]) -> str:
    return str(config.get("tokenizer_class")).removesuffix("Fast")


def _apply_config(backend: tokenizers.Tokenizer, file: Path, rows: int | None) -> tuple[bool, dict[str, Any]]:
    """Gives `backend` the tokens and options of the files beside its `file`, but no token without a row in the model.

    Returns whether that changed it, and the config with its class's defaults.
    """
    config = _read_config(file.parent)
    defaults = _CLASS_DEFAULTS.get(_class_name(config), {})
    config = {name: text for name, text in defaults.items() if backend.token_to_id(text) is not None} | config
    if not _text(config.get("eos_token")):
        config["eos_token"] = _first_known(backend, _USUAL_END_TOKENS)

    changed = _set_prefix_space(backend, config)
    size, no_room = backend.get_vocab_size(), []
    for token in _tokens_to_add(backend, config, file.parent):
        is_new = backend.token_to_id(token.content) is None
        if is_new and rows is not None and size >= rows:
            no_room.append(token.content)
            continue
        backend.add_tokens([token])
        size, changed = size + int(is_new), True
    if no_room:
        messages.warn(
            f"{file.parent} names tokens that neither its tokenizer.json nor the model has: {', '.join(no_room[:5])}. "
            "Each stays plain text, unless data.add_tokens lists it."
        )
    _warn_of_options_not_followed(backend, config, file)
    return changed, config


def _set_prefix_space(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> bool:
    """Follows `add_prefix_space` for the classes where both versions do, and returns whether it had to."""
    splitter, wanted = backend.pre_tokenizer, config.get("add_prefix_space")
    if _class_name(config) not in ("GPT2Tokenizer", "Qwen2Tokenizer") or not isinstance(wanted, bool):
        return False
    if not isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel) or splitter.add_prefix_space == wanted:
        return False
    splitter.add_prefix_space = wanted
    return True


def _tokens_to_add(backend: tokenizers.Tokenizer, config: Mapping[str, Any], folder: Path) -> list[Any]:
    """Tokens that `tokenizer.json` lacks or has with other flags, in the order that gives them transformers' ids."""
    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    special = list(dict.fromkeys([*_named_tokens(config).values(), *_listed_tokens(config)]))
    has_decoder = "added_tokens_decoder" in config
    try:
        if has_decoder:
            numbered = {int(number): entry for number, entry in (config["added_tokens_decoder"] or {}).items()}
        else:
            older = _read_if_there(folder / "added_tokens.json")
            numbered = {
                int(number): {"content": text, "special": text in special}
                for text, number in older.items()
                if text not in present
            }
        tokens = {entry["content"]: _token(entry) for _, entry in sorted(numbered.items())}
        with_flags = {_text(value): value for value in config.values() if isinstance(value, dict)}
        for text in special:
            if text not in present and text not in tokens:
                tokens[text] = _token(with_flags.get(text, {"content": text}) | {"special": True})
    except (AttributeError, KeyError, TypeError, ValueError):
        where = f"added_tokens_decoder in {folder / _CONFIG_FILE}" if has_decoder else folder / "added_tokens.json"
        raise UserError(f"{where} is not a table of tokens and their ids. Download or copy it again.") from None
    return [token for text, token in tokens.items() if text not in present or _entry(present[text]) != _entry(token)]


def _token(entry: Mapping[str, Any]) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(entry["content"], **{name: entry[name] for name in _FLAGS if name in entry})


def _entry(token: tokenizers.AddedToken) -> dict[str, Any]:
    return {name: getattr(token, name) for name in ("content", *_FLAGS)}


def _start_ids(backend: tokenizers.Tokenizer) -> list[int]:
    """What its post-processor puts before a text."""
    probe = backend.encode("a")
    return probe.ids[: probe.special_tokens_mask.index(0)] if 0 in probe.special_tokens_mask else []


def _warn_of_options_not_followed(backend: tokenizers.Tokenizer, config: Mapping[str, Any], file: Path) -> None:
    if config.get("split_special_tokens"):
        messages.warn(f"{file.parent} sets split_special_tokens. Training and its exports keep special tokens whole.")
    if _class_name(config) == "LlamaTokenizer" and "add_bos_token" in config:
        backend.no_padding()
        adds_bos = bool(_start_ids(backend))
        if bool(config["add_bos_token"]) != adds_bos:
            messages.note(
                f"{file} starts plain text {'with' if adds_bos else 'without'} a BOS, against add_bos_token in its "
                "config. Training and its exports follow the file, as transformers 5 does."
            )


def _portable_config(
    definition: str, config: Mapping[str, Any], added: Mapping[int, Any], adds_bos: bool, model_type: str | None
) -> dict[str, Any]:
    """A `tokenizer_config.json` under which transformers 4 and 5 use `definition` as it is. `added` are its tokens."""
    parts, texts, all_named = json.loads(definition), {token.content for token in added.values()}, _named_tokens(config)
    # transformers would add any other that is named.
    named = {name: text for name, text in all_named.items() if text in texts or name == "eos_token"}
    written = {name: value for name, value in config.items() if name not in (*_NOT_COPIED, *_LISTS, *all_named)}
    written |= {
        _FORMAT_FIELD: 2,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],  # version 4 adds token_type_ids, which generate refuses
        "add_bos_token": adds_bos,
        "add_prefix_space": bool((parts.get("pre_tokenizer") or {}).get("add_prefix_space")),
        "added_tokens_decoder": {str(number): _entry(token) for number, token in sorted(added.items())},
        "additional_special_tokens": [text for text in _listed_tokens(config) if text in texts],
        **dict.fromkeys(_FORMAT_1_NAMES),  # an absent one would get the default of Qwen's class
        **named,
    }
    own = {name: text for name, text in named.items() if name not in _STANDARD_NAMES}
    if own:
        written["extra_special_tokens"] = own  # a list here, as version 5 writes it, does not load in version 4
    if model_type == "qwen2" and not _is_qwens_pipeline(parts):
        # Beside a qwen2 config, version 5 takes only the vocabulary and the merges from the file, whatever the class.
        # This field makes it take the whole file. It lets no code run: only the caller's argument can do that.
        written["trust_remote_code"] = True
    return written


def _is_qwens_pipeline(parts: Mapping[str, Any]) -> bool:
    model, steps = parts["model"], (parts.get("pre_tokenizer") or {}).get("pretokenizers")
    options = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
    if model.get("type") != "BPE" or any(model.get(name) for name in (*options, "ignore_merges")):
        return False
    if parts.get("normalizer") != {"type": "NFC"} or (parts.get("decoder") or {}).get("type") != "ByteLevel":
        return False
    match steps:
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return pattern == _QWEN_PATTERN
    return False
