"""Tokenise and pack the data, and show what training would see. It needs no weights.

Prepared data, for the terminal.
"""

import argparse
import os
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from jtrain.cli.overrides import add_config_flag, read_config
from jtrain.config.keys import to_settings
from jtrain.errors import UserError
from jtrain.files import to_json
from jtrain.tracking.terminal import plain, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser)
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="to show of each source; default: 3")
    parser.add_argument("--json", action="store_true", help="print one JSON object: train, val, steps_per_epoch")


def run(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    settings = to_settings(read_config(arguments.config, overrides))
    if arguments.examples < 0:
        raise UserError("--examples must be 0 or more.")
    os.environ["JAX_PLATFORMS"] = "cpu"

    from jtrain.commands.prepare import prepare
    from jtrain.tracking.terminal import show

    prepared = prepare(settings, arguments.examples)
    print(to_json(prepared)) if arguments.json else show(*sections(prepared))
    return 0


_BAR_WIDTH = 40


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items()) or "none"


def sections(prepared: dict[str, Any]) -> Iterator[RenderableType]:
    for title, part in (("Training data", prepared["train"]), ("Validation data", prepared["val"])):
        if part:
            yield plain(title, "bold")
            yield table(None, _facts(part))
            yield ""
    train = prepared["train"]
    yield plain(f"Tokens in a training record; an epoch has {prepared['steps_per_epoch']:,} steps", "bold")
    most = max(bin["records"] for bin in train["lengths"])
    bars = (
        (f"{b['from']:,} to {b['to']:,}", f"{b['records']:,}", "█" * -(-_BAR_WIDTH * b["records"] // most))
        for b in train["lengths"]
    )
    yield table(None, bars)
    for source in train["sources"]:
        for number, example in enumerate(source["examples"], 1):
            yield plain(
                f"\nExample {number} of {source['name']}, {example['tokens']:,} tokens; targets are in ⟦ ⟧", "bold"
            )
            parts = (
                plain(f"⟦{p['text']}⟧", "green") if p["is_target"] else plain(p["text"], "dim")
                for p in example["parts"]
            )
            yield Text.assemble(*parts, " …" * example["is_cut"])


def _facts(part: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for source in part["sources"]:
        yield "Source", source["name"]
        yield "  files", _counted(source["formats"])
        yield "  forms", _counted(source["forms"])
        yield "  unused columns", _counted(source["unused_columns"])
        yield "  dropped", _counted(source["dropped"])
    yield "Kept", f"{part['records']:,} records, {part['tokens']:,} tokens, {part['targets']:,} targets"
    yield "Rows", f"{part['rows']:,} of {part['width']:,} tokens, {part['packing_efficiency']:.1%} full"
