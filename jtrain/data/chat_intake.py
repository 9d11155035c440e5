"""From a conversation to its examples, under the config's keys for conversations."""

import bisect
import datetime
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from jtrain.data.chat import ChatTemplate, RenderError
from jtrain.data.conversations import REASONING_KEYS, Conversation
from jtrain.data.plain_chats import plain_example
from jtrain.data.tokenizer import Tokenizer
from jtrain.data.turns import ChatExample, chat_examples
from jtrain.errors import UserError

# A template has a use for these, or they only tie a result to its call.
_KNOWN_KEYS = frozenset(("role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS))
_SEAM_CHARACTERS = 8


class ChatOptions(NamedTuple):
    train_on: str = "assistant"
    system: str | None = None
    split_above: int | None = None
    """A conversation with more tokens is cut between turns."""
    date: datetime.date | None = None
    """Today, for a template that writes it. None: the real one."""


def is_dated(tokenizer: Tokenizer) -> bool:
    return any("strftime_now" in source for source in tokenizer.templates.values())


@dataclass
class ChatIntake:
    tokenizer: Tokenizer
    options: ChatOptions

    def __post_init__(self) -> None:
        self._is_read: dict[tuple[ChatTemplate, str, str], bool] = {}
        self._joins = functools.lru_cache(4096)(self._joins_uncached)

    def template_for(self, conversation: Conversation) -> ChatTemplate:
        template = self.tokenizer.template_for(bool(conversation.tools))
        if template is None:
            raise UserError(f"messages need a chat template, and there is none. {self.tokenizer.template_advice()}")
        return template

    def examples(self, conversation: Conversation, turns: list[int]) -> list[ChatExample]:
        """For the assistant's messages at `turns`."""
        template, date = self.template_for(conversation), self.options.date
        may_be_plain = not conversation.variables and self.options.train_on != "all"
        if date and "strftime_now" in template.names:
            conversation = conversation._replace(variables={**conversation.variables, "strftime_now": date.strftime})
        if self.options.split_above:
            return list(self._split(template, conversation, turns))
        if may_be_plain and (example := plain_example(template, conversation, turns)):
            return [example]
        return chat_examples(template, conversation, turns, self.options.train_on == "all")

    def _split(self, template: ChatTemplate, conversation: Conversation, turns: list[int]) -> Iterator[ChatExample]:
        """Each piece is a conversation of its own: the system message, the tools, and turns from a user's on."""
        messages = conversation.messages
        opening = [0] if conversation.has_system else []
        questions = [index for index, message in enumerate(messages) if message["role"] == "user"]
        starts = sorted({len(opening), *(i for i in questions if i and messages[i - 1]["role"] == "assistant")})

        def piece(start: int, own_turns: list[int]) -> list[ChatExample]:
            is_whole = start == starts[0] and len(own_turns) == len(turns)
            excerpt = conversation.excerpt([*opening, *range(start, len(messages) if is_whole else own_turns[-1] + 1)])
            shifted = [turn - start + len(opening) for turn in own_turns]
            return chat_examples(template, excerpt, shifted, self.options.train_on == "all")

        done, earliest = 0, 0
        while done < len(turns):
            # The first turn of a piece keeps as much as fits of the context that no earlier piece has.
            latest = bisect.bisect_right(starts, turns[done]) - 1
            possible = starts[min(earliest, latest) : latest + 1]
            first = bisect.bisect_left(possible, True, key=lambda at: self._fit(piece(at, turns[done : done + 1])))
            start = possible[min(first, len(possible) - 1)]
            # It takes more turns while they fit. One that does not fit alone is counted later, as too long.
            count, step = 1, 1
            while step and first < len(possible) and done + count < len(turns):
                more = min(count + step, len(turns) - done)
                if self._fit(piece(start, turns[done : done + more])):
                    count, step = more, 2 * step
                else:
                    step = (more - count) // 2
            yield from piece(start, turns[done : done + count])
            done += count
            earliest = bisect.bisect_right(starts, turns[done - 1])

    def _fit(self, examples: list[ChatExample]) -> bool:
        limit = self.options.split_above or 0
        texts = (example.text[: max(stop for _, stop in example.targets)] for example in examples)
        return all(len(text.encode()) < limit or self.tokenizer.encode_up_to(text, limit) is not None for text in texts)

    def unused_keys(self, conversation: Conversation) -> Iterator[str]:
        """Those of its messages and variables that the template does not read."""
        if not conversation.variables and conversation.has_only_text:
            return
        template = self.template_for(conversation)
        yield from (f"{name} (of chat_template_kwargs)" for name in conversation.variables.keys() - template.names)
        for index, message in enumerate(conversation.messages):
            for key in message.keys() - _KNOWN_KEYS:
                is_harmless = message[key] in ("", [], {}) or key == "id" or (key, message["role"]) == ("name", "tool")
                if not is_harmless and not self._reads(template, conversation, index, key):
                    yield f"{key} (of a message)"

    def _reads(self, template: ChatTemplate, conversation: Conversation, index: int, key: str) -> bool:
        """Tried on the first message of its role that has the key."""
        messages = conversation.messages[: index + 1]
        case = template, messages[-1]["role"], key
        if case not in self._is_read:
            without = [*messages[:-1], {name: value for name, value in messages[-1].items() if name != key}]
            later = conversation.messages[index + 1 :]
            try:
                texts = {template.render(conversation._replace(messages=[*m, *later])) for m in (messages, without)}
                self._is_read[case] = len(texts) > 1
            except RenderError:  # it cannot do without
                self._is_read[case] = True
        return self._is_read[case]

    def starts_inside_token(self, example: ChatExample) -> bool:
        """Whether a reply's first character joins the prompt's last token, which at generation it cannot."""
        text = example.text
        return any(self._joins(text[max(at - _SEAM_CHARACTERS, 0) : at + 1]) for at, _ in example.replies)

    def _joins_uncached(self, text: str) -> bool:
        if not text[-2:-1].isspace():
            return False
        before = self.tokenizer.encode(text[:-1])
        return self.tokenizer.encode(text)[: len(before)] != before
