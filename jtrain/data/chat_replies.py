"""What a model must write after a generation prompt, to give one assistant turn.

Mostly the template says: it is what follows the prompt once the turn is added. But templates are written for
generation, and some cut a finished turn's reasoning, move the system text, or end the prompt with an open `<think>`.
A template may trim, escape and re-space a conversation's text, but the `lost_*` checks refuse one that drops any.
"""

import json
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from jtrain.data.chat_template import ChatTemplate, common_length
from jtrain.data.conversations import REASONING, REASONING_KEYS, Conversation, Message
from jtrain.errors import UserError

MARK = f"\ue000{uuid.uuid4().hex}\ue001"
"""Stands in for a text, to show where a template puts it."""
EMPTY_REASONING = re.compile(r"\s*(<think>)?\s*</think>\s*")

_ANSWER_MARK = MARK[::-1]
_OPEN, _CLOSE = "<think>", "</think>"
_TAIL = 32  # characters at the end of a prompt, where a switch for reasoning shows
# Templates take these apart or out, and write their own.
_THINKING_MARKS = re.compile(r"</?think>|/(?:no_?)?think\b")
_SPACING = re.compile(r"[\s\\]+")


class _Inline(NamedTuple):
    """A message's content that begins with its reasoning."""

    reasoning: str
    answer: str


@dataclass(frozen=True)
class Prompted:
    """The messages before a turn, and the template's generation prompt for them."""

    template: ChatTemplate
    history: Conversation
    prompt: str

    def reply(self, turn: Message, answered: str | None = None) -> str:
        """The text after the prompt, to the turn's end. `answered` is the history rendered with the turn, if known."""
        inline = _inline_reasoning(turn["content"])
        has_reasoning = REASONING in turn or bool(inline and inline.reasoning.strip())
        if has_reasoning and self.prompt.rstrip().endswith(_CLOSE):
            raise self._no_room_for_reasoning()
        text = self._continuation(turn, answered)
        if not self._is_whole(turn, text) and inline and REASONING not in turn and self.template.reasoning_close:
            text = self._continuation(_with_reasoning_field(turn, inline))
        if not self._is_whole(turn, text) and REASONING in turn and turn["content"]:  # it may have cut the answer
            text = self._continuation(turn | {"content": _ANSWER_MARK})
            text = text and text.replace(_ANSWER_MARK, turn["content"])
        if not self._is_whole(turn, text):
            text = self._composed(turn, inline)
        assert text is not None
        lost = _lost_from_turn(turn, text)
        if lost:
            raise lost_text_error(lost)
        if self.template.ending.is_implied:
            return text + (self.template.implied_end_of_call if "tool_calls" in turn else self.template.ending.end)
        return self.template.without_trailer(text)

    def _is_whole(self, turn: Message, text: str | None) -> bool:
        """A template that does not know inline reasoning may put an empty block of its own before it."""
        if text is None or _lost_from_turn(turn, text):
            return False
        return REASONING in turn or _CLOSE not in turn["content"] or text.count(_CLOSE) <= turn["content"].count(_CLOSE)

    def _continuation(self, turn: Message, answered: str | None = None) -> str | None:
        """The template's own text for the turn; None if that does not go on from the prompt."""
        if answered is None:
            answered = self.template.render(self.history._replace(messages=[*self.history.messages, turn]))
        if answered.startswith(self.prompt):
            return answered[len(self.prompt) :]
        asked, answered = self._after_history(turn)
        return answered[len(asked) :] if answered.startswith(asked) else None

    def _after_history(self, turn: Message) -> tuple[str, str]:
        """What follows the text of the history's last message: in the generation prompt, and with the turn."""
        messages = [*self.history.messages[:-1], *(last | {"content": MARK} for last in self.history.messages[-1:])]
        asked = self.template.render(self.history._replace(messages=messages), add_generation_prompt=True)
        answered = self.template.render(self.history._replace(messages=[*messages, turn]))
        if not messages or MARK not in asked or MARK not in answered:
            before = f"a {messages[-1]['role']} message" if messages else "no message"
            raise UserError(
                f"the chat template has no generation prompt that leads to a reply after {before}. "
                "Mend the conversation, or set data.chat_template."
            )
        return asked.rpartition(MARK)[2] + self.template.missing_header, answered.partition(MARK)[2]

    def _composed(self, turn: Message, inline: _Inline | None) -> str:
        """The turn's text, inserted into what the template writes around a plain reply."""
        content, is_open = turn["content"], self.prompt.rstrip().endswith(_OPEN)
        own_close = self.template.reasoning_close
        close = own_close if own_close and _CLOSE in own_close else f"\n{_CLOSE}\n\n"
        if inline and not inline.reasoning.strip():
            content, inline = inline.answer.lstrip(), None
        if REASONING in turn:
            if not is_open and _CLOSE not in self.template.source:
                raise self._no_room_for_reasoning()
            content = ("" if is_open else f"{_OPEN}\n") + turn[REASONING].strip() + close + content
        elif is_open and inline:
            content = inline.reasoning + _CLOSE + inline.answer
            content = content.lstrip() if self.prompt[-1].isspace() else content
        elif is_open:
            content = close.lstrip() + content

        plain = {key: value for key, value in turn.items() if key not in REASONING_KEYS}
        asked, answered = self._after_history(plain | {"content": _ANSWER_MARK if content else ""})
        header = _header_length(asked, answered)
        text = answered[header:]
        if asked[header:].strip() and not is_open and "tool_calls" not in turn and _ANSWER_MARK in text:
            text = text[text.index(_ANSWER_MARK) :]  # the prompt spells the header in another way
        empty = EMPTY_REASONING.match(text)
        if empty:
            text = text[empty.end() :]
        if _ANSWER_MARK not in text and is_open and not turn["content"].strip():  # it shows only the tool calls
            text = _ANSWER_MARK + text
        return text.replace(_ANSWER_MARK, content)

    def _no_room_for_reasoning(self) -> UserError:
        switches = [name for name in sorted(self.template.variables) if self._opens_reasoning(name)]
        if switches:
            return UserError(
                "the reply has reasoning, but the template's generation prompt switches it off. Set "
                f"data.template_vars='{{{switches[0]}: true}}', or the same in the record's chat_template_kwargs."
            )
        if self.prompt.rstrip().endswith(_CLOSE):
            remedy = "Set data.chat_template to that of a reasoning model, such as Qwen/Qwen3-0.6B."
        else:
            remedy = (
                f"Write it into the content, between {_OPEN} and {_CLOSE}, or set data.chat_template to that of a "
                "reasoning model, such as Qwen/Qwen3-0.6B."
            )
        return UserError(f"the chat template has no place for the reply's reasoning. {remedy}")

    def _opens_reasoning(self, variable: str) -> bool:
        if "think" not in variable:
            return False
        history = self.history._replace(variables={**self.history.variables, variable: True})
        prompt = self.template.render(history, add_generation_prompt=True)
        return prompt[-_TAIL:] != self.prompt[-_TAIL:] and not prompt.rstrip().endswith(_CLOSE)


def _inline_reasoning(content: str) -> _Inline | None:
    """Splits reasoning from answer. The opening tag may be missing, as when a model's prompt had it."""
    before, is_closed, answer = content.partition(_CLOSE)
    reasoning = before.lstrip().removeprefix(_OPEN)
    return _Inline(reasoning, answer) if is_closed and _OPEN not in reasoning else None


def _with_reasoning_field(turn: Message, inline: _Inline) -> Message:
    return turn | dict.fromkeys(REASONING_KEYS, inline.reasoning.strip()) | {"content": inline.answer.lstrip()}


def _header_length(asked: str, answered: str) -> int:
    """The length of the common prefix, less the start of a tag in which the two differ."""
    common = asked[: common_length(asked, answered)]
    unclosed = re.search(r"<[^<>]*$", common)
    return unclosed.start() if unclosed else len(common)


def _lost_from_turn(turn: Message, written: str) -> str | None:
    """What `written`, the template's text for an assistant's turn, lacks of it."""
    reasoning, content = _fragments(turn.get(REASONING, "")), _fragments(turn["content"])
    if not _shows(written, content):
        return "the text beside a tool call" if "tool_calls" in turn else "text of a reply"
    if not _shows(written, reasoning + content):
        return "the reasoning"
    return _lost_call(turn, written)


def lost_from_context(message: Message, prompt: str) -> str | None:
    """What `prompt` lacks of a message that comes before the reply."""
    content = message["content"]
    if message["role"] != "assistant":
        is_shown = content in prompt or _shows(prompt, _fragments(content))
        return None if is_shown else f"a {message['role']} message"
    # Earlier reasoning is left out at generation too, and some templates count the words before a call as that.
    if "tool_calls" in message:
        return _lost_call(message, prompt)
    return None if _shows(prompt, _fragments(content.rpartition("</think>")[2])) else "an earlier reply"


def lost_tool(tools: list[dict[str, Any]], prompt: str) -> str | None:
    for tool in tools:
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        if not all(_shows(prompt, _fragments(str(function.get(key) or ""))) for key in ("name", "description")):
            return f"the tool {function.get('name')}"
    return None


def lost_text_error(lost: str) -> UserError:
    return UserError(f"the chat template leaves out {lost}. Set data.chat_template to one that shows it.")


def has_text(turn: Message) -> bool:
    content = turn["content"]
    if "think" in content:
        content = re.sub("</?think>", "", content)
    return bool(content.strip() or "tool_calls" in turn or turn.get(REASONING, "").strip())


def _lost_call(turn: Message, text: str) -> str | None:
    for function in (call["function"] for call in turn.get("tool_calls", ())):
        if not _shows(text, [function["name"]]):
            return f"the call of the tool {function['name']}"
        if not all(_shows(text, _fragments(value)) for value in _texts_in(function["arguments"])):
            return f"an argument of the tool {function['name']}"
    return None


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _fragments(text: str) -> list[str]:
    fragments = _THINKING_MARKS.split(text) if "think" in text else [text]
    return [fragment.strip() for fragment in fragments if fragment.strip()]


def _shows(text: str, fragments: list[str]) -> bool:
    if _in_order(text, fragments):
        return True
    as_json = ([json.dumps(fragment, ensure_ascii=flag)[1:-1] for fragment in fragments] for flag in (False, True))
    squeezed = _squeezed(text)
    return any(_in_order(squeezed, list(map(_squeezed, spelling))) for spelling in (fragments, *as_json))


def _squeezed(text: str) -> str:
    return _SPACING.sub("", text).casefold()


def _in_order(text: str, fragments: list[str]) -> bool:
    position = 0
    for fragment in fragments:
        position = text.find(fragment, position)
        if position < 0:
            return False
        position += len(fragment)
    return True
