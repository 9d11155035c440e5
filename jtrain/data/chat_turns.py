"""From a conversation to the texts that train its turns as they will be generated.

A turn's context is the template's generation prompt for the messages before it, and its target is what the model must
then write. One text serves all turns whose prompt and reply it begins with. Usually that is the whole conversation,
rendered once.
"""

import bisect
import datetime
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from jtrain.data.chat_replies import EMPTY_REASONING, MARK, Prompted, lost_from_context, lost_text_error, lost_tool
from jtrain.data.chat_template import ChatTemplate, RenderError, Span, common_length
from jtrain.data.conversations import REASONING, REASONING_KEYS, Conversation, Mask, Message
from jtrain.data.tokenizer import Tokenizer
from jtrain.errors import UserError

# A template has a use for these, or they only tie a result to its call.
_KNOWN_KEYS = frozenset(("role", "content", "tool_calls", "tool_call_id", *REASONING_KEYS))
_BOUNDARY_CHARACTERS = 8


class ChatOptions(NamedTuple):
    train_on: str = "assistant"
    system: str | None = None
    split_above: int | None = None
    """A conversation with more tokens is cut between turns."""
    date: datetime.date | None = None
    """Today, for a template that writes it. None: the real one."""


@dataclass
class ChatExample:
    text: str
    history: Conversation | None = None
    """If the text is a generation prompt and a reply: the messages of that prompt."""
    replies: list[Span] = field(default_factory=list)
    masked: list[Span] = field(default_factory=list)
    trains_all: bool = False

    @property
    def targets(self) -> list[Span]:
        spans = [(0, len(self.text))] if self.trains_all else self.replies
        for first, last in self.masked:
            pieces = [piece for start, stop in spans for piece in ((start, min(stop, first)), (max(start, last), stop))]
            spans = [(start, stop) for start, stop in pieces if start < stop]
        return spans


def is_dated(tokenizer: Tokenizer) -> bool:
    return any("strftime_now" in source for source in tokenizer.templates.values())


@dataclass
class ChatRenderer:
    """Makes the examples of conversations, under the config's keys for them."""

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
        """The examples that train the assistant's messages at `turns`."""
        template, date = self.template_for(conversation), self.options.date
        may_be_plain = not conversation.variables and self.options.train_on != "all"
        if date and "strftime_now" in template.names:
            conversation = conversation._replace(variables={**conversation.variables, "strftime_now": date.strftime})
        if self.options.split_above:
            return list(self._split(template, conversation, turns))
        plain = plain_example(template, conversation, turns) if may_be_plain else None
        return [plain] if plain else chat_examples(template, conversation, turns, self.options.train_on == "all")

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
        """The keys of its messages and variables that the template does not read."""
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
        """Whether the template reads a message's key. It is tried on the first message of that role that has it."""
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
        return any(self._joins(text[max(at - _BOUNDARY_CHARACTERS, 0) : at + 1]) for at, _ in example.replies)

    def _joins_uncached(self, text: str) -> bool:
        if not text[-2:-1].isspace():
            return False
        before = self.tokenizer.encode(text[:-1])
        return self.tokenizer.encode(text)[: len(before)] != before


def candidate_turns(conversation: Conversation, train_on: str) -> list[int]:
    """The assistant's messages that `data.train_on` asks for, whether or not they are flagged or empty."""
    first = 0 if train_on == "all" else conversation.prompt_length
    turns = [at for at, message in enumerate(conversation.messages) if at >= first and message["role"] == "assistant"]
    return turns[-1:] if train_on == "last" else turns


def chat_examples(
    template: ChatTemplate, conversation: Conversation, turns: list[int], trains_all: bool = False
) -> list[ChatExample]:
    """The examples that train the messages at `turns`. With `trains_all`, the last trains on its context too."""
    messages, whole = conversation.messages, ChatExample(template.render(conversation))
    # Prompts that begin the whole text are kept as lengths, or a long conversation's would take gigabytes.
    rendered = (_prompt(template, conversation, index) for index in turns)
    kept = [len(prompt) if whole.text.startswith(prompt) else prompt for prompt in rendered]

    def text_of(prompt: int | str) -> str:
        return whole.text[:prompt] if isinstance(prompt, int) else prompt

    _require_context(conversation, turns, map(text_of, kept))
    examples = [whole]
    for index, prompt in zip(reversed(turns), reversed(kept), strict=True):
        prompted = Prompted(template, conversation._replace(messages=messages[:index]), text_of(prompt))
        turn, start = messages[index], len(prompted.prompt)
        reply = turn["content"] + template.ending.end
        if len(turn) > 2 or "</think>" in reply or not _continues(whole.text, prompted.prompt, reply):
            reply = prompted.reply(turn, whole.text if index == len(messages) - 1 else None)
        example, reply = _example_for(examples, prompted, reply)
        example.replies.insert(0, (start, start + len(_with_one_end(reply, template))))
        for mask in conversation.masks:
            if mask.message == index:
                first, last = _masked_in_reply(prompted, turn, reply, mask)
                example.masked.append((start + first, start + last))
        if trains_all and index == turns[-1]:
            _train_on_context(example, template, conversation)
    examples = [example for example in examples if example.replies]
    return sorted(examples, key=lambda example: example.replies[0][0]) if len(examples) > 1 else examples


def _prompt(template: ChatTemplate, conversation: Conversation, index: int) -> str:
    messages = conversation.messages
    history = conversation._replace(messages=messages[:index])
    try:
        if index:
            return template.render(history, add_generation_prompt=True) + template.missing_header
    except RenderError:
        if any(message["role"] == "user" for message in history.messages):
            raise
    # A greeting before the user has spoken has no generation prompt. Its context is what the template puts first.
    marked = [*messages[:index], {"role": "assistant", "content": MARK}, *messages[index + 1 :]]
    prompt, shown, _ = template.render(conversation._replace(messages=marked)).partition(MARK)
    if not shown:
        raise UserError("the chat template leaves out a reply that comes before the user's first message.")
    return prompt


def _require_context(conversation: Conversation, turns: list[int], prompts: Iterable[str]) -> None:
    """Each message must be in the prompt of the first trained turn after it."""
    lost, done, earlier = None, 0, ""
    for index, prompt in zip(turns, prompts, strict=True):
        if conversation.tools and not done:
            lost = lost_tool(conversation.tools, prompt)
        new_text = prompt.removeprefix(earlier)
        for message in conversation.messages[done:index]:
            lost = lost or lost_from_context(message, prompt if message["role"] == "system" else new_text)
        done, earlier = index + 1, prompt
    if lost:
        raise lost_text_error(lost)


def _continues(text: str, prompt: str, reply: str) -> bool:
    return text.startswith(reply, len(prompt)) and text.startswith(prompt)


def _example_for(examples: list[ChatExample], prompted: Prompted, reply: str) -> tuple[ChatExample, str]:
    """The example that has this turn, which is added if there is none, and the reply as it stands there."""
    spellings = [reply]
    # Qwen3 writes an empty block of reasoning into the last turn only. An earlier one loses nothing without it.
    empty = EMPTY_REASONING.match(reply)
    if empty and empty[1]:
        spellings.append(reply[empty.end() :])
    for example in (examples[0], *examples[1:][-1:]):
        for spelling in spellings:
            if _continues(example.text, prompted.prompt, spelling):
                return example, spelling
    examples.append(ChatExample(prompted.prompt + reply, prompted.history))
    return examples[-1], reply


def _with_one_end(reply: str, template: ChatTemplate) -> str:
    """A reply that was saved with its end token stops there, not at the template's second one."""
    end = template.ending.end
    text = reply.removesuffix(end).rstrip()
    is_doubled = end.strip() and text.endswith(end) and not template.has_special_token(text.removesuffix(end))
    return text if is_doubled else reply


def _masked_in_reply(prompted: Prompted, turn: Message, reply: str, mask: Mask) -> Span:
    assert mask.field is not None
    at = reply.find(turn[REASONING]) if mask.field == REASONING else reply.rfind(turn["content"])
    if at >= 0:
        return at + mask.start, at + mask.stop
    marked = prompted.reply(_marked(turn, mask))  # the template has trimmed the text, or taken it apart
    empty = EMPTY_REASONING.match(marked)
    if empty and "</think>" not in reply:
        marked = marked[empty.end() :]
    return _difference(reply, marked)


def _train_on_context(example: ChatExample, template: ChatTemplate, conversation: Conversation) -> None:
    example.trains_all = True
    shown, is_prompt = example.history or conversation, example.history is not None
    text = template.render(shown, is_prompt)
    for mask in (mask for mask in conversation.masks if mask.message < len(shown.messages)):
        messages = list(shown.messages)
        messages[mask.message] = _marked(messages[mask.message], mask)
        start, stop = _difference(text, template.render(shown._replace(messages=messages), is_prompt))
        end = text.find(template.ending.end, stop) if mask.field is None else -1
        is_closed = end >= 0 and not text[stop:end].strip()
        example.masked.append((start, end + len(template.ending.end) if is_closed else stop))


def _marked(message: Message, mask: Mask) -> Message:
    """The message with `MARK` in place of the masked text."""
    if mask.field is None:
        kept = {key: value for key, value in message.items() if key not in (*REASONING_KEYS, "tool_calls")}
        return kept | {"content": MARK}
    text = message[mask.field][: mask.start] + MARK + message[mask.field][mask.stop :]
    return message | dict.fromkeys(REASONING_KEYS if mask.field == REASONING else [mask.field], text)


def _difference(text: str, other: str) -> Span:
    """The span of `text` that `other` has changed."""
    start = common_length(text, other)
    same_end = common_length(text[start:][::-1], other[start:][::-1])
    return start, len(text) - same_end


class _Frame(NamedTuple):
    between: list[str]
    """The text before, between and after the messages."""
    margins: list[tuple[int, int]]
    """For each trained turn, how many characters before and after its content are targets too."""


def plain_example(template: ChatTemplate, conversation: Conversation, turns: list[int]) -> ChatExample | None:
    """A fast path: what `chat_examples` would give, if the conversation is plain and needs one example.

    Rendering a generation prompt for every turn takes time that grows with the square of their number. But a template
    writes the same text around the messages of any two conversations with the same roles, unless it finds something in
    them. So that text is learnt once, from stand-ins, and each conversation is rendered only to confirm it.
    """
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
