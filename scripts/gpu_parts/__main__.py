"""Runs one part of `gpu_check.py`, which starts this module in a process of its own for each."""

import argparse
import faulthandler
import importlib
import json
import signal
import sys
import traceback
from pathlib import Path

from gpu_parts.part import Failed, Results, Setup, Skipped, results_file

# The module that has a function of each name. Only that one is imported: PyTorch and JAX each want the whole GPU.
MODULES = {
    "machine": "gpu_parts.machine",
    "job": "gpu_parts.job",
    "attention": "gpu_parts.kernels",
    "nf4": "gpu_parts.kernels",
    "fused": "gpu_parts.kernels",
    "rates": "gpu_parts.kernels",
    "savings": "gpu_parts.step",
    "step": "gpu_parts.step",
    "profile": "gpu_parts.step",
    "plan": "gpu_parts.step",
    "torch_attention": "gpu_parts.peer",
    "torch_step": "gpu_parts.peer",
    "torch_generate": "gpu_parts.peer",
    "generate": "gpu_parts.sampling",
    "objective": "gpu_parts.objectives",
    **dict.fromkeys(("wide_attention", "delta_rule", "experts", "family"), "gpu_parts.families"),
}


def run_part(part: str, setup: Setup) -> Results:
    """`job:full` is `job(setup, "full")`. An exception becomes the last result."""
    try:
        name, *variant = part.split(":")
        yield from getattr(importlib.import_module(MODULES[name]), name)(setup, *variant)
    except Skipped as reason:
        yield "skipped", str(reason)
    except Failed as failure:
        yield "error", str(failure)
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        yield "error", f"{type(error).__name__}: {first_line[:400]}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part")
    parser.add_argument("scratch", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--small", action="store_true")
    arguments = parser.parse_args()
    faulthandler.register(signal.SIGUSR1)
    setup = Setup(arguments.small, arguments.scratch, arguments.folder)
    with results_file(setup.scratch, arguments.part).open("w") as file:
        for result in run_part(arguments.part, setup):
            print(json.dumps(result), file=file, flush=True)
    return int("error" in setup.results_of(arguments.part))


if __name__ == "__main__":
    sys.exit(main())
