"""The built-in scorers. Each gives 1 or 0 for an answer, or None if the record has no reference to go by."""

import json
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_NUMBER = re.compile(r"(?:(?<![\w)])[-−])?[$€£]?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d{1,100}|(?=\.\d))(?:\.\d{1,100})?")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_NOT_JSON = object()


def exact_match(answer: str, reference: str) -> bool:
    return answer == reference


def contains(answer: str, reference: str) -> bool:
    """Whatever the case, but not inside a longer word or number: `14` does not contain `4`."""
    before = r"(?<![a-z0-9])(?<!\d[.,](?=\d))" if re.match("[a-z0-9]", reference.casefold()) else ""
    after = r"(?![a-z0-9])(?!(?<=\d)[.,]\d)" if re.search(r"[a-z0-9]\Z", reference.casefold()) else ""
    return bool(re.search(before + re.escape(reference.casefold()) + after, answer.casefold()))


def final_number(answer: str, reference: str) -> bool | None:
    wanted = _final_number(reference)
    return None if wanted is None else _final_number(answer) == wanted


def valid_json(answer: str, reference: str) -> bool:
    return _parsed(answer) is not _NOT_JSON


def json_match(answer: str, reference: str) -> bool | None:
    wanted = _parsed(reference)
    return None if wanted is _NOT_JSON else _are_equal(_parsed(answer), wanted)


BUILT_IN = {check.__name__: check for check in (exact_match, contains, final_number, valid_json, json_match)}
WITHOUT_REFERENCE = ("valid_json",)


def built_in_scorer(name: str) -> Callable[..., list[float | None]]:
    def score(completions: list, references: list) -> list[float | None]:
        scores = []
        for answer, reference in zip(map(_answer, completions), map(_answer, references), strict=True):
            verdict = BUILT_IN[name](answer, reference) if reference or name in WITHOUT_REFERENCE else None
            scores.append(None if verdict is None else float(verdict))
        return scores

    return score


def _answer(reply: str | list[dict[str, Any]] | None) -> str:
    """Its text, without any reasoning before it or whitespace around it."""
    text = reply[-1]["content"] if isinstance(reply, list) else reply or ""
    return text.rpartition("</think>")[2].strip()


def _final_number(text: str) -> Fraction | None:
    """The first after GSM8K's `####`, else the last in a `\\boxed{}`, else the last of all."""
    _, mark, tail = text.rpartition("####")
    marked = _NUMBER.findall(tail)[:1] if mark and tail.strip().count("\n") == 0 else []
    boxed = [number for box in _BOXED.findall(text) for number in _NUMBER.findall(box.replace("{,}", ","))]
    numbers = marked or boxed or _NUMBER.findall(text)
    return Fraction(re.sub("[$€£,]", "", numbers[-1]).replace("−", "-")[:200]) if numbers else None


def _parsed(text: str) -> Any:
    def refuse(constant: str) -> None:
        raise ValueError(f"{constant} is not JSON")

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return _NOT_JSON


def _are_equal(value: Any, other: Any) -> bool:
    """Python's own `==` takes `true` for 1."""
    if isinstance(value, dict) and isinstance(other, dict):
        return value.keys() == other.keys() and all(_are_equal(value[name], other[name]) for name in value)
    if isinstance(value, list) and isinstance(other, list):
        return len(value) == len(other) and all(map(_are_equal, value, other))
    return isinstance(value, bool) == isinstance(other, bool) and value == other
