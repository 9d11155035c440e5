"""A tokenizer with its special tokens and chat template: text to ids and back."""

import bisect
import copy
import functools
import hashlib
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import tokenizers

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
from jtrain.data.tokenizer_config import (
    CONFIG_FILE,
    USUAL_END_TOKENS,
    apply_config,
    first_known,
    named_tokens,
    portable_config,
    read_format_1_config,
    start_ids,
)
from jtrain.errors import UserError, first_line
from jtrain.files import digest, read_text, write_json

MOST_AT_ONCE = 8 << 20
"""Characters that the tokenizer is given as one text. It needs some hundred bytes of memory for each."""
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
        self.start_ids = start_ids(self.backend)
        self.backend.post_processor = None
        self._normalizer = self.backend.normalizer

        self._named = named_tokens(config)
        candidates = [self._named["eos_token"]] if "eos_token" in self._named else USUAL_END_TOKENS
        eos = first_known(self.backend, candidates)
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
        return [token for token in map(self.backend.token_to_id, USUAL_END_TOKENS) if token is not None] + [self.eos_id]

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
        config = portable_config(self._definition, self._config, added, bool(self.start_ids), model_type)
        write_json(folder / CONFIG_FILE, config | write_templates(folder, self.templates))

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
    changed, config = (False, read_format_1_config(file.parent)) if format_1 else apply_config(backend, file, rows)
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


def _parse_tokenizer(definition: str, source: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(definition)
    except Exception as error:  # the library raises nothing narrower
        raise UserError(f"{source} is not a tokenizer: {first_line(error)}. Download or copy it again.") from None
