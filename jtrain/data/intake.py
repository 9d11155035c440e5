"""From files to texts with their targets, keeping count of all that is left out."""

import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jtrain.data.conversations import Conversation
from jtrain.data.encoding import Document, Kind, Rendered, pieces_of
from jtrain.data.examples import Columns, Completion, Example, Text, Tokens, recognise
from jtrain.data.record import MOST_CHARACTERS, Fields, PlainText, Record, too_long
from jtrain.data.tokenizer import Tokenizer
from jtrain.errors import UserError

Transform = Callable[[Fields], Fields | list[Fields] | None]

NO_TARGET_REASON = "empty, or with no reply"

_MOST_NAMES = 100
_LONG_TEXT = 1 << 17


@dataclass
class Tallies:
    formats: Counter[str] = field(default_factory=Counter)
    forms: Counter[str] = field(default_factory=Counter)
    unused_columns: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    first_bad_record: str | None = None
    quoting_special_tokens: int = 0
    empty_prompts: int = 0


@dataclass
class Intake:
    columns: Columns
    tokenizer: Tokenizer
    vocab_size: int
    skip_bad_records: bool = False
    transform: Transform | None = None
    tallies: Tallies = field(default_factory=Tallies)

    def items(self, records: Iterable[Record]) -> Iterator[Rendered | Document]:
        for place, content in records:
            if isinstance(content, PlainText):
                if not self.transform:
                    yield from self._plain_text(place, content)
                    continue
                content = {"text": _whole_text(place, content)}
            for fields in self._transformed(place, content):
                try:
                    yield from self._render(fields)
                except (UserError, UnicodeEncodeError, RecursionError, OverflowError) as error:
                    self._refuse(place, error)

    def _refuse(self, place: str, error: Exception) -> None:
        cause = {
            UnicodeEncodeError: "the text has half of a surrogate pair, as from a cut emoji. Mend it.",
            RecursionError: "the record is nested too deeply. Mend or remove it.",
        }.get(type(error), str(error))
        if not self.skip_bad_records:
            raise UserError(f"{place}: {cause} To leave out such records, set data.skip_bad_records=true.") from None
        self.tallies.dropped["bad"] += 1
        self.tallies.first_bad_record = self.tallies.first_bad_record or f"{place}: {cause}"

    def _transformed(self, place: str, content: Fields | UserError) -> list[Fields]:
        if isinstance(content, UserError):
            self._refuse(place, content)
            return []
        if not self.transform:
            return [content]
        try:
            result = self.transform(content)
        except Exception as error:
            error.add_note(f"The transform was given the record at {place}.")
            raise
        results = [] if result is None else result if isinstance(result, list) else [result]
        if not all(isinstance(item, dict) for item in results):
            raise UserError(
                f"{place}: the transform returned {str(result)[:60]}. Return a dict, a list of them, or None."
            )
        self.tallies.dropped.update(["dropped by the transform"] * (not results))
        return results

    def _plain_text(self, place: str, content: PlainText) -> Iterator[Rendered]:
        if self.columns.output or self.columns.input not in (None, "text"):
            raise UserError(f"{place} is plain text, which has no field {self.columns.input}. Unset data.input_column.")
        self.tallies.forms["text"] += 1
        return pieces_of(content.stretches, self.tokenizer, place)

    def _render(self, fields: Fields) -> Iterable[Rendered | Document]:
        tallies, (form, example, unused) = self.tallies, recognise(fields, self.columns)
        if unused and len(tallies.unused_columns) < _MOST_NAMES:
            for name in unused:
                tallies.unused_columns[name] += 1
        if example is None:
            tallies.dropped[NO_TARGET_REASON] += 1
            return ()
        if isinstance(example, Text) and len(text := example.text) > _LONG_TEXT:
            text.encode()  # finds a lone surrogate before the first piece is given out
            stretches = (text[at : at + _LONG_TEXT] for at in range(0, len(text), _LONG_TEXT))
            items: Iterable = pieces_of(stretches, self.tokenizer, "the text")
        else:
            items = [self._pretokenised(example) if isinstance(example, Tokens) else self._as_text(example)]
        tallies.forms[form] += 1
        return items

    def _pretokenised(self, example: Tokens) -> Document:
        if len(outside := example.ids[(example.ids < 0) | (example.ids >= self.vocab_size)]):
            raise UserError(
                f"input_ids has {outside[0]}, outside the vocabulary of {self.vocab_size}. Use this model's tokenizer."
            )
        ids = example.ids.astype(np.uint32)
        return Document(ids, example.is_target.tobytes(), Kind.DOCUMENT, zlib.crc32(ids.data))

    def _as_text(self, example: Example) -> Rendered:
        template = self.tokenizer.template
        if isinstance(example, Text):
            return Rendered(example.text, None, Kind.DOCUMENT, _key([example.text]))
        if isinstance(example, Completion):
            if template is None and not example.system:
                text, key = example.prompt + example.reply, _key(example[:2])
                return Rendered(text, [(len(example.prompt), len(text))], Kind.COMPLETION, key)
            turns = [{"role": "user", "content": example.prompt}, {"role": "assistant", "content": example.reply}]
            example = Conversation([{"role": "system", "content": example.system}, *turns] if example.system else turns)
        assert isinstance(example, Conversation)
        if template is None:
            raise UserError("messages need a chat template, and there is none. Set data.chat_template to a Jinja file.")
        text, replies = template.render_with_replies(example) if example.messages else ("", [])
        text.encode()
        said = [message["content"] for message in example.messages if message["role"] != "assistant"]
        self.tallies.quoting_special_tokens += any(map(self.tokenizer.special_pattern.search, said))
        self.tallies.empty_prompts += "" in said
        return Rendered(text, replies, Kind.CONVERSATION, _key([message["content"] for message in example.messages]))


def _key(texts: Iterable[Any]) -> int:
    """Of the words alone, so that a record stays on its side of `data.val_fraction` under any tokenizer."""
    return zlib.crc32("".join(texts).encode())


def _whole_text(place: str, content: PlainText) -> str:
    stretches, size = [], 0
    for stretch in content.stretches:
        stretches.append(stretch)
        if (size := size + len(stretch)) > MOST_CHARACTERS:
            raise too_long(place)
    return "".join(stretches)
