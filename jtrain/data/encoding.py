"""From records to tokens and their targets."""

import enum
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jtrain.data.chat import Span
from jtrain.data.examples import Columns, Completion, Conversation, Example, Text, Tokens, recognise
from jtrain.data.records import Record
from jtrain.data.tokenizer import Tokenizer
from jtrain.errors import UserError

_BATCH_CHARACTERS = 1 << 20  # the tokenizer spreads a batch over all cores


class Kind(enum.IntEnum):
    DOCUMENT = 0
    """May be split over rows."""
    COMPLETION = 1
    CONVERSATION = 2


class Document(NamedTuple):
    ids: np.ndarray
    is_target: np.ndarray
    kind: Kind


class _Rendered(NamedTuple):
    text: str
    targets: list[Span] | None
    """None: all of it."""
    kind: Kind


def encode_records(
    records: Iterable[Record], columns: Columns, tokenizer: Tokenizer, vocab_size: int
) -> Iterator[Document]:
    pending: list[_Rendered | Document] = []
    size = 0
    for place, fields in records:
        try:
            example = recognise(fields, columns)
            item = _pretokenised(example, vocab_size) if isinstance(example, Tokens) else _render(example, tokenizer)
            size += len(item.text.encode()) if isinstance(item, _Rendered) else len(item.ids)
        except UserError as error:
            raise UserError(f"{place}: {error}") from None
        except UnicodeEncodeError:
            raise UserError(f"{place}: the text has half of a surrogate pair, as from a cut emoji. Mend it.") from None
        except RecursionError:
            raise UserError(f"{place}: the record is nested too deeply. Mend or remove it.") from None
        pending.append(item)
        if size > _BATCH_CHARACTERS:
            yield from _tokenise(pending, tokenizer)
            pending, size = [], 0
    yield from _tokenise(pending, tokenizer)


def _pretokenised(example: Tokens, vocab_size: int) -> Document:
    outside = next((token for token in example.ids if not 0 <= token < vocab_size), None)
    if outside is not None:
        raise UserError(f"input_ids has {outside}, outside the vocabulary of {vocab_size}. Use this model's tokenizer.")
    return Document(np.array(example.ids, np.uint32), np.array(example.is_target, bool), Kind.DOCUMENT)


def _render(example: Example, tokenizer: Tokenizer) -> _Rendered:
    if isinstance(example, Text):
        return _Rendered(example.text, None, Kind.DOCUMENT)
    if isinstance(example, Completion):
        if tokenizer.template is None:
            text = example.prompt + example.reply
            return _Rendered(text, [(len(example.prompt), len(text))], Kind.COMPLETION)
        example = Conversation(
            [{"role": "user", "content": example.prompt}, {"role": "assistant", "content": example.reply}]
        )
    assert isinstance(example, Conversation)
    if not example.messages:
        return _Rendered("", [], Kind.CONVERSATION)
    if tokenizer.template is None:
        raise UserError("messages need a chat template, and there is none. Set data.chat_template to a Jinja file.")
    return _Rendered(*tokenizer.template.render_with_replies(example), Kind.CONVERSATION)


def _tokenise(items: list[_Rendered | Document], tokenizer: Tokenizer) -> Iterator[Document]:
    """Each text is tokenised whole: its parts, tokenised apart, would give other ids at the seams."""
    encodings = iter(tokenizer.backend.encode_batch([item.text for item in items if isinstance(item, _Rendered)]))
    for item in items:
        if isinstance(item, Document):
            yield item
            continue
        encoding = next(encodings)
        ids = np.array(encoding.ids, np.uint32)
        is_target = np.full(len(ids), item.targets is None)
        if item.targets:
            starts, stops = np.array(encoding.offsets).reshape(-1, 2).T
            for start, stop in item.targets:
                is_target |= (stops > start) & (starts < stop)
        if item.kind != Kind.CONVERSATION and len(ids):
            ids = np.concatenate(
                [np.array(tokenizer.start_ids, np.uint32), ids, np.array([tokenizer.eos_id], np.uint32)]
            )
            is_target = np.concatenate([np.zeros(len(tokenizer.start_ids), bool), is_target, [True]])
        yield Document(ids, is_target, item.kind)
