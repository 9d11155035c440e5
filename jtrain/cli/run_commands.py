"""Flags and output of the commands that show runs: monitor, runs, report."""

import argparse
from pathlib import Path
from typing import Any

from jtrain.cli.flags import add_json_flag
from jtrain.config.source_keys import require_only
from jtrain.errors import UserError
from jtrain.files import require_local, to_json
from jtrain.messages import printable
from jtrain.tracking.status import History
from jtrain.tracking.store import find_run, read_runs, registry_path
from jtrain.tracking.terminal import comparison, listing, show, watch


def add_monitor_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", type=Path)
    parser.add_argument("--once", action="store_true", help="print the view once, as when the output is no terminal")


def run_monitor(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    """Watch a run in the terminal, until it is over."""
    require_only(overrides, (), "monitor")
    watch(History(arguments.run_dir.expanduser()), arguments.once)
    return 0


def add_runs_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("action", nargs="?", choices=("list", "show", "compare"), default="list")
    parser.add_argument("runs", nargs="*", metavar="RUN", help="a number from the list, or a run directory")
    parser.add_argument("--experiment", metavar="NAME", help="list only the runs of this tracking.experiment")
    add_json_flag(parser, "a list under runs")


def run_runs(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    """List your runs, show one, or compare several."""
    require_only(overrides, (), "runs")
    action, names = arguments.action, arguments.runs
    is_right_count = {"list": not names, "show": len(names) == 1, "compare": len(names) >= 2}[action]
    if not is_right_count or (names and arguments.experiment):
        raise UserError("The forms are: jtrain runs [list [--experiment=NAME] | show RUN | compare RUN RUN...]")
    if names:
        runs = [find_run(name) for name in names]
    else:
        runs = [run for run in read_runs(registry_path()) if arguments.experiment in (None, run["experiment"])]
    if arguments.json:
        print(to_json({"runs": runs}))
    else:
        show(comparison(runs) if names else listing(runs))
    return 0


def add_report_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dirs", metavar="RUN_DIR", nargs="+", type=Path)
    parser.add_argument("--output", "-o", type=Path, metavar="FILE", help="default: report.html in the first RUN_DIR")


def run_report(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    """Write one self-contained HTML page about one or more runs."""
    require_only(overrides, (), "report")
    require_local(str(arguments.output or ""), "--output")

    from jtrain.tracking.report import write_report

    output = (arguments.output or arguments.run_dirs[0] / "report.html").expanduser()
    write_report([History(folder.expanduser()) for folder in arguments.run_dirs], output)
    print(printable(f"The report is in {output}"))
    return 0
