"""Recognising what a record holds."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jtrain.data.conversations import Conversation, conversation, decoded, objects
from jtrain.data.record import Fields, plain_name
from jtrain.errors import UserError, suggest

IGNORED_LABEL = -100


class Text(NamedTuple):
    text: str


class Tokens(NamedTuple):
    ids: np.ndarray
    is_target: np.ndarray


class Completion(NamedTuple):
    prompt: str
    reply: str
    system: str = ""


Example = Text | Tokens | Completion | Conversation


class Form(NamedTuple):
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


# The first that a record has, with a value in its first field, counts.
_FORMS = (
    Form("token ids", ("input_ids",), ("labels", "attention_mask")),
    Form("messages", ("messages",), ("system", "tools")),
    *(Form("ShareGPT", (turns,), ("system", "tools")) for turns in ("conversations", "conversation")),
    *(Form("Alpaca", ("instruction", reply), ("input", "context", "system")) for reply in ("output", "response")),
    *(
        Form("prompt and completion", pair, ("system", "tools"))
        for pair in (("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("input", "output"))
    ),
    *(Form("text", (field,)) for field in ("text", "content", "code")),
)


@dataclass(frozen=True)
class Columns:
    input: str | None = None
    output: str | None = None

    @functools.cached_property
    def forms(self) -> tuple[Form, ...]:
        named = tuple(plain_name(name) for name in (self.input, self.output) if name)
        return (Form("prompt and completion" if self.output else "text", named),) if named else _FORMS

    def is_header(self, cells: list[str]) -> bool:
        names = set(map(plain_name, cells))
        return any(names.issuperset(form.required) for form in self.forms)


class Recognised(NamedTuple):
    form: str
    example: Example | None
    """None if it is empty."""
    unused: list[str]


def recognise(written: Fields, columns: Columns) -> Recognised:
    fields = {plain_name(name): value for name, value in written.items()}
    if len(fields) < len(written):
        fields = _without_twins(written)
    present = [form for form in columns.forms if form.required[0] in fields and form.required[-1] in fields]
    form = next((form for form in present if not _is_blank(fields[form.required[0]])), present[0] if present else None)
    if form is None:
        if all(map(_is_blank, fields.values())):
            return Recognised("", None, [])
        raise _unrecognised(written, fields, columns)
    unused = [name for name in fields if name not in form.required and name not in form.optional]
    return Recognised(form.name, None if _is_blank(fields[form.required[-1]]) else _example(form, fields), unused)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str | list) and not value)


def _without_twins(written: Fields) -> Fields:
    fields: Fields = {}
    for name, value in written.items():
        if _is_blank(fields.get(plain_name(name))):
            fields[plain_name(name)] = value
        elif not _is_blank(value):
            raise UserError(f"two fields are called {plain_name(name)}, but for case or spaces. Rename one.")
    return fields


def _unrecognised(written: Fields, fields: Fields, columns: Columns) -> UserError:
    for key, name in (("data.input_column", columns.input), ("data.output_column", columns.output)):
        if name and plain_name(name) not in fields:
            return UserError(f"the record has no field {name}, which {key} names. {suggest(name, written)}")
    return UserError(
        f"the record is in no known form; it has only {', '.join(written)}. If a field is missing, mend the record. "
        "Otherwise name the fields with data.input_column and data.output_column."
    )


def _example(form: Form, fields: Fields) -> Example:
    first, *rest = form.required
    extra = {name: fields[name] for name in form.optional if not _is_blank(fields.get(name))}
    if form.name == "token ids":
        return _tokens({first: fields[first]} | extra)
    if form.name == "text":
        return Text(_text(fields, first))
    if not rest:
        return conversation(fields[first], **extra)
    if isinstance(fields[first], list):  # TRL's prompt and completion, each a list of messages
        return conversation([*objects(fields[first], first), *objects(fields[rest[0]], rest[0])], **extra)
    prompt = "\n\n".join(_text(fields, name) for name in (first, *(n for n in ("input", "context") if n in extra)))
    reply, system = _text(fields, rest[0]), _text(extra, "system")
    if "tools" in extra:
        return conversation([{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}], **extra)
    return Completion(prompt, reply, system)


def _text(fields: Fields, name: str) -> str:
    value = fields.get(name)
    if value is None or type(value) in (str, int, float):
        return "" if value is None else str(value)
    raise UserError(f"{name} must be text, not {str(value)[:60]}. Mend or remove the record.")


def _tokens(fields: Fields) -> Tokens:
    arrays = {}
    for name, value in fields.items():
        value = decoded(value, name)
        if not isinstance(value, np.ndarray) and not (
            isinstance(value, list) and set(map(type, value)) <= {int, float}
        ):
            raise UserError(f"{name} must be a list of whole numbers.")
        numbers = np.asarray(value, np.float64)  # pandas turns a column with a gap into floats
        if numbers.ndim != 1 or not (np.abs(numbers) < 2**53).all() or (numbers % 1).any():
            raise UserError(f"{name} must be a list of whole numbers.")
        arrays[name] = numbers.astype(np.int64)
        if len(arrays[name]) != len(arrays["input_ids"]):
            raise UserError(f"{name} must be as long as input_ids.")
    is_real = arrays["attention_mask"] != 0 if "attention_mask" in arrays else slice(None)
    ids, labels = arrays["input_ids"][is_real], arrays.get("labels", arrays["input_ids"])[is_real]
    if ((labels != ids) & (labels != IGNORED_LABEL)).any():
        raise UserError(f"each label must equal its input id, or be {IGNORED_LABEL}. Do not shift the labels.")
    return Tokens(ids, labels != IGNORED_LABEL)
