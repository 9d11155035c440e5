"""Recognising what a record holds."""

import json
from dataclasses import dataclass
from typing import Any, NamedTuple

from jtrain.errors import UserError, suggest

IGNORED_LABEL = -100

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "tool": "tool",
}


class Text(NamedTuple):
    text: str


class Tokens(NamedTuple):
    ids: list[int]
    is_target: list[bool]


class Completion(NamedTuple):
    prompt: str
    reply: str


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None


Example = Text | Tokens | Completion | Conversation


@dataclass(frozen=True)
class Columns:
    input: str | None = None
    output: str | None = None


def recognise(fields: dict[str, Any], columns: Columns) -> Example:
    if columns.input:
        prompt = _column(fields, columns.input, "data.input_column")
        return (
            Completion(prompt, _column(fields, columns.output, "data.output_column"))
            if columns.output
            else Text(prompt)
        )
    if fields.get("input_ids") is not None:
        return _tokens(fields["input_ids"], fields.get("labels"), fields.get("attention_mask"))
    if fields.get("messages") is not None:
        messages = [_message(message) for message in _objects(fields["messages"], "messages")]
        return Conversation(messages, _objects(fields["tools"], "tools") if fields.get("tools") else None)
    if "text" in fields:
        return Text(_column(fields, "text", "text"))
    raise UserError(
        f"the record has no text, messages or input_ids, only: {', '.join(fields) or 'nothing'}. "
        "Name its fields with data.input_column and data.output_column."
    )


def _column(fields: dict[str, Any], name: str, key: str) -> str:
    if name not in fields:
        raise UserError(f"the record has no field {name}, which {key} names. {suggest(name, fields)}")
    value = fields[name]
    if type(value) in (int, float):
        return str(value)
    if not isinstance(value, str):
        raise UserError(f"{name} must be text, not {json.dumps(value)[:60]}. Mend or remove the record.")
    return value


def _tokens(ids: Any, labels: Any, attention_mask: Any) -> Tokens:
    for name, values in (("input_ids", ids), ("labels", labels), ("attention_mask", attention_mask)):
        if values is None:
            continue
        if not isinstance(values, list) or any(type(value) is not int for value in values):
            raise UserError(f"{name} must be a list of whole numbers.")
        if len(values) != len(ids):
            raise UserError(f"{name} must be as long as input_ids.")
    pairs = list(zip(ids, labels or ids, strict=True))
    if attention_mask:
        pairs = [pair for pair, is_real in zip(pairs, attention_mask, strict=True) if is_real]
    if any(label not in (token, IGNORED_LABEL) for token, label in pairs):
        raise UserError(f"each label must equal its input id, or be {IGNORED_LABEL}. Do not shift the labels.")
    return Tokens([token for token, _ in pairs], [label != IGNORED_LABEL for _, label in pairs])


def _decoded(value: Any, name: str) -> Any:
    """Exporters often store nested JSON as a string."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise UserError(f"{name} is text that is not valid JSON. Mend or remove the record.") from None


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = _decoded(value, name)
    if not isinstance(value, list) or not all(isinstance(item, dict) for item in value):
        raise UserError(f"{name} must be a list of JSON objects.")
    return value


def _message(message: dict[str, Any]) -> dict[str, Any]:
    # A template drops a role that it does not know, without a word.
    role = _ROLES.get(str(message.get("role")).strip().lower())
    if role is None:
        raise UserError(f"a message has the unknown role {message.get('role')!r}. Use one of: {', '.join(_ROLES)}.")
    result = {name: value for name, value in message.items() if value is not None} | {"role": role}
    if calls := result.pop("tool_calls", None):
        result["tool_calls"] = [_tool_call(call) for call in _objects(calls, "tool_calls")]
        result.setdefault("content", "")
    if "content" not in result:
        raise UserError(f"a message of role {role} has no content. Mend or remove the record.")
    return result | {"content": _content(result["content"])}


def _content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise UserError(f"a message's content must be text, not {json.dumps(content)[:60]}.")
    for part in _objects(content, "content"):
        if part.get("type", "text") != "text" or not isinstance(part.get("text"), str):
            raise UserError(f"a message has a part of type {part.get('type')!r}. Only text can be trained on.")
    return "".join(part["text"] for part in content)


def _tool_call(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError("a tool call has no function name.")
    # As a string, the arguments would be quoted a second time by the template.
    function = function | {"arguments": _decoded(function.get("arguments") or {}, "a tool call's arguments")}
    return (call if "function" in call else {"type": "function"}) | {"function": function}
