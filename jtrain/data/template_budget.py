"""How much a chat template may do in one rendering, and what its values and calls cost."""

import math
import re
import time
from collections.abc import ItemsView, Iterable, KeysView, Mapping, Sequence, ValuesView
from operator import length_hint
from typing import Any

import jinja2.utils

from jtrain.errors import UserError

MOST_STEPS = 1_000_000
MOST_CHARACTERS = 1 << 22
"""In all that it makes on the way. A longer conversation raises both of these."""
MOST_IN_ONE_VALUE = 1 << 28
MOST_BITS = 4096

_SECONDS_PER_STEP = 5e-6  # for steps that are few but slow, as in searching a long text
_STEPS_BETWEEN_CLOCKS = 64
_ITEM = 8  # an item of a list counts as so many characters
_COLLECTIONS = (list, tuple, set, KeysView, ValuesView, ItemsView)
_PADDING = frozenset(("center", "ljust", "rjust", "zfill", "batch", "slice", "round", "to_bytes"))
_INTERLEAVING = frozenset(("expandtabs", "translate", "wordwrap", "urlize", "tojson"))
_FORMAT_SPECS = re.compile(r"%(?:\([^()]*\))?([-+ #\d.*]*)|\{[^{}:]*(:[^{}]*\{?)?")


class TemplateLimitError(UserError):
    """The template's fault and not a record's, so nothing may skip it."""

    def __init__(self, excess: str) -> None:
        super().__init__(f"The chat template {excess}. Mend it, or set data.chat_template to another.")


class Budget:
    """Of one rendering. The conversation is measured only if the limits for an empty one do not suffice."""

    _steps = _characters = 0
    _most_steps, _most_characters = MOST_STEPS, MOST_CHARACTERS
    _is_raised = False
    _started: float | None = None

    def __init__(self, variables: Mapping[str, Any], source_length: int) -> None:
        self._variables, self._source_length = variables, source_length

    def step(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_CLOCKS:
            return
        now = time.thread_time()
        if self._started is None:
            self._started = now
        steps = max(self._steps, (now - self._started) / _SECONDS_PER_STEP)
        if steps > self._most_steps:
            self._raise_limits()
        if self._steps > self._most_steps:
            raise TemplateLimitError(f"takes more than the limit of {self._most_steps:,} steps of loops and calls")
        if steps > self._most_steps:
            raise TemplateLimitError(f"runs for more than the limit of {self._most_steps * _SECONDS_PER_STEP:.0f} s")

    def spend(self, characters: int) -> None:
        self._characters += characters
        if self._characters > MOST_CHARACTERS:
            self.require(0)
            self._require_one_value(characters)

    def require(self, characters: int) -> None:
        """Room for a value that is about to be made."""
        if self._characters + characters > self._most_characters:
            self._raise_limits()
        if self._characters + characters > self._most_characters:
            raise TemplateLimitError(f"makes more than the limit of {self._most_characters:,} characters")
        self._require_one_value(characters)

    def _require_one_value(self, characters: int) -> None:
        if characters > MOST_IN_ONE_VALUE:
            raise TemplateLimitError(f"makes a value of more than the limit of {MOST_IN_ONE_VALUE:,} characters")

    def size(self, value: Any) -> int:
        """About that of `value` as text, or else enough to break the limit."""
        if isinstance(value, str):
            return len(value)
        size = _size(value, self._most_characters)
        if size > self._most_characters and not self._is_raised:
            self._raise_limits()
            return self.size(value)
        return size

    def _raise_limits(self) -> None:
        """Real templates look back from each message, or add each tool to the text so far: work grows as a square."""
        if not self._is_raised:
            size = _size(list(self._variables.values()), MOST_IN_ONE_VALUE) + self._source_length
            count = sum(map(_count_objects, self._variables.values()))
            self._most_steps += size + 4 * count**2
            self._most_characters += size * (32 + 4 * count)
            self._is_raised = True


def _count_objects(value: Any) -> int:
    """Messages, tools, their parameters and their calls."""
    if isinstance(value, dict):
        return 1 + sum(map(_count_objects, value.values()))
    return sum(map(_count_objects, value)) if isinstance(value, list) else 0


def _size(value: Any, most: int) -> int:
    """It stops above `most`, because a list that holds another twice can stand for any amount of text."""
    size, pending, most = 0, [value], min(most, MOST_IN_ONE_VALUE)
    while pending and size <= most:
        item = pending.pop()
        if isinstance(item, str | bytes):
            size += len(item)
        elif isinstance(item, dict):
            size += 2 * _ITEM * len(item)
            pending += [*item, *item.values()]
        elif isinstance(item, _COLLECTIONS):
            size += _ITEM * len(item)
            pending += item
        elif isinstance(item, jinja2.utils.Namespace):
            pending.append(item._Namespace__attrs)
    return size


def own_size(value: Any) -> int:
    """Without what it shares with other values."""
    if isinstance(value, (str, bytes)):
        return len(value)
    return _ITEM * len(value) if isinstance(value, (list, tuple, dict)) else 0


def require_operation(budget: Budget, operator: str, left: Any, right: Any) -> None:
    """Room for the result of `*`, `**` or `%`."""
    if isinstance(left, int) and isinstance(right, int):
        bits = {"*": left.bit_length() + right.bit_length(), "**": (left.bit_length() - 1) * right}.get(operator, 0)
        if bits > MOST_BITS:
            raise TemplateLimitError(f"makes a number of more than the limit of {MOST_BITS:,} bits")
    elif operator == "%":
        require_call(budget, "format", left, right if isinstance(right, tuple) else [right])
    elif operator == "*" and isinstance(right, int):
        budget.require(budget.size(left) * right)
    elif operator == "*" and isinstance(left, int):
        budget.require(budget.size(right) * left)


def require_call(budget: Budget, name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Room for the result of the filter, method or function `name`, if that can be far larger than its input."""

    def widths(values: Iterable[Any]) -> Iterable[int]:
        return (abs(value) if isinstance(value, int) else budget.size(value) for value in values)

    if name in _PADDING:
        budget.require(_ITEM * sum(widths(arguments)))
    elif name in _INTERLEAVING:
        budget.require(budget.size(subject) * max(widths(arguments), default=0))
    elif name == "indent":
        budget.require((len(str(subject).splitlines()) + 1) * sum(widths(arguments)))
    elif name == "join" and arguments:  # of the items and the separator, either may be the subject
        items, separator = (arguments[0], subject) if isinstance(subject, str | bytes) else (subject, arguments[0])
        budget.require(length_hint(items) * budget.size(separator))
    elif name == "replace" and len(arguments) > 1:
        old, new = arguments[:2]
        count = subject.count(old) if isinstance(subject, bytes) else str(subject).count(str(old))
        budget.require(count * budget.size(new))
    elif name in ("format", "format_map") and isinstance(subject, str | bytes):
        specs = ["".join(groups) for groups in _FORMAT_SPECS.findall(str(subject))]
        padding = sum(int(digits[:20]) for spec in specs for digits in re.findall(r"[1-9]\d*", spec))
        given = sum(spec.count("*") + spec.count("{") for spec in specs) * sum(widths(arguments))
        budget.require(padding + given + len(specs) * max(map(budget.size, arguments), default=0))
    elif name == "generate_lorem_ipsum":
        budget.require(1000 * math.prod(max(width, 1) for width in widths(arguments)))
