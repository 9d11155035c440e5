"""Train, or resume the run in training.output_dir. This is the default command."""

import argparse
import textwrap
from pathlib import Path
from typing import Any

import jtrain
from jtrain.cli.overrides import add_config_flag, read_config
from jtrain.config.keys import to_settings
from jtrain.messages import printable
from jtrain.tracking.log import read_events


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser)


def run(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    config = read_config(arguments.config, overrides)
    to_settings(config)
    result = jtrain.fit(config)

    from jtrain.parallel.processes import is_primary

    if not is_primary():
        return 128 + result.signal if result.signal else 0
    if result.signal:
        print("Run the same command to resume.")
        return 128 + result.signal
    _show_answers(result.output_dir, result.step)
    kind = "adapter" if config.lora.rank or config.lora.adapter else "model"
    print(printable(f"The {kind} is in {result.output_dir / 'final'}"))
    if result.initial_val_loss is not None and result.val_loss is not None:
        print(f"Validation loss: {result.initial_val_loss:.4f} before, {result.val_loss:.4f} after.")
    return 0


def _show_answers(output_dir: Path, last_step: int) -> None:
    """The first sample prompt, before and after. From the log, because the run may have been resumed."""
    samples = [event for event in read_events(output_dir / "training_log.jsonl") if event["type"] == "sample"]
    answers = {event["step"]: event["text"] for event in samples if event["prompt"] == samples[0]["prompt"]}
    if 0 in answers and last_step in answers:
        print()
        for label, text in (("Prompt", samples[0]["prompt"]), ("Before", answers[0]), ("After", answers[last_step])):
            print(f"{label}:\n{textwrap.indent(printable(text.strip() or repr(text)), '    ')}")
        print()
