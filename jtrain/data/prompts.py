"""From records in any form to prompts: each with its last reply withheld, and otherwise as training would see it."""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jtrain.data.chat_replies import has_text
from jtrain.data.chat_sandbox import TemplateLimitError
from jtrain.data.chat_turns import ChatOptions, ChatRenderer
from jtrain.data.conversations import Conversation, Message
from jtrain.data.pairs import has_written_messages, is_pair, recognise_pair
from jtrain.data.preprocess import RECORD_FAULTS, Transform, describe_fault, record_key, transformed
from jtrain.data.readers import Fields, PlainText, Record, plain_name
from jtrain.data.readers.binary import Vocabulary
from jtrain.data.readers.formats import Reader
from jtrain.data.record_forms import (
    Columns,
    Completion,
    Continuation,
    Example,
    LeftOut,
    Text,
    Tokens,
    is_flagged,
    recognise_prompt,
)
from jtrain.data.tokenizer import MOST_AT_ONCE, Tokenizer
from jtrain.errors import UserError

_STAND_IN = {"role": "assistant", "content": "ANSWER"}


class Prompt(NamedTuple):
    place: str
    """The file and line, for messages."""
    fields: Fields
    columns: Columns = Columns()
    """By which they were read."""
    ids: Sequence[int] = ()
    written: str | list[Message] = ""
    """As the record has it: text, or the messages before the reply."""
    reference: str | None = None
    """The reply that is withheld, as the model would write it. One that is flagged as bad is none."""
    is_chat: bool = False
    """Whether its answer is a turn, which stops where the chat template ends one."""
    error: str | None = None
    """Why it cannot be answered."""
    is_text: bool = False
    """Whether its record is a text to train on, with no field for a prompt."""
    key: int = 0
    """A hash of its record, as a corpus has."""


@dataclass
class PromptReader:
    tokenizer: Tokenizer
    max_positions: int
    columns: Columns = field(default_factory=Columns)
    chat: ChatOptions = field(default_factory=ChatOptions)
    is_raw: bool = False
    """Whether a prompt that is text is continued as it is. Conversations always take the chat template."""
    skip_bad_records: bool = False
    """Whether a bad record becomes a prompt with an `error`, as one that is too long always does."""
    transform: Transform | None = None

    def __post_init__(self) -> None:
        self._chats = ChatRenderer(self.tokenizer, ChatOptions(system=self.chat.system, date=self.chat.date))

    def read_files(
        self, paths: Iterable[Path], encoding: str | None, keys: Container[int] | None = None
    ) -> Iterator[Prompt]:
        """Each line of a plain text file is a prompt. With `keys`, only the records that have one in a corpus are."""
        vocabulary = Vocabulary(self.tokenizer.size, self.tokenizer.end_of_text_ids())
        is_header = None if self.transform else self.columns.is_header_of_prompts
        for path in paths:
            for place, content in Reader(path, is_header, encoding, vocabulary):
                records = [Record(place, content)]
                if isinstance(content, PlainText):
                    lines, name = enumerate("".join(content.stretches).split("\n"), 1), self.columns.input or "prompt"
                    records = [Record(f"{place}, line {at}", {name: line}) for at, line in lines if line.strip()]
                prompts = self.read(records, keys)
                yield from prompts if keys is None else (prompt for prompt in prompts if prompt.written)

    def read(self, records: Iterable[Record], keys: Container[int] | None = None) -> Iterator[Prompt]:
        reply_name = plain_name(self.columns.output or "")
        for place, content in records:
            assert not isinstance(content, PlainText)
            if isinstance(content, UserError):
                yield self._refused(Prompt(place, {}), content)
                continue
            for fields in transformed(self.transform, place, content) if self.transform else [content]:
                try:
                    example, has_messages = self._recognise(fields)
                    key = record_key(example)
                    if keys is None or key in keys:
                        prompt = self._prompt(Prompt(place, fields, self.columns, key=key), example, has_messages)
                        # A label may itself be the reply.
                        labels = {name: value for name, value in fields.items() if plain_name(name) != reply_name}
                        yield prompt._replace(reference=None) if is_flagged(labels) else prompt
                except TemplateLimitError as error:
                    raise UserError(f"{place}: {error}") from None
                except RECORD_FAULTS as error:
                    yield self._refused(Prompt(place, fields), error)

    def _recognise(self, fields: Fields) -> tuple[Text | Tokens | Completion | Conversation, bool]:
        """A preference pair's reply is the chosen one."""
        example: Example = LeftOut("")
        # Under another objective, named columns have been read as they are named.
        if is_pair(fields, self.columns) and (self.columns.expected == "pairs" or not self.columns.input):
            example, has_messages = recognise_pair(fields, self.columns).examples[0], has_written_messages(fields)
        if isinstance(example, LeftOut):
            example, has_messages = recognise_prompt(fields, self.columns)
        assert not isinstance(example, LeftOut)
        return example, has_messages

    def _refused(self, prompt: Prompt, error: Exception) -> Prompt:
        if not self.skip_bad_records:
            raise UserError(f"{prompt.place}: {describe_fault(error)}") from None
        return prompt._replace(error=describe_fault(error))

    def _prompt(self, prompt: Prompt, example: Text | Tokens | Completion | Conversation, has_messages: bool) -> Prompt:
        if isinstance(example, Tokens):
            return self._of_tokens(prompt, example)
        if isinstance(example, Text):
            return self._encoded(prompt._replace(written=example.text, is_text=True), example.text)
        is_plain = self.is_raw or not self.tokenizer.templates or isinstance(example, Continuation)
        if isinstance(example, Completion) and is_plain:
            prompt = prompt._replace(written=example.prompt, reference=example.reply or None)
            return self._encoded(prompt, example.prompt)
        if isinstance(example, Completion):
            example = example.as_conversation()
        return self._of_conversation(prompt, example, has_messages)

    def _of_conversation(self, prompt: Prompt, conversation: Conversation, has_messages: bool) -> Prompt:
        history, reply = list(conversation.messages), None
        if history and history[-1]["role"] == "assistant":
            last = history.pop()
            reply = last if has_text(last) and len(history) not in conversation.flagged else None
        if not history:
            raise UserError("the conversation has nothing to answer. Mend or remove the record.")
        prompt = prompt._replace(written=history if has_messages else history[-1]["content"], is_chat=True)
        if sum(len(message["content"]) for message in history) > MOST_AT_ONCE:
            return self._too_long(prompt)
        whole = Conversation([*history, reply or _STAND_IN], conversation.tools, conversation.variables)
        whole = whole.with_system(self.chat.system)
        (example,) = self._chats.examples(whole, [len(whole.messages) - 1])
        start, stop = example.replies[0]
        reference = reply["content"] if reply else None
        if reply and "tool_calls" in reply:  # only the template knows how the model writes those
            ends = self._chats.template_for(whole).turn_ends
            reference = min((example.text[start:stop].removesuffix(end) for end in ends), key=len)
        return self._encoded(prompt._replace(reference=reference), example.text[:start])

    def _of_tokens(self, prompt: Prompt, example: Tokens) -> Prompt:
        """The last run of targets is the reply, unless all tokens are targets."""
        ids, targets = example.ids.tolist(), np.flatnonzero(example.is_target)
        if not ids or not 0 <= min(ids) <= max(ids) < self.tokenizer.size:
            raise UserError(f"input_ids must be some of the tokenizer's {self.tokenizer.size} ids.")
        context = np.flatnonzero(~example.is_target[: targets.max(initial=0)])
        if len(context):
            ids, reply = ids[: context[-1] + 1], ids[context[-1] + 1 : targets[-1] + 1]
            ends = [self.tokenizer.eos_id, *self.tokenizer.end_of_turn_ids()]
            prompt = prompt._replace(
                reference=self.tokenizer.decode([*itertools.takewhile(lambda x: x not in ends, reply)])
            )
        prompt = prompt._replace(written=self.tokenizer.decode(ids), is_chat=bool(self.tokenizer.templates))
        return prompt._replace(ids=ids) if len(ids) < self.max_positions else self._too_long(prompt)

    def _encoded(self, prompt: Prompt, text: str) -> Prompt:
        text.encode()  # finds a lone surrogate
        ids, start = self.tokenizer.encode_up_to(text, self.max_positions), self.tokenizer.start_ids
        if ids is not None and not prompt.is_chat and ids[: len(start)] != start:
            ids = start + ids
        return self._too_long(prompt) if ids is None or len(ids) >= self.max_positions else prompt._replace(ids=ids)

    def _too_long(self, prompt: Prompt) -> Prompt:
        return prompt._replace(
            error=f"the prompt is too long: it leaves no room for an answer within the model's {self.max_positions} "
            "positions. Shorten it."
        )
