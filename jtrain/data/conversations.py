"""Conversations as OpenAI, ShareGPT and other trainers write them, brought into the form that chat templates read."""

import ast
import contextlib
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jtrain.data.readers import Fields, IsHeader, Record, is_blank, plain_name
from jtrain.errors import UserError

Message = dict[str, Any]

REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")
"""Templates differ in which one they read, so a message with reasoning has them all."""
CONVERSATION_KEYS = ("system", "tools", "functions", "chat_template_kwargs")
"""Fields that are about a whole conversation, wherever they are written."""
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model", "bot", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}

_SHAREGPT_KEYS = {"from": "role", "value": "content"}
# OpenAI's, Axolotl's two, LLaMA-Factory's, ms-swift's two, slime's, and torchtune's, which means the opposite.
_FLAGS = ("weight", "train", "training", "loss_weight", "loss", "loss_scale", "step_loss_mask", "masked")
_FLAG_VALUES = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_OFFSET_FLAGS = ("train_detail", "training_detail")
_MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "audio", "audios")
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text"), ("reasoning", "thinking")
_PART_TEXT_KEYS = ("text", "value", "content", "thinking")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_MOST_LITERAL_CHARACTERS = 1 << 20
# For files with one message in each record:
_SPELLINGS = (("role", "content"), ("from", "value"))
_CONVERSATION_ID = re.compile(
    r"(conversation|conv|convo|chat|dialog|dialogue|session|thread|ticket|episode)_?(id|uuid|no|number|idx|index)?"
)
_POSITION = re.compile(r"(turn|message)_?(no|number|idx|index)|turn(_?id)?")
_LOOK_AHEAD = 20


class Mask(NamedTuple):
    """Text that is flagged as context: a whole message, or some characters of one of its fields."""

    message: int
    field: str | None = None
    start: int = 0
    stop: int = 0


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    variables: Mapping[str, Any] = {}
    """For the template."""
    masks: Sequence[Mask] = ()
    prompt_length: int = 0
    """The number of messages that came as a `prompt`. They are context whatever their role."""

    @property
    def has_system(self) -> bool:
        return bool(self.messages) and self.messages[0]["role"] == "system"

    @property
    def has_only_text(self) -> bool:
        """Whether each message is just a role and its content."""
        return sum(map(len, self.messages)) == 2 * len(self.messages)

    @property
    def flagged(self) -> set[int]:
        """The messages that are context as a whole."""
        return {mask.message for mask in self.masks if mask.field is None}

    def excerpt(self, indices: Sequence[int]) -> "Conversation":
        """A copy with only these messages."""
        new_index = {old: new for new, old in enumerate(indices)}
        return self._replace(
            messages=[self.messages[index] for index in indices],
            masks=[mask._replace(message=new_index[mask.message]) for mask in self.masks if mask.message in new_index],
            prompt_length=sum(index < self.prompt_length for index in indices),
        )

    def with_system(self, text: str | None) -> "Conversation":
        """A copy that begins with this system message, unless it has one of its own."""
        if not text or self.has_system:
            return self
        return self._replace(
            messages=[{"role": "system", "content": text}, *self.messages],
            masks=[mask._replace(message=mask.message + 1) for mask in self.masks],
            prompt_length=self.prompt_length + 1,
        )


def decoded(value: Any, name: str) -> Any:
    """Parses text as JSON or as a Python literal: a spreadsheet's cell holds a list in one of those ways."""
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


def refuse_media(fields: Fields, holder: str) -> None:
    for name in _MEDIA_KEYS:
        if name in fields and not is_blank(fields[name]):
            raise UserError(
                f"{holder} has {name}, and only text can be trained on. Without it, the model would learn to answer "
                "about what it has not seen."
            )


class ConversationReader:
    """Normalises messages one by one, and collects their masks."""

    def __init__(self) -> None:
        self.messages: list[Message] = []
        self.masks: list[Mask] = []
        self.unused: list[str] = []
        """Keys that have no effect."""

    def add(self, written: Fields) -> None:
        role = written.get("role")
        if len(written) == 2 and role in ("user", "assistant", "system") and type(written.get("content")) is str:
            self.messages.append(written)
            return
        message = _with_plain_keys(written)
        refuse_media(message, "a message")
        # A template silently drops a role that it does not know.
        spelled = plain_name(str(message.get("role")))
        if spelled not in ROLES:
            raise UserError(f"a message has the unknown role {message.get('role')!r}. Use one of: {', '.join(ROLES)}.")
        message["role"] = ROLES[spelled]
        is_trained = _pop_flag(message)
        if is_trained and message["role"] != "assistant":
            self.unused.append(f"a flag to train on a {message['role']} message (see data.train_on)")
        calls = [message.pop(name) for name in ("tool_calls", "function_call") if name in message]
        if spelled in ("function_call", "tool_call"):
            calls.append(message.pop("content", None))
        masks = self._read_text(message, calls, is_trained is not False)
        calls = [self._tool_call(call) for listed in calls for call in _listed_calls(listed)]
        if calls:
            message["tool_calls"] = calls
        if "content" not in message and not calls and REASONING not in message:
            raise UserError(f"a message of role {message['role']} has no content. Mend or remove the record.")
        message.setdefault("content", "")
        if spelled == "tool_call" and self._continues_turn(masks):
            turn = self.messages[-1]
            self.messages[-1] = message | turn | {"tool_calls": [*turn.get("tool_calls", ()), *calls]}
            return
        self.messages.append(message)
        self.masks += masks

    def _continues_turn(self, masks: list[Mask]) -> bool:
        """ms-swift writes an assistant's text and each of its calls as a message. They are one turn."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            return False
        return bool(masks) == (Mask(len(self.messages) - 1) in self.masks)

    def _read_text(self, message: Message, calls: list[Any], is_trained: bool) -> list[Mask]:
        """Joins the parts of its content and reasoning, adds to `calls` those among them, and returns its masks."""
        parts: dict[str, list[tuple[str, bool]]] = {"content": [], REASONING: []}
        reasonings = [message.pop(name) for name in REASONING_KEYS if name in message]
        reasonings = [reasoning for reasoning in reasonings if not is_blank(reasoning)]
        if any(reasoning != reasonings[0] for reasoning in reasonings):
            raise UserError(f"a message has different texts under {' or '.join(REASONING_KEYS)}. Keep one.")
        given = [(REASONING, reasonings[0])] if reasonings else []
        given += [("content", message["content"])] if "content" in message else []
        for field, value in given:
            for part in _parts(value, message["role"]):
                flag, kind = _pop_flag(part), part.pop("type", "text")
                is_part_trained = is_trained if flag is None else flag
                text_key = next((key for key in _PART_TEXT_KEYS if key in part), None)
                if kind == "tool_call" and text_key and is_part_trained == is_trained:
                    calls.append(part.pop(text_key))
                elif kind in (*_TEXT_PARTS, *_REASONING_PARTS) and text_key and isinstance(part[text_key], str):
                    home = REASONING if kind in _REASONING_PARTS else field
                    parts[home].append((part.pop(text_key), is_part_trained))
                else:
                    raise UserError(f"a message has a part of type {kind!r}. Only text can be trained on or flagged.")
                self.unused += [f"{key} (of a part)" for key, value in part.items() if not is_blank(value)]
        if given and given[-1][0] == "content":
            message["content"] = "".join(text for text, _ in parts["content"])
        reasoning = "".join(text for text, _ in parts[REASONING])
        if reasoning:
            message |= dict.fromkeys(REASONING_KEYS, reasoning)
        for name in _OFFSET_FLAGS:
            ranges = message.pop(name, None)
            if not is_blank(ranges):
                parts["content"] = _parts_by_offsets(message.get("content", ""), objects(ranges, name), name)
        return self._masks(parts, is_trained, has_calls=any(calls))

    def _masks(self, parts: dict[str, list[tuple[str, bool]]], is_trained: bool, has_calls: bool) -> list[Mask]:
        index, flags = len(self.messages), [flag for listed in parts.values() for text, flag in listed if text.strip()]
        if not any([*flags, is_trained] if has_calls or not flags else flags):
            return [Mask(index)]
        if has_calls and not is_trained:
            raise UserError("a message with tool calls is flagged as context, but a part of it is not. Make two.")
        masks = []
        for field, listed in parts.items():
            start = 0
            for text, flag in listed:
                if text and not flag:
                    masks.append(Mask(index, field, start, start + len(text)))
                start += len(text)
        return masks

    def _tool_call(self, call: dict[str, Any]) -> dict[str, Any]:
        function = call.get("function", call)
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UserError("a tool call has no function name.")
        key = next((key for key in _ARGUMENT_KEYS if function.get(key)), "arguments")
        known = ("id", "type", "index", "function", "name", key)
        self.unused += [
            f"{name} (of a tool call)" for name, value in (call | function).items() if value and name not in known
        ]
        # As a string, the arguments would be quoted a second time by the template.
        arguments = decoded(function.get(key) or {}, "a tool call's arguments")
        function = {name: value for name, value in function.items() if name != key or key == "arguments"}
        outer = call if "function" in call else {"type": "function"} | {k: call[k] for k in ("id",) if k in call}
        return outer | {"function": function | {"arguments": arguments}}


def _with_plain_keys(written: Fields) -> Fields:
    message: Fields = {}
    for name, value in written.items():
        key = _SHAREGPT_KEYS.get(plain_name(name), plain_name(name))
        if value is not None and is_blank(message.get(key)):
            message[key] = value
        elif not is_blank(value) and value != message[key]:
            raise UserError(f"a message has its {key} twice, once as {name}. Keep one.")
    return message


def _pop_flag(fields: Fields) -> bool | None:
    """Whether a message or a part is to be trained on; None if it does not say."""
    verdicts = set()
    for name in _FLAGS:
        value = fields.pop(name, None)
        if is_blank(value):
            continue
        flag = _FLAG_VALUES.get(str(value).strip().lower())
        if flag is None:
            raise UserError(
                f"a message has {name}={str(value)[:40]}, and a turn either trains or does not. "
                "Write 0 to keep it as context, or 1 to train on it."
            )
        verdicts.add(not flag if name == "masked" else flag)
    if len(verdicts) > 1:
        raise UserError("a message has one flag to train on it and another not to. Keep one.")
    return verdicts.pop() if verdicts else None


def _parts(content: Any, role: str) -> list[Fields]:
    if type(content) in (str, int, float):
        return [{"text": str(content)}]
    is_list = isinstance(content, list)
    has_parts = is_list and all(isinstance(part, dict) and ("type" in part or "text" in part) for part in content)
    if role == "tool" and not has_parts and (is_list or isinstance(content, dict)):
        return [{"text": json.dumps(content, ensure_ascii=False, default=str)}]
    if not is_list:
        raise UserError(f"a message's content must be text, not {str(content)[:60]}.")
    return [{plain_name(key): value for key, value in part.items()} for part in objects(content, "content")]


def _parts_by_offsets(content: str, ranges: list[dict[str, Any]], name: str) -> list[tuple[str, bool]]:
    """Axolotl's ranges include their last character. What they leave out is context."""
    parts, done = [], 0
    for entry in ranges:
        first, last, flag = entry.get("begin_offset"), entry.get("end_offset"), _pop_flag(dict(entry))
        if type(first) is not int or type(last) is not int or flag is None or not done <= first <= last:
            raise UserError(f"{name} must list {{begin_offset, end_offset, train}} in order, with no overlap.")
        parts += [(content[done:first], False), (content[first : last + 1], flag)]
        done = last + 1
    return [*parts, (content[done:], False)]


def _listed_calls(calls: Any) -> list[dict[str, Any]]:
    calls = decoded(calls or None, "a tool call") or []
    return objects([calls] if isinstance(calls, dict) else calls, "tool_calls")


def is_message_header(cells: Sequence[str]) -> bool:
    names = set(map(plain_name, cells))
    return any(names.issuperset(spelling) for spelling in _SPELLINGS)


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = {plain_name(name): item for name, item in value.items()}
    return any(text in fields and plain_name(str(fields.get(role))) in ROLES for role, text in _SPELLINGS)


def as_conversations(records: Iterator[Record], is_header: IsHeader) -> Iterator[Record]:
    """Gathers records that are one message each into conversations, in memory. Other records pass unchanged."""
    first = list(itertools.islice(records, _LOOK_AHEAD))
    if not any(_is_bare_message(record.content, is_header) for record in first):
        yield from itertools.chain(first, records)
        return
    rows: list[tuple[str, Fields]] = []
    for place, content in itertools.chain(first, records):
        if not isinstance(content, dict):  # left out, it would leave a gap in a conversation
            raise UserError(f"{place}: {content}")
        fields = {plain_name(name): value for name, value in content.items()}
        if "role" in fields or "from" in fields or "content" in fields:
            rows.append((place, fields))
        else:
            yield Record(place, content)
    column = _id_column([fields for _, fields in rows])
    groups: dict[str, list[tuple[str, Fields]]] = {}
    current = ""
    for place, fields in rows:
        written = fields.pop(column, None) if column else None
        current = current if written in (None, "") else str(written)  # a spreadsheet may have it in the first row only
        groups.setdefault(current, []).append((place, fields))
    for group in groups.values():
        yield Record(group[0][0], _gathered_record([fields for _, fields in group]))


def _is_bare_message(content: Any, is_header: IsHeader) -> bool:
    """A record that is an example without its `content`, as with a prompt and a completion, is not one."""
    return is_message(content) and not is_header([name for name in content if plain_name(name) != "content"])


def _id_column(rows: Sequence[Fields]) -> str | None:
    names = dict.fromkeys(name for row in rows for name in row)
    for name in names:
        if _CONVERSATION_ID.fullmatch(name):
            return name
    # A plain id is the message's own, unless it repeats.
    ids = [str(row["id"]) for row in rows if row.get("id") not in (None, "")]
    return "id" if len(set(ids)) < len(ids) else None


def _gathered_record(rows: list[Fields]) -> Fields | UserError:
    position = next((name for name in rows[0] if _POSITION.fullmatch(name)), None)
    if position and all(str(row.get(position)).isdecimal() for row in rows):
        numbers = [int(row.pop(position)) for row in rows]
        if numbers != sorted(numbers) and len(set(numbers)) < len(numbers):
            return UserError(f"{position} repeats, as if of several conversations. Add a column conversation_id.")
        rows = [rows[index] for index in sorted(range(len(rows)), key=numbers.__getitem__)]
    record: Fields = {"messages": []}
    for row in rows:
        # A table gives each message the columns of all.
        message = {
            name: value for name, value in row.items() if value not in (None, "") or name in ("content", "value")
        }
        for name in CONVERSATION_KEYS:
            if name in message:
                value = message.pop(name)
                if record.setdefault(name, value) != value:
                    return UserError(f"the messages of one conversation differ in {name}. Make it the same in all.")
        record["messages"].append(message)
    return record
