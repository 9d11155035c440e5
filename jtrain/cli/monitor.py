"""Watch a run in the terminal, until it is over."""

import argparse
from pathlib import Path
from typing import Any

from jtrain.cli.overrides import require_only


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path)
    parser.add_argument("--once", action="store_true", help="print the view once, as when the output is no terminal")


def run(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    require_only(overrides, (), "monitor")

    from jtrain.tracking.history import History
    from jtrain.tracking.terminal import watch

    watch(History(arguments.run_dir.expanduser()), arguments.once)
    return 0
