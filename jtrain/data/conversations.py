"""Conversations in OpenAI's and ShareGPT's forms, brought into the one that chat templates read."""

import ast
import contextlib
import json
from typing import Any, NamedTuple

from jtrain.data.record import plain_name
from jtrain.errors import UserError

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation"), "tool"),
}
_SHAREGPT_KEYS = {"from": "role", "value": "content"}
_MOST_LITERAL_CHARACTERS = 1 << 20


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


def conversation(messages: Any, system: Any = None, tools: Any = None) -> Conversation:
    turns = [_message(message) for message in objects(messages, "messages")]
    if system and not (turns and turns[0]["role"] == "system"):
        turns.insert(0, {"role": "system", "content": _content(system)})
    return Conversation(turns, objects(tools, "tools") or None if tools else None)


def decoded(value: Any, name: str) -> Any:
    """A spreadsheet's cell holds a list as text: in JSON, or from pandas as Python writes it."""
    if not isinstance(value, str):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return json.loads(json.dumps(ast.literal_eval(value[:_MOST_LITERAL_CHARACTERS])))
    raise UserError(f"{name} is text that is not valid JSON. Mend or remove the record.")


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = decoded(value, name)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(f"{name} must be a list of JSON objects.")
    return value


def _message(written: dict[str, Any]) -> dict[str, Any]:
    names = map(plain_name, written)
    message = {
        _SHAREGPT_KEYS.get(n, n): value for n, value in zip(names, written.values(), strict=True) if value is not None
    }
    # A template drops a role that it does not know, without a word.
    spelled = plain_name(str(message.get("role")))
    if spelled not in ROLES:
        raise UserError(f"a message has the unknown role {message.get('role')!r}. Use one of: {', '.join(ROLES)}.")
    role = message["role"] = ROLES[spelled]
    if message.pop("weight", 1) != 1:
        raise UserError("a message has a weight other than 1, and every assistant turn is trained on. Remove it.")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if spelled == "function_call":
        calls = message.pop("content", None)
    if calls := decoded(calls or None, "a tool call"):
        message["tool_calls"] = [
            _tool_call(call) for call in objects([calls] if isinstance(calls, dict) else calls, "tool_calls")
        ]
        message.setdefault("content", "")
    if "content" not in message:
        raise UserError(f"a message of role {role} has no content. Mend or remove the record.")
    is_data = role == "tool" and isinstance(message["content"], dict)
    message["content"] = json.dumps(message["content"], ensure_ascii=False) if is_data else _content(message["content"])
    return message


def _content(content: Any) -> str:
    if type(content) in (str, int, float):
        return str(content)
    if not isinstance(content, list):
        raise UserError(f"a message's content must be text, not {str(content)[:60]}.")
    for part in objects(content, "content"):
        if part.get("type", "text") != "text" or not isinstance(part.get("text"), str):
            raise UserError(f"a message has a part of type {part.get('type')!r}. Only text can be trained on.")
    return "".join(part["text"] for part in content)


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError("a tool call has no function name.")
    # As a string, the arguments would be quoted a second time by the template.
    function = function | {"arguments": decoded(function.get("arguments") or {}, "a tool call's arguments")}
    return (call if "function" in call else {"type": "function"}) | {"function": function}
