"""From a conversation to the texts that train its turns as they will be generated.

A turn's context is the template's generation prompt for the messages before it, and its target is what the model must
then write. One text serves all turns whose prompt and reply it begins with. Usually that is the whole conversation,
rendered once.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field

from jtrain.data.chat import ChatTemplate, RenderError, Span, common_length
from jtrain.data.conversations import REASONING, REASONING_KEYS, Conversation, Mask, Message
from jtrain.data.lost_text import lost_from_context, lost_text_error, lost_tool
from jtrain.data.replies import EMPTY_REASONING, MARK, Prompted
from jtrain.errors import UserError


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


def candidate_turns(conversation: Conversation, train_on: str) -> list[int]:
    """The assistant's messages that `data.train_on` asks for, whether or not they are flagged or empty."""
    messages, first = conversation.messages, 0 if train_on == "all" else conversation.prompt_length
    turns = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
    return turns[-1:] if train_on == "last" else turns


def chat_examples(
    template: ChatTemplate, conversation: Conversation, turns: list[int], trains_all: bool = False
) -> list[ChatExample]:
    """For the assistant's messages at `turns`. With `trains_all`, the last example trains on its context too."""
    messages, whole = conversation.messages, ChatExample(template.render(conversation))
    # Those that begin the whole text are kept as lengths, or a long conversation's would take gigabytes.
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
        example, reply = _home(examples, prompted, reply)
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


def _home(examples: list[ChatExample], prompted: Prompted, reply: str) -> tuple[ChatExample, str]:
    """The example that has this turn, which is added if there is none, and the reply as it stands there."""
    spellings = [reply]
    # Qwen3 writes an empty block of reasoning into the last turn only. An earlier one loses nothing without it.
    if (empty := EMPTY_REASONING.match(reply)) and empty[1]:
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
    if (empty := EMPTY_REASONING.match(marked)) and "</think>" not in reply:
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
    """With a mark in place of the masked text."""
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
