"""Show versions and devices, and check each kernel on this machine."""

import argparse
from collections import Counter
from typing import Any

from jtrain import messages
from jtrain.cli.overrides import require_only
from jtrain.files import to_json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", help="print one JSON object: versions, devices, kernels, problem"
    )


def run(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    require_only(overrides, (), "doctor")

    from jtrain.commands.doctor import diagnose

    report = diagnose()
    if arguments.json:
        print(to_json(report))
    else:
        messages.print_table({name: version or "not installed" for name, version in report["versions"].items()})
        devices = ", ".join(f"{count} x {kind}" for kind, count in Counter(report["devices"]).items())
        kernels = {
            f"{name} {operation}": outcome
            for operation, outcomes in report["kernels"].items()
            for name, outcome in outcomes.items()
        }
        messages.print_table(
            {"Devices": f"{devices}; computing in {report['precision']}" if devices else "none"} | kernels
        )
    if report["problem"]:
        messages.error(report["problem"])
    return int(bool(report["problem"]))
