"""Files that hold a message in each record, where most hold a conversation."""

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jtrain.data.conversations import ROLES
from jtrain.data.record import Fields, IsHeader, Record, plain_name
from jtrain.errors import UserError

CONVERSATION_KEYS = ("system", "tools", "functions", "chat_template_kwargs")
"""Those that are about a whole conversation, wherever they are written."""

_SPELLINGS = (("role", "content"), ("from", "value"))
_CONVERSATION_ID = re.compile(
    r"(conversation|conv|convo|chat|dialog|dialogue|session|thread|ticket|episode)_?(id|uuid|no|number|idx|index)?"
)
_POSITION = re.compile(r"(turn|message)_?(no|number|idx|index)|turn(_?id)?")
_LOOK_AHEAD = 20


def is_message_header(cells: Sequence[str]) -> bool:
    names = set(map(plain_name, cells))
    return any(names.issuperset(spelling) for spelling in _SPELLINGS)


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = {plain_name(name): item for name, item in value.items()}
    return any(text in fields and plain_name(str(fields.get(role))) in ROLES for role, text in _SPELLINGS)


def as_conversations(records: Iterator[Record], is_header: IsHeader) -> Iterator[Record]:
    """The records as they are, unless they are bare messages. Those are gathered, in memory."""
    first = list(itertools.islice(records, _LOOK_AHEAD))
    if not any(_is_bare_message(record.content, is_header) for record in first):
        yield from first
        yield from records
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
        yield Record(group[0][0], _conversation([fields for _, fields in group]))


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


def _conversation(rows: list[Fields]) -> Fields | UserError:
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
