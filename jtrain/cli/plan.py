"""Compile the training step for a named card, with no GPU, weights or data, and say whether it fits."""

import argparse
import os
from typing import Any

from jtrain.cli.overrides import add_config_flag, read_config
from jtrain.config.keys import to_settings
from jtrain.errors import UserError
from jtrain.files import to_json
from jtrain.kernels.gpus import GPUS
from jtrain.messages import gib, print_table

_DEVICES_IN_A_HOST = 8
_MOST_DEVICES = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser)
    parser.add_argument("--gpu", type=str.lower, choices=GPUS, default="h100", help="default: h100")
    parser.add_argument("--devices", type=int, default=1, metavar="N", help="cards in all; default: 1")
    parser.add_argument("--hosts", type=int, metavar="N", help="default: one for each 8 cards")
    parser.add_argument("--json", action="store_true", help="print one JSON object: peak_bytes, fits, kernels, ...")


def run(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    settings, devices = to_settings(read_config(arguments.config, overrides)), arguments.devices
    if not 1 <= devices <= _MOST_DEVICES:
        raise UserError(f"--devices must be from 1 to {_MOST_DEVICES}.")
    hosts = -(-devices // _DEVICES_IN_A_HOST) if arguments.hosts is None else arguments.hosts
    if hosts < 1 or devices % hosts:
        raise UserError(f"{devices} cards cannot be spread evenly over {hosts} hosts. Set --hosts.")
    os.environ["JAX_PLATFORMS"] = "cpu"  # a card that is here is left alone
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # training must not get an executable that was never tuned
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA logs errors about a step that does not fit

    from jtrain.commands.plan import make_plan

    plan = make_plan(settings, arguments.gpu, devices, hosts)
    if arguments.json:
        print(to_json(plan))
        return 0
    expected, host = plan["expected"], plan["host_bytes"]
    collectives = ", ".join(f"{count} {kind}" for kind, count in plan["collectives"].items())
    exposed = f"; {plan['exposed_collective_share']:.0%} of their bytes have no matmul beside them"
    busiest = max(("loading", "saving", "exporting"), key=host.get)
    parts = {"weights": "weights_bytes", "optimiser": "optimizer_bytes", "gradients and activations": "other_bytes"}
    room = f"{gib(plan['usable_bytes'])} of the card's {gib(plan['card_bytes'])} are left after the runtime's share"
    print_table(
        {
            "Machine": f"{devices} x {plan['card']}" + (f" on {hosts} hosts" if hosts > 1 else ""),
            "Step": f"{plan['precision']}, remat {plan['remat']}, ZeRO stage {plan['zero_stage']}",
            "Kernels": ", ".join(f"{backend} {operation}" for operation, backend in plan["kernels"].items()),
            "Collectives": collectives + exposed if collectives else "none",
            "Peak": f"{gib(plan['peak_bytes'])} on each device (compiled, not measured)",
            **{f"  {label}": gib(plan[field]) for label, field in parts.items()},
            "Offload": plan["offload"]
            + f", {gib(plan['offloaded_bytes'])} on the host for each device" * bool(plan["offloaded_bytes"]),
            "Fits": f"{'yes' if plan['fits'] else 'no'}: {room}",
            "Host": f"{gib(plan['host_peak_bytes'])} of its memory, while {busiest} (estimated)",
            "Expected": _describe_speed(expected),
            "Best case": _describe_speed(plan["best_case"]),
            "Matmuls": f"{expected['executed_flops'] / expected['model_flops']:.2f} times the model's FLOPs",
        }
    )
    print("The slowest kernels, as expected:\n share     runs    TFLOP       GB")
    for kernel in expected["slowest_kernels"]:
        share, work = (
            kernel["seconds"] / expected["step_seconds"],
            f"{kernel['flops'] / 1e12:8.1f} {kernel['bytes'] / 1e9:8.1f}",
        )
        print(f"{share:6.1%} {kernel['runs']:8,.0f} {work}  {kernel['name']}")
    print()
    if plan["advice"]:
        print(f"{plan['advice']}\n")
    print("Assumed:", *plan["assumptions"], sep="\n- ")
    return 0


def _describe_speed(speed: dict[str, Any]) -> str:
    return f"{speed['step_seconds']:.3g} s a step, {speed['tokens_per_second']:,.0f} tokens/s (estimated)"
