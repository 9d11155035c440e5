"""List your runs, show one, or compare several."""

import argparse
from typing import Any

from jtrain.cli.overrides import require_only
from jtrain.errors import UserError
from jtrain.files import to_json

_USAGE = "jtrain runs [list [--experiment=NAME] | show RUN | compare RUN RUN...]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "show", "compare"), default="list")
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a number from the list, or a run directory")
    parser.add_argument("--experiment", metavar="NAME", help="list only the runs of this tracking.experiment")
    parser.add_argument("--json", action="store_true", help="print one JSON object, with a list under runs")


def run(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    require_only(overrides, (), "runs")
    action, names = arguments.action, arguments.runs
    if min(len(names), 2) != ("list", "show", "compare").index(action) or (names and arguments.experiment):
        raise UserError(f"The forms are: {_USAGE}")

    from jtrain.tracking.store import registry_path
    from jtrain.tracking.terminal import comparison, find_run, listing, read_runs, show

    if names:
        runs = [find_run(name) for name in names]
    else:
        runs = [run for run in read_runs(registry_path()) if arguments.experiment in (None, run["experiment"])]
    if arguments.json:
        print(to_json({"runs": runs}))
    else:
        show(comparison(runs) if names else listing(runs))
    return 0
