"""A YAML loader that refuses what is too large for a config. With aliases, a few lines can stand for gigabytes."""

from typing import Any

import yaml

from jtrain.errors import UserError

MOST_CHARACTERS = 1 << 22
MOST_VALUES = 100_000
MOST_DEPTH = 100


class LimitedLoader(yaml.SafeLoader):
    """An alias counts as all that it stands for."""

    def __init__(self, stream: str) -> None:
        _require(len(stream), MOST_CHARACTERS, "characters")
        super().__init__(stream)
        self._values = self._characters = self._depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth += 1
        _require(self._depth, MOST_DEPTH, "levels of nesting")
        node = super().compose_node(parent, index)
        self._depth -= 1
        pending: list[Any] = [node]
        while pending:
            item = pending.pop()
            self._values += 1
            if isinstance(item, yaml.ScalarNode):
                self._characters += len(item.value)
            elif is_alias and isinstance(item, yaml.MappingNode):
                pending += [part for pair in item.value for part in pair]
            elif is_alias:
                pending += item.value
            if is_alias and item.end_mark is None:
                raise UserError("an alias of the YAML is nested in its own anchor. Write the value out.")
            _require(self._values, MOST_VALUES, "values")
            _require(self._characters, MOST_CHARACTERS, "characters")
        return node


def _require(count: int, most: int, unit: str) -> None:
    if count > most:
        raise UserError(f"the YAML has more than the limit of {most:,} {unit}, with its aliases. Shorten it.")
