"""Whether a template has kept the text of a conversation. It may trim, escape and re-space it, but not drop it."""

import json
import re
from collections.abc import Iterator
from typing import Any

from jtrain.data.conversations import REASONING, Message
from jtrain.errors import UserError

# Templates take these apart or out, and write their own.
_THINKING_MARKS = re.compile(r"</?think>|/(?:no_?)?think\b")
_SPACING = re.compile(r"[\s\\]+")


def lost_from_turn(turn: Message, written: str) -> str | None:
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
