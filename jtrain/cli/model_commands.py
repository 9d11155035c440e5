"""Flags and output of the commands that take a model from any source: eval, generate, export."""

import argparse
import contextlib
import os
import sys
from typing import TYPE_CHECKING, Any

from jtrain import messages
from jtrain.cli.flags import add_config_flag, add_json_flag, read_config
from jtrain.commands.export_options import FORMATS, HF_TYPES, ExportOptions
from jtrain.config.keys import KEYS, to_settings
from jtrain.config.schema import NEW_TOKENS
from jtrain.config.source_keys import keys_for, require_only
from jtrain.errors import UserError
from jtrain.events import describe_difference, describe_estimate
from jtrain.files import require_local, to_json
from jtrain.messages import printable

if TYPE_CHECKING:
    from jtrain.jobs.source import Source

_SOURCE_HELP = "a run directory, one of its checkpoints, an adapter or model folder, or a Hub id"
_OF_OBJECTIVES = ("reward", "logps/", "completions/", "divergence", "entropy")
_GENERATION_FLAGS = ("max_new_tokens", "temperature", "top_p", "top_k", "batch_size")
_MOST_SAMPLES = 10_000


def _add_source(parser: argparse.ArgumentParser, nargs: str | None = None) -> None:
    parser.add_argument("source", nargs=nargs, metavar="SOURCE", help=_SOURCE_HELP)
    parser.add_argument("--best", action="store_true", help="take a run's best/, not its newest checkpoint")
    parser.add_argument("--step", type=int, metavar="N", help="take a run's checkpoint of this step")


def _find_source(arguments: argparse.Namespace, overrides: dict[str, Any], use: str, purpose: str) -> "Source":
    require_only(overrides, [*dict.fromkeys(keys_for(use, is_run=False) + keys_for(use, is_run=True))], purpose)

    from jtrain.jobs.source import find_source
    from jtrain.parallel import launch

    launch.start(preallocate=False)
    source = find_source(arguments.source, arguments.best, arguments.step)
    is_run = source.directory is not None
    require_only(overrides, keys_for(use, is_run), f"{purpose} with {'a run' if is_run else 'a model folder'}")
    return source


def _add_generation_flags(parser: argparse.ArgumentParser) -> None:
    """Each sets the key of its name in the section `generation`, whose default is the run's."""
    parser.add_argument("--max-new-tokens", type=int, metavar="N", help=f"default: the run's, or {NEW_TOKENS}")
    parser.add_argument("--temperature", type=float, metavar="T", help="default: the run's, or 0, which is greedy")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample from the likeliest P of the mass")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the likeliest K tokens")
    parser.add_argument("--batch-size", type=int, metavar="N", help="sequences at once; default: as memory allows")


def _with_generation_flags(arguments: argparse.Namespace, overrides: dict[str, Any]) -> dict[str, Any]:
    values = dict(overrides)
    for name in (name for name in _GENERATION_FLAGS if getattr(arguments, name) is not None):
        key, flag = f"generation.{name}", f"--{name.replace('_', '-')}"
        if key in values:
            raise UserError(f"{flag} and --config.{key} are the same setting. Keep one.")
        try:
            values[key] = KEYS[key].parse(getattr(arguments, name))
        except UserError as error:
            raise UserError(str(error).replace(key, flag)) from None
    if (arguments.top_p or 0) > 1:
        raise UserError("--top-p must be above 0 and at most 1.")
    return values


def add_eval_flags(parser: argparse.ArgumentParser) -> None:
    _add_source(parser, nargs="?")
    add_config_flag(parser)
    parser.add_argument(
        "--metrics", action="append", metavar="A,B", help="built-in scorers such as exact_match, or FILE.py:function"
    )
    parser.add_argument("--against", metavar="SOURCE", help="another model, for the paired difference of each metric")
    _add_generation_flags(parser)
    parser.add_argument("--seed", type=int, metavar="N", help="for sampling; default: training.seed")
    add_json_flag(parser, "loss, perplexity, targets, token_accuracy, metrics, difference, against")


def run_eval(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    """Loss and metrics on data.val, of any source or of a config's untrained model."""
    if arguments.source and arguments.config:
        raise UserError("Give a source or --config, not both.")
    if not arguments.source and (arguments.best or arguments.step is not None):
        raise UserError("--best and --step need a run directory.")
    overrides = _with_generation_flags(arguments, overrides)
    if arguments.seed is not None:
        overrides["training.seed"] = KEYS["training.seed"].parse(arguments.seed)
    if arguments.metrics is not None:
        named = (KEYS["evaluation.metrics"].parse(names) for names in arguments.metrics)
        overrides["evaluation.metrics"] = sum(named, overrides.get("evaluation.metrics", ()))
    settings = None if arguments.source else to_settings(read_config(arguments.config, overrides))
    source = settings or _find_source(arguments, overrides, "eval", "evaluating")

    from jtrain.commands.evaluate import evaluate_source
    from jtrain.jobs.source import find_source
    from jtrain.parallel import launch

    launch.start(preallocate=False)
    with contextlib.redirect_stdout(sys.stderr):  # a scorer may print
        result = evaluate_source(source, overrides, find_source(arguments.against) if arguments.against else None)
    accuracy = result.scalars.get("token_accuracy")
    figures = {name: value for name, value in result.scalars.items() if name.startswith(_OF_OBJECTIVES)}
    if arguments.json:
        shown: dict[str, Any] = {"loss": result.loss, "perplexity": result.perplexity, "targets": result.targets}
        shown |= {"token_accuracy": accuracy, "metrics": result.metrics} | ({"scalars": figures} if figures else {})
        print(to_json(shown | ({"difference": result.difference, "against": result.against} if result.against else {})))
        return 0
    if result.targets:
        parts = [f"loss {result.loss:.4f}", f"targets {result.targets:,}"]
        if result.perplexity is not None:
            parts[1:1] = f"perplexity {result.perplexity:.2f}", f"token accuracy {accuracy:.1%}"
        print("  ".join(parts))
    if figures:
        print("  ".join(f"{name} {value:.4g}" for name, value in figures.items()))
    for name, estimate in result.metrics.items():
        print(printable(f"{name} {describe_estimate(estimate)} on {estimate['count']:,} records"))
        if result.against:
            print(printable(f"    {arguments.against}: {describe_estimate(result.against[name])}"))
            print(f"    paired difference: {describe_difference(result.difference[name])}")
    if result.metrics:
        print("In brackets are 95% confidence intervals.")
    return 0


def add_generate_flags(parser: argparse.ArgumentParser) -> None:
    _add_source(parser)
    asked = parser.add_mutually_exclusive_group(required=True)
    asked.add_argument("--prompt", action="append", metavar="TEXT", help="may be repeated")
    asked.add_argument("--prompts", metavar="FILE", help="records in any data form; each one's last reply is withheld")
    parser.add_argument("--output", "-o", metavar="OUT.jsonl", help="for --prompts; default: standard output")
    parser.add_argument("--samples", type=int, default=1, metavar="N", help="answers to each prompt; default: 1")
    parser.add_argument("--system", metavar="TEXT", help="a system turn; default: the template's own")
    parser.add_argument("--raw", action="store_true", help="continue a prompt as it is, with no chat template")
    _add_generation_flags(parser)
    parser.add_argument("--seed", type=int, metavar="N", help="default: another sample each time")


def run_generate(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    """Answer prompts, or a file of them, with a run, an adapter or a model."""
    overrides, samples = _with_generation_flags(arguments, overrides), arguments.samples
    if (arguments.seed or 0) < 0:
        raise UserError("--seed must be 0 or more.")
    if not 1 <= samples <= _MOST_SAMPLES:
        raise UserError(f"--samples must be from 1 to {_MOST_SAMPLES:,}.")
    if arguments.prompt and (arguments.output or "generation.batch_size" in overrides):
        raise UserError("--output and --batch-size are for --prompts=FILE. The answer to a --prompt is streamed.")
    source = _find_source(
        arguments, overrides, "generate" if arguments.prompt else "generate from a file", "generating"
    )

    from jtrain.commands.generate import answer_file, stream_answers
    from jtrain.jobs.answers import Loaded, changed_generation

    loaded = Loaded(source.model_for_generating(overrides))
    generation = changed_generation(loaded.model.settings, {}, arguments.seed)
    if samples > 1 and not generation.temperature:
        messages.warn("Greedy decoding gives all --samples of a prompt the same answer. Set --temperature above 0.")
    if loaded.model.saw_only_text and loaded.model.files.tokenizer.templates and not arguments.raw:
        messages.note("This model has never seen a conversation, so the prompt is continued as it is.")
    how = loaded.answerer.reader(raw=arguments.raw, system=arguments.system), generation, arguments.seed, samples
    if not arguments.prompt:
        answer_file(loaded, arguments.prompts, arguments.output, *how)
        return 0
    for number, pieces in enumerate(stream_answers(loaded, arguments.prompt, *how)):
        if number:
            print()
        try:
            for piece in pieces:
                print(printable(piece), end="", flush=True)
        finally:
            print()  # an error begins on its own line
    return 0


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    _add_source(parser)
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new or empty folder")
    parser.add_argument("--format", choices=FORMATS, default="hf", help="gguf, for llama.cpp and Ollama, always merges")
    parser.add_argument("--merge", action="store_true", help="fold the adapter into its base")
    parser.add_argument(
        "--dtype", type=str.lower, choices=(*HF_TYPES, "f16", "q8_0"), help="default: the base model's; for GGUF, f16"
    )
    parser.add_argument(
        "--original-base",
        action="store_true",
        help="merge a QLoRA adapter into the 16-bit weights, not the dequantised ones that it was trained against",
    )
    parser.add_argument(
        "--val-rows", type=int, metavar="N", help="sequences on which to check a merge; 0 skips the check"
    )


def run_export(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    """Write any source as a Hugging Face model, a PEFT adapter or a GGUF file. Runs on the CPU."""
    options = ExportOptions(arguments.format, arguments.merge, arguments.dtype, arguments.original_base)
    is_checked = options.merge and not options.is_gguf
    if arguments.val_rows is not None and not is_checked:
        cause = "A GGUF file is not validated here" if options.is_gguf else "Only a --merge is validated"
        raise UserError(f"{cause}. Leave out --val-rows.")
    if (arguments.val_rows or 0) < 0:
        raise UserError("--val-rows must be 0 or more.")
    require_local(arguments.out_dir, "OUT_DIR")
    os.environ["JAX_PLATFORMS"] = "cpu"  # the GPU may be busy training

    from jtrain.commands.export import Export, vacant_folder

    destination = vacant_folder(arguments.out_dir)
    export = Export(_find_source(arguments, overrides, "merge" if is_checked else "export", "this export"), overrides)
    print(printable(export.write(destination, options)), flush=True)
    if export.lora and is_checked and arguments.val_rows != 0:
        both = export.losses_around_merge(destination, arguments.val_rows)
        if both:
            print(f"Validation loss: {both[0].loss:.4f} before the merge, {both[1].loss:.4f} after.")
    return 0
