"""Time real steps of a config, and predict how long its run will take."""

import argparse
import contextlib
import sys
from typing import Any

from jtrain.cli.overrides import add_config_flag, read_config
from jtrain.config.keys import to_settings
from jtrain.errors import UserError
from jtrain.files import to_json
from jtrain.messages import gib, print_table
from jtrain.tracking.log import clock

_MOST_TOKENS = 1e15


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser)
    parser.add_argument("--steps", type=int, default=10, metavar="N", help="steps to time, after one more; default: 10")
    parser.add_argument("--tokens", type=float, metavar="N", help="predict a run of so many tokens, such as 1e9")
    parser.add_argument("--json", action="store_true", help="print one JSON object: tokens_per_second, mfu, ...")


def run(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    settings = to_settings(read_config(arguments.config, overrides))
    if arguments.steps < 1:
        raise UserError("--steps must be at least 1.")
    if arguments.tokens is not None and not 1 <= arguments.tokens <= _MOST_TOKENS:
        raise UserError(f"--tokens must be from 1 to {_MOST_TOKENS:g}.")

    from jtrain.commands.bench import benchmark
    from jtrain.parallel.processes import is_primary

    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        result = benchmark(settings, arguments.steps, arguments.tokens and int(arguments.tokens))
    if not arguments.json:
        print_table(_in_words(result))
    elif is_primary():
        print(to_json(result))
    return 0


def _in_words(result: dict[str, Any]) -> dict[str, str]:
    step, compiled = result["step_seconds"], result["compiled_peak_bytes"]
    parts = ", ".join(f"{name} {_duration(seconds)}" for name, seconds in result["predicted_parts"].items())
    reading, compiling = result["read_seconds"], result["compile_and_load_seconds"]
    total = _duration(result["predicted_seconds"])
    return {
        "Start-up": f"{reading:.1f} s to read, {compiling:.1f} s to compile and load",
        "Step": f"median {step['median']:.3g} s, from {step['min']:.3g} to {step['max']:.3g}",
        "Speed": f"{result['tokens_per_second']:,.0f} tokens/s"
        + (f", MFU {result['mfu']:.1%}" if result["mfu"] else ""),
        "Peak memory": f"{gib(result['peak_bytes'])} measured"
        + (f"; the step compiled to {gib(compiled)}" if compiled else ""),
        "Prediction": f"{total} after start-up, for {result['total_steps']:,} steps ({parts})",
    }


def _duration(seconds: float) -> str:
    return clock(seconds) if seconds < 1e8 else f"{seconds / 3.156e7:,.0f} years"
