"""Recognising a record's form (messages, ShareGPT, Alpaca, text, ...) by its fields, and making an example of it.

A new form is a line in `_FORMS`. Unless it is text, messages, or a prompt and a reply, it needs a branch in `_example`.
"""

import functools
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jtrain.config.schema import is_template_variable
from jtrain.data.conversations import ROLES, Conversation, ConversationReader, decoded, objects, refuse_media
from jtrain.data.readers import Fields, is_blank, plain_name
from jtrain.errors import UserError, suggest

_IGNORED_LABEL = -100
NO_TARGET_REASON = "empty, or with no reply"
FLAGGED_REASON = "flagged as not to be trained on"
PROMPTS_ADVICE = "Prompts with no replies suit objective.name=grpo, or distill with objective.on_policy=true."
PAIR_FIELDS = (("chosen", "rejected"), ("chosen_response", "rejected_response"))

_PAIR = "prompt and completion"
_TOKEN_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
CHAT_FIELDS = ("system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs")
_PASSAGES = ("input", "context")
_VERDICTS = ("label", "kto_tag", "chosen")
_MESSAGES_AS_TEXT = re.compile(rf"""\s*\[\s*\{{.*?["'](role|from)["']\s*:\s*["']({"|".join(ROLES)})["']""", re.I | re.S)


class Text(NamedTuple):
    text: str


class Tokens(NamedTuple):
    ids: np.ndarray
    is_target: np.ndarray


class Completion(NamedTuple):
    prompt: str
    reply: str

    def as_conversation(self) -> Conversation:
        return Conversation([{"role": "user", "content": self.prompt}, {"role": "assistant", "content": self.reply}])


class Continuation(Completion):
    """Plain text, even for a model with a chat template."""


class LeftOut(NamedTuple):
    reason: str


Example = Text | Tokens | Completion | Conversation | LeftOut


class Form(NamedTuple):
    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()


def _pairs(*pairs: str) -> list[Form]:
    return [Form(_PAIR, tuple(pair.split()), ("context", *CHAT_FIELDS)) for pair in pairs]


# A record takes the first form whose required fields it has, with a value in the first of them.
_FORMS = (
    Form("token ids", ("input_ids",), ("labels", "attention_mask", "position_ids", "seq_lengths", *_TOKEN_MASKS)),
    Form("messages", ("messages",), CHAT_FIELDS),
    *(Form("ShareGPT", (turns,), CHAT_FIELDS) for turns in ("conversations", "conversation")),
    *(Form("Alpaca", ("instruction", reply), (*_PASSAGES, *CHAT_FIELDS)) for reply in ("output", "response")),
    *_pairs("prompt completion", "prompt response", "question answer", "input output"),
    *(Form("text", (field,)) for field in ("text", "content", "code")),
    *_pairs("query response", "question response", "query answer", "prompt output", "problem solution"),
)
_PROMPTS_ALONE = (
    Form("Alpaca", ("instruction",), (*_PASSAGES, *CHAT_FIELDS)),
    *_pairs("prompt", "question", "query", "problem", "input"),
)
"""What can be answered besides, though not trained on."""
_FORMS_FOR_REWARDS = (
    *_pairs("prompt answer", "problem answer"),
    *_FORMS,
    *_pairs("prompt solution", "question solution"),
)
"""A final answer comes before a worked solution."""
_NO_REPLY = "\0reply"  # the name of a field that no record has


@dataclass(frozen=True)
class Columns:
    """`data.input_column` and `data.output_column`, which replace the known forms."""

    input: str | None = None
    output: str | None = None
    expected: str = ""
    """What the objective takes, unless it is examples: `pairs` or `prompts`."""

    @functools.cached_property
    def forms(self) -> tuple[Form, ...]:
        named = tuple(plain_name(name) for name in (self.input, self.output) if name)
        form = Form(_PAIR if self.output else "text", named)
        return (form,) if named else _FORMS

    def is_header(self, cells: list[str]) -> bool:
        names = set(map(plain_name, cells))
        return any(map(names.issuperset, (*PAIR_FIELDS, *(form.required for form in self.forms))))

    @functools.cached_property
    def prompts_alone(self) -> tuple[Form, ...]:
        return (Form(_PAIR, (plain_name(self.input),), CHAT_FIELDS),) if self.input else _PROMPTS_ALONE

    def is_header_of_prompts(self, cells: list[str]) -> bool:
        names = set(map(plain_name, cells))
        return self.is_header(cells) or any(names.issuperset(form.required) for form in self.prompts_alone)


class Recognised(NamedTuple):
    form: str
    example: Example
    unused: list[str]
    """The keys that have a value and no effect."""


def recognise(written: Fields, columns: Columns) -> Recognised:
    fields = {plain_name(name): value for name, value in written.items()}
    if len(fields) < len(written):
        fields = merge_duplicate_fields(written)
    present = _forms_among(tuple(fields), columns)
    form = next((form for form in present if not is_blank(fields[form.required[0]])), present[0] if present else None)
    if form is None:
        if all(map(is_blank, fields.values())):
            return Recognised("", LeftOut(NO_TARGET_REASON), [])
        raise _unrecognised(written, fields, columns)
    if columns.input and holds_messages(fields[form.required[0]]):
        optional = tuple(name for name in CHAT_FIELDS if name not in form.required)
        form = Form(_PAIR if columns.output else "messages", form.required, optional)
    others = {name: value for name, value in fields.items() if name not in form.required and not is_blank(value)}
    extra = {
        name: others.pop(name) for name in form.optional if name in others and not _is_namesake(name, others[name])
    }
    if others and form.optional:  # not plain text, nor two texts that the user has picked
        refuse_media(others, "the record")
    if others and form.name != "text" and not _is_good_example(form, fields, others):
        return Recognised(form.name, LeftOut(FLAGGED_REASON), [])
    if is_blank(fields[form.required[-1]]):
        return Recognised(form.name, LeftOut(NO_TARGET_REASON), list(others))
    reader = ConversationReader()
    example = _example(form, fields, extra, reader)
    return Recognised(form.name, example, [*others, *reader.unused])


def recognise_prompt(written: Fields, columns: Columns) -> tuple[Example, bool]:
    """The example of a record that is to be answered, and whether its prompt is written as messages.

    Unlike in training, its reply may be missing, and is then empty; and no label leaves it out.
    """
    fields = merge_duplicate_fields(written)
    present = [form for form in _forms_among(tuple(fields), columns) if not is_blank(fields[form.required[0]])]
    alone = [form for form in columns.prompts_alone if not is_blank(fields.get(form.required[0]))]
    # A column that is named alone holds text to train on. Here it holds what is asked.
    whole = [form for form in present if form.name != "text" or not columns.input]
    is_conversation = bool(whole) and len(whole[0].required) == 1 and whole[0].name != "text"
    if columns.expected == "prompts" and alone and (alone[0].required == ("prompt",) or not is_conversation):
        whole = _with_answer(alone[0], fields, columns)
    if not whole and not alone:
        known = [*columns.forms, *columns.prompts_alone]
        if not fields or any(form.required[0] in fields for form in known):
            raise UserError("the record's prompt is empty. Mend or remove the record.")
        raise _unrecognised(written, fields, columns)
    form = (whole or alone)[0]
    has_messages = form.name != "token ids" and holds_messages(fields[form.required[0]])
    if has_messages and columns.input:
        form = form._replace(optional=tuple(name for name in CHAT_FIELDS if name not in form.required))
    if not whole and has_messages:
        form = form._replace(name="messages")
    elif not whole or is_blank(fields[form.required[-1]]):
        form, fields[_NO_REPLY] = form._replace(required=(form.required[0], _NO_REPLY)), ""
    others = {name: value for name, value in fields.items() if name not in form.required and not is_blank(value)}
    if form.optional:
        refuse_media(others, "the record")
    extra = {name: others[name] for name in form.optional if name in others and not _is_namesake(name, others[name])}
    return _example(form, fields, extra, ConversationReader()), has_messages


def _with_answer(alone: Form, fields: Fields, columns: Columns) -> list[Form]:
    """The forms that give this prompt a reply. Any other field, such as a list of tests, is only for the rewards."""

    def is_reply(value: Any) -> bool:
        first = value[0] if isinstance(value, list) and value else value
        is_message = isinstance(first, dict) and ("role" in first or "from" in first)
        return is_message or (type(value) in (str, int, float) and not is_blank(value))

    forms = columns.forms if columns.input else _FORMS_FOR_REWARDS
    return [form for form in forms if form.required[:-1] == alone.required and is_reply(fields.get(form.required[-1]))]


@functools.lru_cache(maxsize=256)
def _forms_among(names: tuple[str, ...], columns: Columns) -> list[Form]:
    return [form for form in columns.forms if all(name in names for name in form.required)]


def holds_messages(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, str) and bool(_MESSAGES_AS_TEXT.match(value)))


def _is_namesake(name: str, value: Any) -> bool:
    """Whether a field only shares the name of a chat field, as a patient's `history` in prose does."""
    return name in ("history", "functions") and isinstance(value, str) and not value.lstrip().startswith("[")


def merge_duplicate_fields(written: Fields) -> Fields:
    fields: Fields = {}
    for name, value in written.items():
        if is_blank(fields.get(plain_name(name))):
            fields[plain_name(name)] = value
        elif not is_blank(value):
            raise UserError(f"two fields are called {plain_name(name)}, but for case or spaces. Rename one.")
    return fields


def _unrecognised(written: Fields, fields: Fields, columns: Columns) -> UserError:
    for key, name in (("data.input_column", columns.input), ("data.output_column", columns.output)):
        if name and plain_name(name) not in fields:
            return UserError(f"the record has no field {name}, which {key} names. {suggest(name, written)}")
    if "chosen" in fields:
        return _preference_error(fields)
    if any("chosen" in name for name in fields):
        return UserError("the record is a preference pair, which suits objective.name=dpo, simpo or orpo.")
    is_prompt = any(form.required[0] in fields for form in _PROMPTS_ALONE)
    return UserError(
        f"the record is in no known form; it has only {', '.join(written)}. If a field is missing, mend the record. "
        "Otherwise name the fields with data.input_column and data.output_column."
        + (f" {PROMPTS_ADVICE}" if is_prompt else "")
    )


def _is_good_example(form: Form, fields: Fields, others: Fields) -> bool:
    """False if a label or a weight says not to train on the record. Takes the labels it reads out of `others`."""
    reply = fields[form.required[-1]]
    # The supervised part of a preference data set repeats the chosen reply in a usual form.
    if form.optional and "chosen" in others and not isinstance(others["chosen"], bool) and others["chosen"] != reply:
        raise _preference_error(fields)
    is_good = not is_flagged(others)
    for name in _VERDICTS:
        if str(others.get(name)).strip().lower() in ("true", "false"):
            del others[name]
    return is_good


def is_flagged(fields: Fields) -> bool:
    """Whether a label or a weight says that the record's reply is a bad one."""
    values = {plain_name(name): value for name, value in fields.items()}
    has_verdict = any(str(values.get(name)).strip().lower() == "false" for name in _VERDICTS)
    return has_verdict or str(values.get("weight")) in ("0", "0.0")


def _preference_error(fields: Fields) -> UserError:
    prompts = [name for name in ("prompt", "conversations", "messages", "instruction", "question") if name in fields]
    is_whole = not prompts or (isinstance(fields["chosen"], list) and len(fields["chosen"]) > 1)
    keys = "data.input_column=chosen" if is_whole else f"data.input_column={prompts[0]} and data.output_column=chosen"
    return UserError(
        "the record is a preference pair, which suits objective.name=dpo, simpo or orpo. To train on its chosen reply "
        f"alone, set {keys}."
    )


def _example(form: Form, fields: Fields, extra: Fields, reader: ConversationReader) -> Example:
    first, *rest = form.required
    if form.name == "token ids":
        return _tokens({first: fields[first]} | extra)
    if form.name == "text":
        return Text(_text(fields, first))
    if not rest:
        return _conversation(reader, [], objects(fields[first], first), extra)
    passages = [name for name in _PASSAGES if name in extra]
    prompt = _messages(fields, first)
    # A reply to a plain question may well be JSON text that looks like messages.
    reply = None if prompt is None and isinstance(fields[rest[0]], str) else _messages(fields, rest[0])
    if prompt is None:
        question = "\n\n".join([_text(fields, first), *(_passage(extra, name) for name in passages)])
        if reply is None and len(extra) == len(passages):
            return Completion(question, _text(fields, rest[0]))
        prompt = [{"role": "user", "content": question}]
    else:
        reader.unused += passages
    return _conversation(reader, prompt, reply or [{"role": "assistant", "content": _text(fields, rest[0])}], extra)


def _messages(fields: Fields, name: str) -> list[Fields] | None:
    """The messages in a field, or None if it is text."""
    value = fields[name]
    if isinstance(value, dict) and ("role" in value or "from" in value):
        return [value]
    return objects(value, name) if holds_messages(value) else None


def _conversation(reader: ConversationReader, prompt: list[Fields], rest: list[Fields], extra: Fields) -> Conversation:
    history = _history(extra["history"]) if "history" in extra else []
    for message in (*history, *prompt):
        reader.add(message)
    # The replies of a history are targets, as in LLaMA-Factory. Those of a prompt are not, as in TRL.
    has_replies = any(message["role"] == "assistant" for message in reader.messages[len(history) :])
    prompt_length = len(reader.messages) if has_replies else 0
    for message in rest:
        reader.add(message)
    conversation = Conversation(reader.messages, masks=reader.masks, prompt_length=prompt_length)
    if not extra:
        return conversation
    if history and reader.messages[len(history)]["role"] == "system":
        order = [len(history), *range(len(history)), *range(len(history) + 1, len(reader.messages))]
        conversation = conversation.excerpt(order)
    system = _text({"system": _one_of(extra, "system", "system_prompt")}, "system")
    if system and conversation.has_system and conversation.messages[0]["content"] != system:
        reader.unused.append("system (beside a system message)")
    return conversation._replace(tools=_tools(extra), variables=_variables(extra)).with_system(system)


def _one_of(extra: Fields, name: str, other: str) -> Any:
    if name in extra and other in extra and extra[name] != extra[other]:
        raise UserError(f"the record has both {name} and {other}, and they differ. Keep one.")
    return extra.get(name, extra.get(other))


def _history(history: Any) -> list[Fields]:
    """Earlier turns: messages, or LLaMA-Factory's pairs of a question and its answer."""
    history = decoded(history, "history")
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        roles = ("user", "assistant")
        return [{"role": role, "content": text} for pair in history for role, text in zip(roles, pair, strict=True)]
    if isinstance(history, list) and all(isinstance(message, dict) for message in history):
        return history
    raise UserError("history must be a list of [question, answer] pairs, or of messages. Mend or rename it.")


def _tools(extra: Fields) -> list[dict[str, Any]] | None:
    tools = objects(extra.get("tools", []), "tools")
    for function in objects(extra.get("functions", []), "functions"):  # OpenAI's older form
        tool = function if "function" in function else {"type": "function", "function": function}
        if tool not in tools:
            tools = [*tools, tool]
    return tools or None


def _variables(extra: Fields) -> Fields:
    variables = decoded(extra.get("chat_template_kwargs", {}), "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise UserError("chat_template_kwargs must be a JSON object.")
    for name in variables:
        if not is_template_variable(name) and name != "documents":
            raise UserError(f"chat_template_kwargs cannot set {name!r}. Give a variable such as enable_thinking.")
    return {name: value for name, value in variables.items() if value is not None}


def _passage(fields: Fields, name: str) -> str:
    value = fields[name]
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n\n".join(value)
    if isinstance(value, list | dict):
        raise UserError(
            f"{name} must be text, or a list of texts. To train without it, name the prompt and the reply with "
            "data.input_column and data.output_column."
        )
    return _text(fields, name)


def _text(fields: Fields, name: str) -> str:
    value = fields.get(name)
    if value is None or type(value) in (str, int, float):
        return "" if value is None else str(value)
    raise UserError(f"{name} must be text, not {str(value)[:60]}. Mend or remove the record.")


def _tokens(fields: Fields) -> Tokens:
    arrays = {name: _whole_numbers(value, name) for name, value in fields.items()}
    is_packed = len(arrays.pop("seq_lengths", ())) > 1
    for name, array in arrays.items():
        if len(array) != len(arrays["input_ids"]):
            raise UserError(f"{name} must be as long as input_ids.")
    if "attention_mask" in arrays:
        is_packed |= arrays["attention_mask"].max(initial=0) > 1
        arrays = {name: array[arrays["attention_mask"] != 0] for name, array in arrays.items()}
    if is_packed or (np.diff(arrays.get("position_ids", [])) != 1).any():
        raise UserError("the record is several sequences packed into one. Write one record for each.")
    ids = arrays["input_ids"]
    labels = arrays.get("labels", ids)
    if ((labels != ids) & (labels != _IGNORED_LABEL)).any():
        raise UserError(f"each label must equal its input id, or be {_IGNORED_LABEL}. Do not shift the labels.")
    is_target = labels != _IGNORED_LABEL
    for name in (name for name in _TOKEN_MASKS if name in arrays):
        if not np.isin(arrays[name], (0, 1)).all():
            raise UserError(f"{name} must be 1 for a target and 0 for the other tokens.")
        is_target &= arrays[name] == 1
    return Tokens(ids, is_target)


def _whole_numbers(value: Any, name: str) -> np.ndarray:
    value = decoded(value, name)
    kinds = {int, float, bool} if "mask" in name else {int, float}
    if isinstance(value, np.ndarray) or (isinstance(value, list) and set(map(type, value)) <= kinds):
        numbers = np.asarray(value, np.float64)  # pandas turns a column with a gap into floats
        if numbers.ndim == 1 and (np.abs(numbers) < 2**53).all() and not (numbers % 1).any():
            return numbers.astype(np.int64)
    raise UserError(f"{name} must be a list of whole numbers.")
