"""Flags and output of the commands that take a run or its model: eval, generate, export, monitor, runs, report."""

import argparse
import importlib.util
import os
from pathlib import Path
from typing import Any

from jtrain import messages
from jtrain.cli.flags import add_config_flag, add_json_flag, read_config, require_only
from jtrain.config.keys import TEMPLATE_VARS, to_settings
from jtrain.errors import UserError, how_to_install
from jtrain.files import require_local, to_json
from jtrain.messages import printable
from jtrain.tracking.status import History
from jtrain.tracking.store import find_run, read_runs, registry_path
from jtrain.tracking.terminal import comparison, listing, show, watch

# The config keys that have an effect once training is over.
_BASE_KEYS = ("model.path", "model.revision")  # where an adapter's base is now
_VALIDATION_KEYS = (
    *("data.val", "data.input_column", "data.output_column", "data.seq_len"),
    *("data.encoding", "data.skip_bad_records", "data.train_on", "data.overlong"),
)
_TEMPLATE_KEYS = ("data.chat_template", TEMPLATE_VARS, "data.system")
_EVAL_KEYS = (
    *(*_BASE_KEYS, *_VALIDATION_KEYS, *_TEMPLATE_KEYS),
    *("data.batch_size", "training.mixed_precision", "kernels.attention", "kernels.nf4", "sharding.zero_stage"),
)
_GENERATE_KEYS = (*_BASE_KEYS, *_TEMPLATE_KEYS, "training.mixed_precision", "kernels.nf4", "sharding.zero_stage")
_FOLDER_KEYS = ("lora.quantize_base", "lora.double_quantize", "training.allow_changed_inputs")

_HF_TYPES = ("float32", "bfloat16", "float16")
_GGUF_TYPES = {None: "f16", "float16": "f16", "f16": "f16", "q8_0": "q8_0"}


def add_eval_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", nargs="?", metavar="RUN_DIR")
    add_config_flag(parser)
    add_json_flag(parser, "loss, perplexity, targets")


def run_eval(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    """Loss on data.val, of a run's newest checkpoint or of a config's untrained model."""
    if arguments.run_dir and arguments.config:
        raise UserError("Give a run directory or --config, not both.")
    if arguments.run_dir:
        require_only(overrides, _EVAL_KEYS, "evaluating a run")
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


def add_generate_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="RUN_DIR_OR_MODEL", help="a run, an adapter or model folder, or a Hub id")
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    parser.add_argument("--system", metavar="TEXT", help="a system turn; default: the template's own")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="sample from the likeliest P of the mass")
    parser.add_argument("--seed", type=int, metavar="N", help="default: another sample each time")


def run_generate(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    """Answer a prompt with a run, an adapter or a model."""
    _check_sampling_flags(arguments)

    from jtrain.jobs.model import folder_model, trained_model
    from jtrain.parallel import launch
    from jtrain.run.directory import RunDirectory
    from jtrain.sampling.sampler import Sampling

    launch.start(preallocate=False)
    directory = RunDirectory(arguments.model)
    if directory.holds_run():
        require_only(overrides, _GENERATE_KEYS, "generating from a run")
        model = trained_model(directory, overrides)
    else:
        require_only(overrides, (*_GENERATE_KEYS, *_FOLDER_KEYS), "generating")
        model = folder_model(arguments.model, overrides)
    chat = not arguments.raw and model.files.tokenizer.template is not None
    if chat and not model.is_for_chat:
        messages.note("This model has never seen a conversation, so the prompt is continued as it is.")
        chat = False
    if arguments.system is not None and not chat:
        raise UserError("--system needs a chat template, and none is in use. Put its text into --prompt.")
    prompt = model.files.prompt_ids(arguments.prompt, chat=chat, system=arguments.system)

    layout = model.local_layout()
    sampling = Sampling(arguments.max_new_tokens, arguments.temperature, arguments.top_p, arguments.seed)
    weights = model.load(layout)
    try:
        for piece in model.answer(model.sampler(layout), weights, prompt, sampling, chat=chat):
            print(printable(piece), end="", flush=True)
    finally:
        print()  # an error begins on its own line
    return 0


def _check_sampling_flags(arguments: argparse.Namespace) -> None:
    for flag, holds, limit in (
        ("--max-new-tokens", arguments.max_new_tokens >= 1, "at least 1"),
        ("--temperature", arguments.temperature >= 0, "0 or more"),
        ("--top-p", 0 < arguments.top_p <= 1, "above 0 and at most 1"),
        ("--seed", (arguments.seed or 0) >= 0, "0 or more"),
    ):
        if not holds:
            raise UserError(f"{flag} must be {limit}.")
    if arguments.temperature == 0 and (arguments.top_p < 1 or arguments.seed is not None):
        messages.warn("--top-p and --seed have no effect on greedy decoding. Set --temperature above 0 to sample.")


def add_export_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new or empty folder")
    parser.add_argument(
        "--format", choices=("hf", "gguf"), default="hf", help="gguf, for llama.cpp and Ollama, always merges"
    )
    parser.add_argument("--merge", action="store_true", help="fold the adapter into its base")
    parser.add_argument("--best", action="store_true", help="take the weights with the lowest validation loss")
    parser.add_argument(
        "--dtype", type=str.lower, choices=(*_HF_TYPES, "f16", "q8_0"), help="default: the base model's; for GGUF, f16"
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
    """Write a run's newest checkpoint as a Hugging Face model, a PEFT adapter or a GGUF file. Runs on the CPU."""
    _check_export_flags(arguments, overrides)
    require_local(arguments.out_dir, "OUT_DIR")
    destination = Path(arguments.out_dir).expanduser().resolve()
    os.environ["JAX_PLATFORMS"] = "cpu"  # the GPU may be busy training

    from jtrain.run.model_folders import is_vacant

    if not is_vacant(destination):
        raise UserError(f"{destination} exists and is not empty. Choose another folder, or remove it.")

    from jtrain.commands.export import GGUF_NAME, Export
    from jtrain.hf.safetensors import FLOAT_TYPES
    from jtrain.run.directory import RunDirectory

    export = Export(RunDirectory(arguments.run_dir), overrides, arguments.best)
    if arguments.original_base and not export.is_quantised:
        raise UserError("--original-base is for a QLoRA run, and this base was never quantised. Leave it out.")
    if arguments.format == "gguf":
        export.write_gguf(destination, _GGUF_TYPES[arguments.dtype], dequantised=not arguments.original_base)
        print(printable(f"The model of step {export.step} is {destination / GGUF_NAME}, beside a Modelfile."))
        return 0
    if export.lora and not arguments.merge:
        if arguments.dtype not in (None, "float32"):
            raise UserError("An adapter is always written in float32. Leave out --dtype, or add --merge.")
        export.write_adapter(destination)
        print(printable(f"The adapter of step {export.step} is in {destination}"))
        return 0
    if arguments.merge and not export.lora:
        messages.note("This run trained all weights, so there is nothing to merge.")
    dtype = next((dtype for dtype in FLOAT_TYPES.values() if dtype.name == arguments.dtype), None)
    export.write_model(destination, dtype, dequantised=not arguments.original_base)
    print(printable(f"The model of step {export.step} is in {destination}"), flush=True)
    if export.lora and arguments.val_rows != 0:
        both = export.losses_around_merge(destination, arguments.val_rows)
        if both:
            print(f"Validation loss: {both[0].loss:.4f} before the merge, {both[1].loss:.4f} after.")
    return 0


def _check_export_flags(arguments: argparse.Namespace, overrides: dict[str, Any]) -> None:
    is_gguf = arguments.format == "gguf"
    validation_keys = _VALIDATION_KEYS if arguments.merge and not is_gguf else ()
    require_only(overrides, (*_BASE_KEYS, *validation_keys), "this export")
    if arguments.dtype not in (_GGUF_TYPES if is_gguf else (None, *_HF_TYPES)):
        choices = "f16 or q8_0" if is_gguf else ", ".join(_HF_TYPES)
        raise UserError(f"--format={arguments.format} takes --dtype={choices}.")
    if is_gguf and arguments.val_rows is not None:
        raise UserError("A GGUF file is not validated here. Leave out --val-rows.")
    if is_gguf and importlib.util.find_spec("gguf") is None:
        raise UserError(f"--format=gguf needs the extra gguf. {how_to_install('gguf')}")
    if not (arguments.merge or is_gguf) and (arguments.original_base or arguments.val_rows is not None):
        raise UserError("--original-base and --val-rows are for a merge. Add --merge, or leave them out.")
    if (arguments.val_rows or 0) < 0:
        raise UserError("--val-rows must be 0 or more.")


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
