"""From records to token ids and their targets, keeping count of all that is left out."""

import array
import datetime
import itertools
import os
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from jtrain.data.chat_replies import has_text
from jtrain.data.chat_sandbox import TemplateLimitError
from jtrain.data.chat_template import Span
from jtrain.data.chat_turns import ChatOptions, ChatRenderer, candidate_turns, is_dated
from jtrain.data.conversations import Conversation
from jtrain.data.documents import Document, Kind, RecordCounts
from jtrain.data.pairs import joined, recognise_pair
from jtrain.data.readers import MOST_CHARACTERS, Fields, PlainText, Record, too_long
from jtrain.data.record_forms import (
    FLAGGED_REASON,
    NO_TARGET_REASON,
    Columns,
    Completion,
    Continuation,
    Example,
    LeftOut,
    Text,
    Tokens,
    recognise,
)
from jtrain.data.tokenizer import MOST_AT_ONCE, Tokenizer
from jtrain.errors import UserError

_BATCH_CHARACTERS = (1 << 17) * min(os.cpu_count() or 1, 16)  # the tokenizer spreads a batch over all cores
_PIECE_CHARACTERS = 1 << 15
_FORCED_PIECE_CHARACTERS = 1 << 19
_SEAM = re.compile(r"(?<=\w)(?= \w)|(?<=\n)(?=\S)|(?<=\w)(?=[^\w\s])")
_SEAM_CONTEXT = 256
_MOST_NAMES = 100
_MOST_TURNS = 1000  # each has a generation prompt, so the work grows with their square
_LONG_TEXT = 1 << 17
_TOO_LONG_REASON = f"longer than the limit of {MOST_AT_ONCE:,} characters for one example"

SKIPPING_ADVICE = "To leave out such records, set data.skip_bad_records=true."
RECORD_FAULTS = (UserError, UnicodeEncodeError, RecursionError, OverflowError)

Transform = Callable[[Fields], Fields | list[Fields] | None]


class Rendered(NamedTuple):
    text: str
    targets: list[Span] | None
    """Spans of characters, or None for the whole text."""
    kind: Kind
    key: int
    """A hash of the record."""
    is_first: bool = True
    is_last: bool = True
    """A long document comes in pieces."""


@dataclass
class Preprocessor:
    """Renders records as texts with their targets, for `encode`. Records of token ids pass through."""

    columns: Columns
    tokenizer: Tokenizer
    vocab_size: int
    skip_bad_records: bool = False
    transform: Transform | None = None
    chat: ChatOptions = field(default_factory=ChatOptions)
    max_records: int | None = None
    tallies: RecordCounts = field(default_factory=RecordCounts)

    def __post_init__(self) -> None:
        self._chats = ChatRenderer(self.tokenizer, self.chat)
        self.reads_pairs = self.columns.expected == "pairs"

    def fingerprint(self) -> list[Any]:
        """All that decides the tokens, besides the files and the transform."""
        date = str(self.chat.date or datetime.date.today()) if is_dated(self.tokenizer) else None
        chat = self.chat._replace(date=None), date
        records = self.columns.input, self.columns.output, self.skip_bad_records, self.max_records, MOST_AT_ONCE
        return [records, chat, self.vocab_size, self.tokenizer.fingerprint(), self.reads_pairs]

    def documents(self, records: Iterable[Record]) -> Iterator[Document]:
        documents = encode(self.items(records), self.tokenizer)
        return joined(documents, self.tallies) if self.reads_pairs else documents

    def items(self, records: Iterable[Record]) -> Iterator[Rendered | Document]:
        for items in itertools.islice(filter(None, self._items_by_record(records)), self.max_records):
            yield from items

    def _items_by_record(self, records: Iterable[Record]) -> Iterator[Iterable[Rendered | Document]]:
        for place, content in records:
            if isinstance(content, PlainText):
                if not self.transform:
                    yield self._plain_text(place, content)
                    continue
                content = {"text": _whole_text(place, content)}
            for fields in self._transformed(place, content):
                try:
                    yield self._render(fields)
                except TemplateLimitError as error:
                    raise UserError(f"{place}: {error}") from None
                except RECORD_FAULTS as error:
                    self._refuse(place, error)

    def _refuse(self, place: str, error: Exception) -> None:
        cause = describe_fault(error)
        if not self.skip_bad_records:
            raise UserError(f"{place}: {cause} {SKIPPING_ADVICE}") from None
        self.tallies.dropped["bad"] += 1
        self.tallies.first_bad_record = self.tallies.first_bad_record or f"{place}: {cause}"

    def _transformed(self, place: str, content: Fields | UserError) -> list[Fields]:
        if isinstance(content, UserError):
            self._refuse(place, content)
            return []
        if not self.transform:
            return [content]
        results = transformed(self.transform, place, content)
        if not results:
            self.tallies.dropped["dropped by the transform"] += 1
        return results

    def _plain_text(self, place: str, content: PlainText) -> Iterator[Rendered]:
        if self.reads_pairs and any(map(str.strip, content.stretches)):
            raise UserError(f"{place} is plain text, with no preference pairs. Such data suits objective.name=sft.")
        if self.columns.output or self.columns.input not in (None, "text"):
            raise UserError(f"{place} is plain text, which has no field {self.columns.input}. Unset data.input_column.")
        self.tallies.forms["text"] += 1
        return pieces_of(content.stretches, self.tokenizer)

    def _render(self, fields: Fields) -> Iterable[Rendered | Document]:
        items: Iterable[Rendered | Document]
        if self.reads_pairs:
            form, examples, unused = recognise_pair(fields, self.columns)
            items = self._pair(examples, unused)
        else:
            form, example, unused = recognise(fields, self.columns)
            items = self._example(example, unused)
        if items:
            self.tallies.forms[form] += 1
        if unused and len(self.tallies.unused_columns) < _MOST_NAMES:
            self.tallies.unused_columns.update(dict.fromkeys(unused, 1))
        return items

    def _example(self, example: Example, unused: list[str]) -> Iterable[Rendered | Document]:
        if isinstance(example, Completion) and self.tokenizer.templates and not isinstance(example, Continuation):
            example = example.as_conversation()
        if isinstance(example, LeftOut):
            self.tallies.dropped[example.reason] += 1
            return ()
        if isinstance(example, Conversation):
            return self._conversation(example, unused)
        if isinstance(example, Completion):
            text = example.prompt + example.reply
            targets = None if self.chat.train_on == "all" else [(len(example.prompt), len(text))]
            return self._short_enough([Rendered(text, targets, Kind.COMPLETION, record_key(example))])
        return self._text(example) if isinstance(example, Text) else [self._pretokenised(example)]

    def _pair(self, examples: Iterable[Example], unused: list[str]) -> list[Rendered | Document]:
        """One item for each side, or none at all."""
        sides: list[Rendered | Document] = []
        for example in examples:
            items = list(self._example(example, unused))
            if not items:
                return []
            if len(items) > 1:
                raise UserError(
                    "this chat template cannot write a reply's several turns as one text. Set data.train_on=last."
                )
            sides += items
        return sides

    def _text(self, example: Text) -> Iterable[Rendered]:
        text = example.text
        if len(text) <= _LONG_TEXT:
            return [Rendered(text, None, Kind.DOCUMENT, record_key(example))]
        text.encode()  # finds a lone surrogate before the first piece is given out
        stretches = (text[at : at + _LONG_TEXT] for at in range(0, len(text), _LONG_TEXT))
        return pieces_of(stretches, self.tokenizer)

    def _pretokenised(self, example: Tokens) -> Document:
        outside = example.ids[(example.ids < 0) | (example.ids >= self.vocab_size)]
        if len(outside):
            raise UserError(
                f"input_ids has {outside[0]}, outside the vocabulary of {self.vocab_size}. Use this model's tokenizer."
            )
        ids = example.ids.astype(np.uint32)
        return Document(ids, example.is_target.tobytes(), Kind.DOCUMENT, record_key(example))

    def _conversation(self, conversation: Conversation, unused: list[str]) -> list[Rendered]:
        """The conversation's examples. Adds to `unused` the keys that the template does not read."""
        tallies, chats = self.tallies, self._chats
        contents = [message["content"] for message in conversation.messages]
        key = record_key(conversation)
        conversation = conversation.with_system(self.chat.system)
        candidates = candidate_turns(conversation, self.chat.train_on)
        flagged = conversation.flagged.intersection(candidates)
        turns = [index for index in candidates if index not in flagged and has_text(conversation.messages[index])]
        if not turns:
            tallies.dropped[FLAGGED_REASON if flagged else NO_TARGET_REASON] += 1
            return []
        if len(turns) > _MOST_TURNS and not self.chat.split_above:
            tallies.dropped[f"conversations of over {_MOST_TURNS:,} replies, which need data.overlong=split"] += 1
            return []
        if sum(map(len, contents)) > MOST_AT_ONCE and not self.chat.split_above and _is_too_long(conversation, turns):
            tallies.dropped[_TOO_LONG_REASON] += 1
            return []
        examples = chats.examples(conversation, turns)
        for example in examples:
            example.text.encode()  # finds a lone surrogate
        unused += chats.unused_keys(conversation)
        said = [message["content"] for message in conversation.messages if message["role"] != "assistant"]
        tallies.quoting_special_tokens += any(map(self.tokenizer.special_pattern.search, said))
        tallies.empty_prompts += "" in said
        tallies.empty_replies += len(candidates) - len(flagged) - len(turns)
        tallies.starting_inside_token += any(map(chats.starts_inside_token, examples))
        tallies.several_examples += len(examples) > 1
        return self._short_enough([Rendered(each.text, each.targets, Kind.CONVERSATION, key) for each in examples])

    def _short_enough(self, items: list[Rendered]) -> list[Rendered]:
        """Drops the texts that fit no sequence and would take gigabytes to tokenise."""
        kept = []
        for item in items:
            if len(item.text) > MOST_AT_ONCE and item.targets:  # what follows the last target changes no loss
                item = item._replace(text=item.text[: max(stop for _, stop in item.targets)])
            if len(item.text) > MOST_AT_ONCE:
                self.tallies.dropped[_TOO_LONG_REASON] += 1
            else:
                kept.append(item)
        return kept


def transformed(transform: Transform, place: str, fields: Fields) -> list[Fields]:
    try:
        result = transform(fields)
    except Exception as error:
        error.add_note(f"The transform was given the record at {place}.")
        raise
    if result is None:
        return []
    results = result if isinstance(result, list) else [result]
    if not all(isinstance(item, dict) for item in results):
        raise UserError(f"{place}: the transform returned {str(result)[:60]}. Return a dict, a list of them, or None.")
    return results


def describe_fault(error: Exception) -> str:
    """Why a record is bad, from one of `RECORD_FAULTS`."""
    return {
        UnicodeEncodeError: "the text has half of a surrogate pair, as from a cut emoji. Mend it.",
        RecursionError: "the record is nested too deeply. Mend or remove it.",
    }.get(type(error), str(error))


def _is_too_long(conversation: Conversation, turns: list[int]) -> bool:
    """Judges without rendering each turn. Earlier reasoning does not count, for a template may leave it out."""
    messages = conversation.messages[: turns[-1] + 1]
    return sum(len(message["content"].rpartition("</think>")[2]) for message in messages) > MOST_AT_ONCE


def record_key(example: Text | Tokens | Completion | Conversation) -> int:
    """A hash of the text alone, so that a record stays on its side of `data.val_fraction` under any tokenizer."""
    if isinstance(example, Tokens):
        return zlib.crc32(example.ids.astype(np.uint32).data)
    texts = [message["content"] for message in example.messages] if isinstance(example, Conversation) else example
    return zlib.crc32("".join(texts).encode())


def _whole_text(place: str, content: PlainText) -> str:
    stretches, size = [], 0
    for stretch in content.stretches:
        stretches.append(stretch)
        size += len(stretch)
        if size > MOST_CHARACTERS:
            raise too_long(place)
    return "".join(stretches)


def pieces_of(stretches: Iterable[str], tokenizer: Tokenizer) -> Iterator[Rendered]:
    """Cuts a long text where that changes no token, so that it need not be whole in memory and can use all cores.

    One with no such place in `MOST_AT_ONCE` characters is cut anywhere, which may split a token.
    """
    held, key, is_first, most = "", 0, True, MOST_AT_ONCE
    for stretch in stretches:
        held, key = held + stretch, zlib.crc32(stretch.encode(), key)
        seam = _find_seam(held, tokenizer) if len(held) > _PIECE_CHARACTERS else None
        if seam:
            yield Rendered(held[:seam], None, Kind.DOCUMENT, key, is_first, is_last=False)
            held, is_first = held[seam:], False
        while len(held) > most:
            most = _FORCED_PIECE_CHARACTERS
            yield Rendered(held[:most], None, Kind.DOCUMENT, key, is_first, is_last=False)
            held, is_first = held[most:], False
    yield Rendered(held, None, Kind.DOCUMENT, key, is_first)


def _find_seam(text: str, tokenizer: Tokenizer) -> int | None:
    for match in itertools.islice(_SEAM.finditer(text, len(text) - 16 * _SEAM_CONTEXT, len(text) - _SEAM_CONTEXT), 8):
        at = match.start()
        before, after = text[at - _SEAM_CONTEXT : at], text[at : at + _SEAM_CONTEXT]
        if tokenizer.encode(before) + tokenizer.encode(after) == tokenizer.encode(before + after):
            return at
    return None


def encode(items: Iterable[Rendered | Document], tokenizer: Tokenizer) -> Iterator[Document]:
    """Tokenises the texts, one batch in a thread while the next is being read."""
    with ThreadPoolExecutor(1, "tokenizer") as pool:
        waiting: deque[tuple[list, Future]] = deque()
        for batch in _batches(items):
            texts = [item.text for item in batch if isinstance(item, Rendered)]
            waiting.append((batch, pool.submit(tokenizer.backend.encode_batch_fast, texts)))
            if len(waiting) > 2:
                yield from _documents(*waiting.popleft(), tokenizer)
        while waiting:
            yield from _documents(*waiting.popleft(), tokenizer)


def _batches(items: Iterable[Rendered | Document]) -> Iterator[list[Rendered | Document]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        size += 64 + len(item[0])
        if size > _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _documents(batch: list[Rendered | Document], encoded: Future, tokenizer: Tokenizer) -> Iterator[Document]:
    """Each text was tokenised whole: its parts, tokenised apart, would give other ids at the seams."""
    encodings, eos = iter(encoded.result()), tokenizer.decode([tokenizer.eos_id])
    for item in batch:
        if isinstance(item, Document):
            yield item
            continue
        own = next(encodings).ids
        is_framed = item.kind != Kind.CONVERSATION and (own or not item.is_first)
        # A text that was saved with its BOS or EOS gets no second one.
        has_start = own[: len(tokenizer.start_ids)] == tokenizer.start_ids
        start = tokenizer.start_ids if is_framed and item.is_first and not has_start else []
        end = [tokenizer.eos_id] if is_framed and item.is_last and not item.text.rstrip().endswith(eos) else []
        ids = np.frombuffer(array.array("I", start + own + end), np.uint32)
        is_target = bytearray(len(start)) + bytes([item.targets is None]) * len(own) + b"\1" * len(end)
        if item.targets:
            for first, stop in tokenizer.tokens_over(item.text, ids[len(start) : len(start) + len(own)], item.targets):
                is_target[len(start) + first : len(start) + stop] = b"\1" * (stop - first)
        yield Document(ids, is_target, *item[2:])
