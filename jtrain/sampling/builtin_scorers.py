"""The built-in scorers. Each gives 1 or 0 for an answer, or None if the record has no reference to go by."""

import json
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

_DECIMAL = r"(?:\d{1,3}(?:,\d{3}){1,30}(?!\d)|\d{1,100}|(?<![.\w])(?=\.\d))(?:\.\d{1,100})?"
_NUMBER = re.compile(rf"(?:(?<![\w)])[-−])?[$€£]?{_DECIMAL}(?:/[1-9]\d{{0,100}}(?![.,]?\d))?")
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
_LETTER = r"[^\W_\u0e00-\u0eff\u2e80-\ud7ff]"  # or digit, of a script that has spaces between its words
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}")
_NOT_JSON = object()


def exact_match(answer: str, reference: str) -> bool:
    return answer == reference


def contains(answer: str, reference: str) -> bool:
    """Whatever the case, but not inside a longer word or number: `14` does not contain `4`."""
    wanted = reference.casefold()
    before = rf"(?<!{_LETTER})(?<!\d[.,](?=\d))(?<!(?<!\w)[-−](?=\d))" if re.match(_LETTER, wanted) else ""
    after = rf"(?!{_LETTER})(?!(?<=\d)[.,]\d)" if re.search(rf"{_LETTER}\Z", wanted) else ""
    return bool(re.search(before + re.escape(wanted) + after, answer.casefold()))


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
    text = _LATEX_FRACTION.sub(r"\1/\2", text)
    _, mark, tail = text.rpartition("####")
    marked = _NUMBER.findall(tail)[:1] if mark and tail.strip().count("\n") == 0 else []
    boxed = [number for box in _BOXED.findall(text) for number in _NUMBER.findall(box.replace("{,}", ","))]
    numbers = marked or boxed or _NUMBER.findall(text)
    if not numbers:
        return None
    numerator, _, denominator = re.sub("[$€£,]", "", numbers[-1]).replace("−", "-").partition("/")
    return Fraction(numerator) / int(denominator or 1)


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
