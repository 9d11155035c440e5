"""Flags and output of the commands that check a config or a machine before training: prepare, plan, bench, doctor."""

import argparse
import contextlib
import math
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from jtrain import messages
from jtrain.cli.flags import add_config_flag, add_json_flag, read_config
from jtrain.config.keys import to_settings
from jtrain.config.source_keys import require_only
from jtrain.errors import UserError
from jtrain.files import to_json
from jtrain.kernels.gpus import GPUS
from jtrain.messages import clock, counted, gib, print_table
from jtrain.tracking.terminal import plain, show, table

_BAR_WIDTH = 40
_DEVICES_PER_HOST = 8
_MAX_DEVICES = 4096
_MAX_TOKENS = 1e15


def add_prepare_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser)
    parser.add_argument("--examples", type=int, default=3, metavar="N", help="to show of each source; default: 3")
    add_json_flag(parser, "train, val, steps_per_epoch")


def run_prepare(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    """Tokenise and pack the data, and show what training would see. It needs no weights."""
    settings = to_settings(read_config(arguments.config, overrides))
    os.environ["JAX_PLATFORMS"] = "cpu"

    from jtrain.commands.prepare import prepare

    prepared = prepare(settings, arguments.examples)
    if arguments.json:
        print(to_json(prepared))
    else:
        show(*_describe_prepared(prepared))
    return 0


def _describe_prepared(prepared: dict[str, Any]) -> Iterator[RenderableType]:
    for title, part in (("Training data", prepared["train"]), ("Validation data", prepared["val"])):
        if part:
            yield plain(title, "bold")
            yield table(None, _data_facts(part))
            yield ""
    train = prepared["train"]
    yield plain(f"Tokens in a training record; an epoch has {counted(prepared['steps_per_epoch'], 'step')}", "bold")
    most = max(bucket["records"] for bucket in train["lengths"])
    histogram = []
    for bucket in train["lengths"]:
        bar = "█" * math.ceil(_BAR_WIDTH * bucket["records"] / most)
        histogram.append((f"{bucket['from']:,} to {bucket['to']:,}", f"{bucket['records']:,}", bar))
    yield table(None, histogram)
    for source in train["sources"]:
        for number, example in enumerate(source["examples"], 1):
            title = f"Example {number} of {source['name']}, {example['tokens']:,} tokens; targets are in ⟦ ⟧"
            yield plain(f"\n{title}", "bold")
            yield _marked(example)
            if "rejected" in example:
                yield plain("Rejected in its place:", "bold")
                yield _marked(example["rejected"])


def _marked(example: dict[str, Any]) -> Text:
    parts = (
        plain(f"⟦{part['text']}⟧", "green") if part["is_target"] else plain(part["text"], "dim")
        for part in example["parts"]
    )
    return Text.assemble(*parts, " …" if example["is_cut"] else "")


def _data_facts(part: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for source in part["sources"]:
        yield "Source", source["name"]
        labels = {"formats": "files", "forms": "forms", "unused_columns": "unused columns", "dropped": "dropped"}
        yield from ((f"  {label}", _list_counts(source[name])) for name, label in labels.items() if name in source)
    if not part["targets"]:
        yield "Kept", f"{counted(part['records'], 'prompt')}, {part['tokens']:,} tokens"
        return
    yield "Kept", f"{counted(part['records'], 'record')}, {part['tokens']:,} tokens, {part['targets']:,} targets"
    yield "Sequences", f"{part['rows']:,} of {part['width']:,} tokens, {part['packing_efficiency']:.1%} full"


def _list_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count:,})" for name, count in counts.items()) or "none"


def add_plan_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser)
    parser.add_argument("--gpu", type=str.lower, choices=GPUS, default="h100", help="default: h100")
    parser.add_argument("--devices", type=int, default=1, metavar="N", help="GPUs in all; default: 1")
    parser.add_argument("--hosts", type=int, metavar="N", help="default: one for each 8 GPUs")
    add_json_flag(parser, "peak_bytes, fits, kernels, ...")


def run_plan(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    """Compile the training step for a named GPU, and say whether it fits. It needs no GPU, weights or data."""
    settings, devices = to_settings(read_config(arguments.config, overrides)), arguments.devices
    if not 1 <= devices <= _MAX_DEVICES:
        raise UserError(f"--devices must be from 1 to {_MAX_DEVICES}.")
    hosts = math.ceil(devices / _DEVICES_PER_HOST) if arguments.hosts is None else arguments.hosts
    if hosts < 1 or devices % hosts:
        raise UserError(f"{devices} GPUs cannot be spread evenly over {hosts} hosts. Set --hosts.")
    os.environ["JAX_PLATFORMS"] = "cpu"  # a GPU that is here is left alone
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # training must not get an executable that was never tuned
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA logs errors about a step that does not fit

    from jtrain.commands.plan import make_plan

    plan = make_plan(settings, arguments.gpu, devices, hosts)
    if arguments.json:
        print(to_json(plan))
    else:
        _print_plan(plan, devices, hosts)
    return 0


def _print_plan(plan: dict[str, Any], devices: int, hosts: int) -> None:
    expected, host = plan["expected"], plan["host_bytes"]
    collectives = ", ".join(f"{count} {kind}" for kind, count in plan["collectives"].items())
    exposed = f"; {plan['exposed_collective_share']:.0%} of their bytes have no matmul beside them"
    offloaded = f", {gib(plan['offloaded_bytes'])} on the host for each device" if plan["offloaded_bytes"] else ""
    busiest = max(("loading", "saving", "exporting"), key=host.get)
    sampling, turns = plan.get("sampling"), {}
    if sampling:
        turns["  in the step"] = gib(plan["step_peak_bytes"])
        turns["  while sampling"] = (
            f"{gib(sampling['peak_bytes'])}, for {counted(sampling['batch_size'], 'sequence')} at once"
        )
    room = f"{gib(plan['usable_bytes'])} of the GPU's {gib(plan['card_bytes'])} are left after the runtime's share"
    print_table(
        {
            "Machine": f"{devices} x {plan['card']}" + (f" on {hosts} hosts" if hosts > 1 else ""),
            "Step": f"{plan['precision']}, remat {plan['remat']}, ZeRO stage {plan['zero_stage']}",
            "Kernels": ", ".join(f"{backend} {operation}" for operation, backend in plan["kernels"].items()),
            "Collectives": collectives + exposed if collectives else "none",
            "Peak": f"{gib(plan['peak_bytes'])} on each device (compiled, not measured)",
            "  weights": gib(plan["weights_bytes"]),
            "  optimiser": gib(plan["optimizer_bytes"]),
            "  gradients and activations" + (", or KV cache" if sampling else ""): gib(plan["other_bytes"]),
            **turns,
            "Offload": plan["offload"] + offloaded,
            "Fits": f"{'yes' if plan['fits'] else 'no'}: {room}",
            "Host": f"{gib(plan['host_peak_bytes'])} of its memory, while {busiest} (estimated)",
            "Expected": _describe_speed(expected),
            "Best case": _describe_speed(plan["best_case"]),
            "Matmuls": f"{expected['executed_flops'] / expected['model_flops']:.2f} times the model's FLOPs",
        }
    )
    print("The slowest kernels, as expected:\n share     runs    TFLOP       GB")
    for kernel in expected["slowest_kernels"]:
        share = kernel["seconds"] / expected["step_seconds"]
        work = f"{kernel['flops'] / 1e12:8.1f} {kernel['bytes'] / 1e9:8.1f}"
        print(f"{share:6.1%} {kernel['runs']:8,.0f} {work}  {kernel['name']}")
    print()
    if plan["advice"]:
        print(f"{plan['advice']}\n")
    print("Assumed:", *plan["assumptions"], sep="\n- ")


def _describe_speed(speed: dict[str, Any]) -> str:
    return f"{speed['step_seconds']:.3g} s a step, {speed['tokens_per_second']:,.0f} tokens/s (estimated)"


def add_bench_flags(parser: argparse.ArgumentParser) -> None:
    add_config_flag(parser)
    parser.add_argument("--steps", type=int, default=10, metavar="N", help="steps to time, after one more; default: 10")
    parser.add_argument("--tokens", type=float, metavar="N", help="predict a run of so many tokens, such as 1e9")
    add_json_flag(parser, "tokens_per_second, mfu, ...")


def run_bench(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    """Time real steps of a config, and predict how long its run will take."""
    settings = to_settings(read_config(arguments.config, overrides))
    if arguments.steps < 1:
        raise UserError("--steps must be at least 1.")
    if arguments.tokens is not None and not 1 <= arguments.tokens <= _MAX_TOKENS:
        raise UserError(f"--tokens must be from 1 to {_MAX_TOKENS:g}.")

    from jtrain.commands.bench import benchmark
    from jtrain.parallel.processes import is_primary

    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        result = benchmark(settings, arguments.steps, arguments.tokens and int(arguments.tokens))
    if not arguments.json:
        print_table(_bench_facts(result))
    elif is_primary():
        print(to_json(result))
    return 0


def _bench_facts(result: dict[str, Any]) -> dict[str, str]:
    step, compiled = result["step_seconds"], result["compiled_peak_bytes"]
    parts = ", ".join(f"{name} {_duration(seconds)}" for name, seconds in result["predicted_parts"].items())
    reading, compiling = result["read_seconds"], result["compile_and_load_seconds"]
    total = _duration(result["predicted_seconds"])
    mfu = f", MFU {result['mfu']:.1%}" if result["mfu"] else ""
    compiled_peak = f"; the step compiled to {gib(compiled)}" if compiled else ""
    return {
        "Start-up": f"{reading:.1f} s to read, {compiling:.1f} s to compile and load",
        "Step": f"median {step['median']:.3g} s, from {step['min']:.3g} to {step['max']:.3g}",
        "Speed": f"{result['tokens_per_second']:,.0f} tokens/s{mfu}",
        "Peak memory": f"{gib(result['peak_bytes'])} measured{compiled_peak}",
        "Prediction": f"{total} after start-up, for {counted(result['total_steps'], 'step')} ({parts})",
    }


def _duration(seconds: float) -> str:
    return clock(seconds) if seconds < 1e8 else f"{seconds / 3.156e7:,.0f} years"


def add_doctor_flags(parser: argparse.ArgumentParser) -> None:
    add_json_flag(parser, "versions, devices, kernels, problem")


def run_doctor(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    """Show versions and devices, and check each kernel on this machine."""
    require_only(overrides, (), "doctor")

    from jtrain.commands.doctor import diagnose

    report = diagnose()
    if arguments.json:
        print(to_json(report))
    else:
        print_table({name: version or "not installed" for name, version in report["versions"].items()})
        devices = ", ".join(f"{count} x {kind}" for kind, count in Counter(report["devices"]).items())
        kernels = {
            f"{name} {operation}": outcome
            for operation, outcomes in report["kernels"].items()
            for name, outcome in outcomes.items()
        }
        print_table({"Devices": f"{devices}; computing in {report['precision']}" if devices else "none"} | kernels)
    if report["problem"]:
        messages.error(report["problem"])
    return int(bool(report["problem"]))
