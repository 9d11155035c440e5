"""Preference pairs: their record forms, and their documents, each of which is a prompt and then both replies.

A pair is read as two ordinary records that differ only in the reply, so it takes all that those take.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jtrain.data.chat_template import common_length
from jtrain.data.conversations import ROLES, Conversation, decoded, objects, refuse_media
from jtrain.data.documents import Document, RecordCounts
from jtrain.data.readers import Fields, is_blank, plain_name
from jtrain.data.record_forms import (
    CHAT_FIELDS,
    FLAGGED_REASON,
    NO_TARGET_REASON,
    PAIR_FIELDS,
    Columns,
    Completion,
    Continuation,
    Example,
    LeftOut,
    holds_messages,
    is_flagged,
    merge_duplicate_fields,
    recognise,
    recognise_prompt,
)
from jtrain.errors import UserError, suggest

EQUAL_REASON = "pairs of two equal replies"

_NO_PROMPT = "the pair has no prompt, and its replies begin differently. Name it with data.input_column."
_PROMPTS = (
    "prompt",
    "conversations",
    "conversation",
    "messages",
    "instruction",
    "question",
    "query",
    "problem",
    "input",
)
_IDS = (("prompt_ids", "chosen_ids", "rejected_ids"), ("prompt_input_ids", "chosen_input_ids", "rejected_input_ids"))


class Pair(NamedTuple):
    form: str
    examples: tuple[Example, Example]
    """The chosen and the rejected."""
    unused: list[str]


def is_pair(written: Fields, columns: Columns) -> bool:
    return _reply_names(written, columns) is not None


def _reply_names(written: Fields, columns: Columns) -> tuple[str, ...] | None:
    """The fields of the chosen and the rejected reply; for token ids, after that of the prompt."""
    named = [(plain_name(columns.output or chosen), rejected) for chosen, rejected in PAIR_FIELDS]
    present = set(map(plain_name, written))
    return next((names for names in (*_IDS, *named) if present.issuperset(names)), None)


def has_written_messages(written: Fields) -> bool:
    """Whether a pair's prompt is written as messages."""
    fields = merge_duplicate_fields(written)
    return holds_messages(next((fields[name] for name in _PROMPTS if name in fields), fields.get("chosen")))


def recognise_pair(written: Fields, columns: Columns) -> Pair:
    fields = merge_duplicate_fields(written)
    if all(map(is_blank, fields.values())):
        return _left_out(NO_TARGET_REASON)
    names = _reply_names(fields, columns)
    if names is None:
        raise _no_pair(written, columns)
    others = {name: value for name, value in fields.items() if not is_blank(value)}
    refuse_media(others, "the record")
    if is_flagged({"weight": fields.get("weight")}):
        return _left_out(FLAGGED_REASON)
    if not others.keys() >= {*names}:
        return _left_out(NO_TARGET_REASON)
    *prompt_ids, chosen, rejected = map(others.pop, names)
    if prompt_ids:
        records = [_as_tokens(prompt_ids[0], *reply) for reply in zip((chosen, rejected), names[1:], strict=True)]
        return _of_records("token ids", records, others)

    if columns.input and plain_name(columns.input) not in fields:
        advice = suggest(columns.input, written)
        raise UserError(f"the record has no field {columns.input}, which data.input_column names. {advice}")
    candidates = [plain_name(columns.input)] if columns.input else _PROMPTS
    name = next((name for name in candidates if name in others), None)
    chat = {name: others.pop(name) for name in CHAT_FIELDS if name in others}
    if holds_messages(chosen) and holds_messages(rejected) and (name is None or _repeats(others[name], chosen)):
        unused = {name: value for name, value in others.items() if name not in (*_PROMPTS, *candidates)}
        return _of_records("whole conversations", [chat | {"messages": each} for each in (chosen, rejected)], unused)
    if name is None and fields.keys() & {*candidates}:
        return _left_out("pairs with an empty prompt")
    if name is None:
        return _of_common_prefix(chosen, rejected, [*others, *chat])
    prompt, reply = ("instruction", "output") if name == "instruction" else ("prompt", "completion")
    shared = chat | {prompt: others.pop(name)}
    shared |= {passage: others.pop(passage) for passage in ("input", "context") if passage in others}
    return _of_records(f"{name} and replies", [shared | {reply: each} for each in (chosen, rejected)], others)


def _left_out(reason: str) -> Pair:
    return Pair("", (LeftOut(reason), LeftOut(reason)), [])


def _no_pair(written: Fields, columns: Columns) -> UserError:
    problem = f"the record is no preference pair: that has {columns.output or 'chosen'} and rejected, and it has "
    problem += f"{', '.join(written)}."
    advice = "Mend the record, or rename its fields."
    if not any(word in plain_name(name) for name in written for word in ("chosen", "rejected", "prefer")):
        with contextlib.suppress(UserError):
            example, _ = recognise_prompt(written, columns)
            is_answered = not isinstance(example, Completion) or bool(example.reply)
            if isinstance(example, Conversation):
                is_answered = any(turn["role"] == "assistant" and turn["content"] for turn in example.messages)
            advice = f"Such data suits objective.name={'sft or distill' if is_answered else 'grpo'}."
    return UserError(f"{problem} {advice}")


def _as_tokens(prompt: Any, reply: Any, name: str) -> Fields:
    prompt, reply = (x.tolist() if isinstance(x, np.ndarray) else decoded(x, name) for x in (prompt, reply))
    if not (isinstance(prompt, list) and isinstance(reply, list)):
        raise UserError(f"the prompt's ids and {name} must be lists of whole numbers.")
    return {"input_ids": prompt + reply, "completion_mask": [0] * len(prompt) + [1] * len(reply)}


def _repeats(prompt: Any, reply: Any) -> bool:
    """Whether a reply in messages is the whole conversation, as in many data sets that have a prompt field too."""
    first = objects(reply, "a reply")[0]
    if holds_messages(prompt):
        return objects(prompt, "the prompt")[0] == first
    return ROLES.get(str(first.get("role", first.get("from"))).lower()) != "assistant"


def _of_records(form: str, records: list[Fields], others: Fields) -> Pair:
    (_, chosen, unused), (_, rejected, _) = (recognise(record, Columns()) for record in records)
    if isinstance(chosen, Completion) and chosen == rejected:
        return _left_out(EQUAL_REASON)
    if isinstance(chosen, Conversation) != isinstance(rejected, Conversation):
        chosen, rejected = (x.as_conversation() if isinstance(x, Completion) else x for x in (chosen, rejected))
    if isinstance(chosen, Conversation) and isinstance(rejected, Conversation):
        sides = zip(chosen.messages, rejected.messages, strict=False)
        length = next((at for at, (one, other) in enumerate(sides) if one != other), None)
        if chosen.messages == rejected.messages:
            return _left_out(EQUAL_REASON)
        if length is None:
            return _left_out(NO_TARGET_REASON)
        if not length and chosen.messages[0]["role"] == "assistant":
            raise UserError(_NO_PROMPT)
        if any(side.messages[length]["role"] != "assistant" for side in (chosen, rejected)):
            raise UserError("chosen and rejected differ before the assistant's reply. Give both the same prompt.")
        chosen, rejected = (side._replace(prompt_length=length) for side in (chosen, rejected))
    return Pair(f"pair: {form}", (chosen, rejected), [*others, *unused])


def _of_common_prefix(chosen: Any, rejected: Any, unused: list[str]) -> Pair:
    """Two whole texts. Their prompt may end anywhere, so no chat template applies."""
    if chosen == rejected:
        return _left_out(EQUAL_REASON)
    are_texts = isinstance(chosen, str) and isinstance(rejected, str) and not holds_messages(chosen)
    prompt = chosen[: common_length(chosen, rejected)].removesuffix(" ") if are_texts else ""
    if not prompt:
        raise UserError(_NO_PROMPT)
    first, second = (Continuation(prompt, text[len(prompt) :]) for text in (chosen, rejected))
    return Pair("pair: whole texts", (first, second), unused)


def joined(documents: Iterable[Document], tallies: RecordCounts) -> Iterator[Document]:
    """Makes one document of each two, which are a pair's whole chosen and rejected sequences."""
    stream = iter(documents)
    for chosen, rejected in zip(stream, stream, strict=True):
        # As in any document, nothing predicts the first token, and what follows the last target changes no loss.
        flags = [(b"\0" + bytes(side.is_target[1:])).rstrip(b"\0") for side in (chosen, rejected)]
        ids = [side.ids[: len(own)] for side, own in zip((chosen, rejected), flags, strict=True)]
        context = max(min(own.find(1) for own in flags), 0)
        prompt = int(np.logical_and.accumulate(ids[0][:context] == ids[1][:context]).sum())
        if not prompt or np.array_equal(ids[0], ids[1]):
            tallies.dropped[EQUAL_REASON if prompt else NO_TARGET_REASON] += 1
            continue
        whole = np.concatenate([ids[0], ids[1][prompt:]])
        yield Document(whole, flags[0] + flags[1][prompt:], chosen.kind, chosen.key, splits=(prompt, len(ids[0])))
