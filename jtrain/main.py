"""The command line, `jtrain` or `python -m jtrain.main`: its parser, its exit codes and the `train` command."""

import argparse
import contextlib
import io
import os
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jtrain
from jtrain import messages
from jtrain.cli import config_commands, model_commands, run_commands
from jtrain.cli.flags import add_config_flag, keys_help, read_config, split_overrides
from jtrain.config.keys import to_settings
from jtrain.errors import TrainingError, UserError
from jtrain.events import LOG_NAME, describe_difference, describe_estimate, read_events
from jtrain.messages import printable


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that lacks a character is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments, overrides = parse(sys.argv[1:] if argv is None else argv)
        return arguments.run(arguments, overrides)
    except (UserError, TrainingError) as error:
        messages.error(str(error))
        return 2 if isinstance(error, UserError) else 1
    except KeyboardInterrupt:
        # Not `return`: Python would wait for a checkpoint that is being written, and the user has asked twice.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(130)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return 141


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    """Returns the arguments, whose `run` is the command's function, and the values of `--config.KEY=VALUE` flags."""
    parser = argparse.ArgumentParser(prog="jtrain", description="Trains Qwen, Llama and Mistral models.")
    parser.add_argument("--version", action="version", version=f"jtrain {jtrain.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, add_flags, run in (
        ("train", add_config_flag, _run_train),
        ("eval", model_commands.add_eval_flags, model_commands.run_eval),
        ("generate", model_commands.add_generate_flags, model_commands.run_generate),
        ("export", model_commands.add_export_flags, model_commands.run_export),
        ("prepare", config_commands.add_prepare_flags, config_commands.run_prepare),
        ("plan", config_commands.add_plan_flags, config_commands.run_plan),
        ("bench", config_commands.add_bench_flags, config_commands.run_bench),
        ("monitor", run_commands.add_monitor_flags, run_commands.run_monitor),
        ("runs", run_commands.add_runs_flags, run_commands.run_runs),
        ("report", run_commands.add_report_flags, run_commands.run_report),
        ("doctor", config_commands.add_doctor_flags, config_commands.run_doctor),
    ):
        command = commands.add_parser(
            name,
            help=run.__doc__,
            description=run.__doc__,
            epilog=keys_help().replace("%", "%%") if name == "train" else None,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        command.set_defaults(run=run)
        add_flags(command)
    rest, overrides = split_overrides(argv)
    if argv and (not rest or (rest[0].startswith("-") and rest[0] not in ("-h", "--help", "--version"))):
        rest.insert(0, "train")
    return parser.parse_args(rest), overrides


def _run_train(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    """Train, or resume the run in training.output_dir. This is the default command."""
    config = read_config(arguments.config, overrides)
    to_settings(config)  # reports a mistake before the slow import of JAX
    result = jtrain.fit(config)

    from jtrain.parallel.processes import is_primary

    if result.signal:
        if is_primary():
            print("Run the same command to resume.")
        return 128 + result.signal
    if not is_primary():
        return 0
    _show_answers(result.output_dir, result.step)
    kind = "adapter" if config.lora.rank or config.lora.adapter else "model"
    print(printable(f"The {kind} is in {result.output_dir / 'final'}"))
    if result.initial_val_loss is not None and result.val_loss is not None:
        print(f"Validation loss: {result.initial_val_loss:.4f} before, {result.val_loss:.4f} after.")
    for name, after in result.metrics.items():
        line = f"{name} on {after['count']:,} held-out records: "
        if name in result.difference:
            line += f"{describe_estimate(result.initial_metrics[name])} before, {describe_estimate(after)} after.\n"
            line += f"    Paired difference: {describe_difference(result.difference[name])}."
        else:
            line += f"{describe_estimate(after)}. It was not taken at step 0: compare with `jtrain eval --against`."
        print(printable(line))
    if result.metrics:
        print("In brackets are 95% confidence intervals.")
    return 0


def _show_answers(output_dir: Path, last_step: int) -> None:
    """Prints the first sample prompt's answers before and after training. The log has both even after a resume."""
    samples = [event for event in read_events(output_dir / LOG_NAME) if event["type"] == "sample"]
    answers = {event["step"]: event["text"] for event in samples if event["prompt"] == samples[0]["prompt"]}
    if 0 in answers and last_step in answers:
        print()
        for label, text in (("Prompt", samples[0]["prompt"]), ("Before", answers[0]), ("After", answers[last_step])):
            print(f"{label}:\n{textwrap.indent(printable(text.strip() or repr(text)), '    ')}")
        print()


if __name__ == "__main__":
    sys.exit(main())
