"""A quick way to the targets of plain conversations.

Rendering a generation prompt for every turn takes time that grows with the square of their number. But a template
writes the same text around the messages of any two conversations with the same roles, unless it finds something in
them. So that text is learnt once, from stand-ins, and each conversation is rendered only to confirm it.
"""

import functools
import itertools
import re
from typing import NamedTuple

from jtrain.data.chat import ChatTemplate
from jtrain.data.conversations import Conversation
from jtrain.data.replies import MARK
from jtrain.data.turns import ChatExample, chat_examples
from jtrain.errors import UserError


class _Frame(NamedTuple):
    between: list[str]
    """The text before, between and after the messages."""
    margins: list[tuple[int, int]]
    """For each trained turn, how many characters before and after its content are targets too."""


def plain_example(template: ChatTemplate, conversation: Conversation, turns: list[int]) -> ChatExample | None:
    """What `chat_examples` would give, if the conversation is plain and needs one example."""
    messages = conversation.messages
    if conversation.tools or conversation.masks or not conversation.has_only_text:
        return None
    contents = [message["content"] for message in messages]
    joined = "".join(contents)
    if not all(map(str.strip, contents)) or any(map(joined.__contains__, template.sought_texts)):
        return None
    roles = tuple(message["role"] for message in messages)
    frame = _frame(template, roles, tuple(turns), tuple(conversation.variables.items()))
    if frame is None:
        return None
    pieces = [frame.between[0], *itertools.chain.from_iterable(zip(contents, frame.between[1:], strict=True))]
    text = "".join(pieces)
    if text != template.render(conversation):
        return None
    stops = list(itertools.accumulate(map(len, pieces)))
    margins = zip(turns, frame.margins, strict=True)
    return ChatExample(text, replies=[(stops[2 * at] - lead, stops[2 * at + 1] + tail) for at, (lead, tail) in margins])


@functools.lru_cache(maxsize=1024)
def _frame(template: ChatTemplate, roles: tuple[str, ...], turns: tuple[int, ...], variables: tuple) -> _Frame | None:
    messages = [{"role": role, "content": f"{MARK}{index}{MARK}"} for index, role in enumerate(roles)]
    try:
        example, *others = chat_examples(template, Conversation(messages, variables=dict(variables)), list(turns))
    except UserError:
        return None
    found = list(re.finditer(f"{MARK}(\\d+){MARK}", example.text))
    if others or example.history or [int(match[1]) for match in found] != list(range(len(roles))):
        return None
    replies = zip(turns, example.replies, strict=True)
    margins = [(found[at].start() - start, stop - found[at].end()) for at, (start, stop) in replies]
    return _Frame(re.split(f"{MARK}\\d+{MARK}", example.text), margins)
