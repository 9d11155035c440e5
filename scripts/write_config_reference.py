"""Rewrites the table of keys in docs/configuration.md from the schema."""

from pathlib import Path

from jtrain.config.keys import KEYS, Key

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
HEADER = "| Key | Default | Meaning |\n|---|---|---|\n"


def row(key: Key) -> str:
    default = ",".join(key.default) if isinstance(key.default, tuple) else key.default
    meaning = key.rules.doc
    for label, names in (("One of", key.rules.choices), ("Also spelled", key.rules.aliases)):
        if names:
            meaning += f" {label} {', '.join(f'`{name}`' for name in names)}."
    return f"| `{key.name}` | {'' if default is None else f'`{default}`'} | {meaning} |\n"


def current_page() -> str:
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(map(row, KEYS.values()))


if __name__ == "__main__":
    PAGE.write_text(current_page())
