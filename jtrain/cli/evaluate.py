"""Loss on data.val, of a run's newest checkpoint or of a config's untrained model."""

import argparse
from typing import Any

from jtrain.cli.overrides import BASE_KEYS, TEMPLATE_KEYS, VALIDATION_KEYS, add_config_flag, read_config, require_only
from jtrain.config.keys import to_settings
from jtrain.errors import UserError
from jtrain.files import to_json

_HOW_KEYS = (
    *TEMPLATE_KEYS,
    "data.batch_size",
    "training.mixed_precision",
    "kernels.attention",
    "kernels.nf4",
    "sharding.zero_stage",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", nargs="?", metavar="RUN_DIR")
    add_config_flag(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object: loss, perplexity, targets")


def run(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    if arguments.run_dir and arguments.config:
        raise UserError("Give a run directory or --config, not both.")
    if arguments.run_dir:
        require_only(overrides, (*BASE_KEYS, *VALIDATION_KEYS, *_HOW_KEYS), "evaluating a run")
    settings = None if arguments.run_dir else to_settings(read_config(arguments.config, overrides))

    from jtrain.commands.evaluate import evaluate
    from jtrain.run.directory import RunDirectory

    result = evaluate(settings or RunDirectory(arguments.run_dir), overrides)
    if arguments.json:
        print(to_json({"loss": result.loss, "perplexity": result.perplexity, "targets": result.targets}))
    else:
        perplexity = "" if result.perplexity is None else f"  perplexity {result.perplexity:.2f}"
        print(f"loss {result.loss:.4f}{perplexity}  targets {result.targets:,}")
    return 0
