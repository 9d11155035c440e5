"""Train, or resume the run in training.output_dir. This is the default command."""

import argparse
from typing import Any

import jtrain
from jtrain.cli.overrides import read_config
from jtrain.config.keys import to_settings
from jtrain.messages import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="a .py or .yaml config")


def run(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    config = read_config(arguments.config, overrides)
    to_settings(config)
    result = jtrain.fit(config)
    if result.signal:
        print("Run the same command to resume.")
        return 128 + result.signal
    print(printable(f"The {'adapter' if config.lora.rank else 'model'} is in {result.output_dir / 'final'}"))
    if result.initial_val_loss is not None and result.val_loss is not None:
        print(f"Validation loss: {result.initial_val_loss:.4f} before, {result.val_loss:.4f} after.")
    return 0
