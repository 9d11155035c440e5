"""Write a run's newest checkpoint as a Hugging Face model, a PEFT adapter or a GGUF file. Runs on the CPU."""

import argparse
import importlib.util
import os
from pathlib import Path
from typing import Any

from jtrain import messages
from jtrain.cli.overrides import BASE_KEYS, VALIDATION_KEYS, require_only
from jtrain.errors import UserError, how_to_install
from jtrain.files import require_local

_HF_TYPES = ("float32", "bfloat16", "float16")
_GGUF_TYPES = {None: "f16", "float16": "f16", "f16": "f16", "q8_0": "q8_0"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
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
    parser.add_argument("--val-rows", type=int, metavar="N", help="rows on which to check a merge; 0 skips the check")


def _check(arguments: argparse.Namespace, overrides: dict[str, Any]) -> None:
    is_gguf = arguments.format == "gguf"
    require_only(overrides, (*BASE_KEYS, *(VALIDATION_KEYS if arguments.merge and not is_gguf else ())), "this export")
    if arguments.dtype not in (_GGUF_TYPES if is_gguf else (None, *_HF_TYPES)):
        raise UserError(
            f"--format={arguments.format} takes --dtype={'f16 or q8_0' if is_gguf else ', '.join(_HF_TYPES)}."
        )
    if is_gguf and arguments.val_rows is not None:
        raise UserError("A GGUF file is not validated here. Leave out --val-rows.")
    if is_gguf and importlib.util.find_spec("gguf") is None:
        raise UserError(f"--format=gguf needs the extra gguf. {how_to_install('gguf')}")
    if not (arguments.merge or is_gguf) and (arguments.original_base or arguments.val_rows is not None):
        raise UserError("--original-base and --val-rows are for a merge. Add --merge, or leave them out.")
    if (arguments.val_rows or 0) < 0:
        raise UserError("--val-rows must be 0 or more.")


def run(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    _check(arguments, overrides)
    require_local(arguments.out_dir, "OUT_DIR")
    destination = Path(arguments.out_dir).expanduser().resolve()
    os.environ["JAX_PLATFORMS"] = "cpu"  # the card may be busy training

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
        print(messages.printable(f"The model of step {export.step} is {destination / GGUF_NAME}, beside a Modelfile."))
        return 0
    if export.lora and not arguments.merge:
        if arguments.dtype not in (None, "float32"):
            raise UserError("An adapter is always written in float32. Leave out --dtype, or add --merge.")
        export.write_adapter(destination)
        print(messages.printable(f"The adapter of step {export.step} is in {destination}"))
        return 0
    if arguments.merge and not export.lora:
        messages.note("This run trained all weights, so there is nothing to merge.")
    dtype = next((dtype for dtype in FLOAT_TYPES.values() if dtype.name == arguments.dtype), None)
    export.write_model(destination, dtype, dequantised=not arguments.original_base)
    print(messages.printable(f"The model of step {export.step} is in {destination}"), flush=True)
    if (
        export.lora
        and arguments.val_rows != 0
        and (both := export.losses_around_merge(destination, arguments.val_rows))
    ):
        print(f"Validation loss: {both[0].loss:.4f} before the merge, {both[1].loss:.4f} after.")
    return 0
