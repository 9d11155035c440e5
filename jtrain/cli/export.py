"""Write a run's newest checkpoint as a Hugging Face model or a PEFT adapter. Runs on the CPU."""

import argparse
import os
from pathlib import Path
from typing import Any

from jtrain import messages
from jtrain.cli.overrides import BASE_KEYS, VALIDATION_KEYS, require_only
from jtrain.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR")
    parser.add_argument("out_dir", metavar="OUT_DIR", help="a new or empty folder")
    parser.add_argument("--merge", action="store_true", help="fold the adapter into its base")
    parser.add_argument("--best", action="store_true", help="take the weights with the lowest validation loss")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: the base model's")
    parser.add_argument(
        "--original-base",
        action="store_true",
        help="merge a QLoRA adapter into the 16-bit weights, not the dequantised ones that it was trained against",
    )
    parser.add_argument("--val-rows", type=int, metavar="N", help="rows on which to check a merge; 0 skips the check")


def run(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    require_only(overrides, (*BASE_KEYS, *(VALIDATION_KEYS if arguments.merge else ())), "this export")
    if not arguments.merge and (arguments.original_base or arguments.val_rows is not None):
        raise UserError("--original-base and --val-rows are for a merge. Add --merge, or leave them out.")
    if (arguments.val_rows or 0) < 0:
        raise UserError("--val-rows must be 0 or more.")
    destination = Path(arguments.out_dir).expanduser().resolve()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UserError(f"{destination} exists and is not empty. Choose another folder, or remove it.")
    os.environ["JAX_PLATFORMS"] = "cpu"  # the card may be busy training

    from jtrain.assemble.export import Export
    from jtrain.hf.tensors import FLOAT_TYPES
    from jtrain.train.run_directory import RunDirectory

    export = Export(RunDirectory(arguments.run_dir), overrides, arguments.best)
    if arguments.original_base and not export.is_quantised:
        raise UserError("--original-base is for a QLoRA run, and this base was never quantised. Leave it out.")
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
