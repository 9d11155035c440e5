"""The names under which a record's fields are stored, kept apart from their names in the code.

A field of a dataclass or a named tuple is declared as `hidden_size: Annotated[int, StoredAs("width")]`. The field may
be renamed or moved. The string may not, because users' checkpoints hold it.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

Record = TypeVar("Record")


class StoredAs(NamedTuple):
    name: str


def stored_names(record_type: type) -> dict[str, str]:
    """The stored name of each field. It is empty for a type that is no such record."""
    classes = reversed(getattr(record_type, "__mro__", ()))
    hints = {field: hint for cls in classes for field, hint in getattr(cls, "__annotations__", {}).items()}
    notes = {field: getattr(hint, "__metadata__", [None])[0] for field, hint in hints.items()}
    names = {field: note.name for field, note in notes.items() if isinstance(note, StoredAs)}
    if names and names.keys() != hints.keys():
        raise TypeError(f"{record_type.__name__}.{min(hints.keys() - names.keys())} needs a StoredAs name.")
    return names


def to_stored(record: Any) -> Any:
    """The record as a dict under its stored names, and so each record among its fields. Nothing is copied."""
    names = stored_names(type(record))
    return {name: to_stored(getattr(record, field)) for field, name in names.items()} if names else record


def from_stored(record_type: type[Record], stored: Mapping[str, Any]) -> Record:
    """The inverse of `to_stored`. A field that is newer than `stored` takes its default."""
    values = {field: stored[name] for field, name in stored_names(record_type).items() if name in stored}
    for field, value in values.items():
        field_type = record_type.__annotations__[field].__origin__
        if stored_names(field_type):
            values[field] = from_stored(field_type, value)
    return record_type(**values)
