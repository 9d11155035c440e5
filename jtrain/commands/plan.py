"""The step that a config would run on cards that are not here, from the model's `config.json` alone.

How fast a compiled step should run on a card: at the rates that real kernels reach, and at best.
"""

import functools
from collections import Counter
from typing import Any

import numpy as np

from jtrain.config.schema import Settings
from jtrain.errors import UserError
from jtrain.jobs.language_step import Fitted, Workload, compile_step, require_positions
from jtrain.jobs.memory_checks import advise, plan_host_memory
from jtrain.jobs.model import export_dtype, read_outline, require_trainable, settle_lora
from jtrain.kernels import gpus
from jtrain.kernels.gpus import GPUS, Gpu
from jtrain.memory.cost import Matmul, Rates, exposed_collective_share, kernel_costs
from jtrain.memory.hlo import collectives
from jtrain.parallel.layout import Machine, device_bytes

_SOME_STEPS = 10_000


def make_plan(settings: Settings, card: str, devices: int, hosts: int) -> dict[str, Any]:
    if settings.kernels.attention == "cudnn":
        raise UserError("cuDNN compiles only on a real card. Plan with --config.kernels.attention=auto.")
    outline = read_outline(settings)
    settings = settle_lora(settings, outline)
    require_trainable(settings, outline)
    require_positions(settings, outline.arch)
    machine = Machine.absent(GPUS[card], devices, hosts).sharded(settings.sharding)
    assumptions = [f"Rows are {settings.data.seq_len:,} tokens wide; training trims columns that no row uses."]
    own_rows = len(settings.data.add_tokens) + (len(outline.adapter.spec.token_ids) if outline.adapter else 0)
    token_ids = tuple(range(own_rows))  # only their number matters
    if settings.lora.rank:
        assumptions.append("No rows of the template's special tokens train. Training adds them if the base needs it.")
    if not (steps := settings.training.max_steps or 0):
        steps = _SOME_STEPS
        assumptions.append(f"The run has {steps:,} steps. That of a short one compiles sooner and runs slower.")
    dtype = export_dtype(outline.config, None)
    fitted = compile_step(Workload(settings, outline.arch, token_ids, machine, settings.data.seq_len, steps, dtype))
    fitted.workload.warn_of_whole_matrices()
    program, memory = fitted.program, fitted.workload.settings.memory
    if set(program.kernels.values()) != {"xla"}:
        assumptions.append("The kernels pass their start-up check on the card.")
        if settings.kernels.attention == "auto" and not settings.training.deterministic:
            assumptions.append(
                f"Attention is {program.kernels['attention']}. Training times the backends, and takes the fastest."
            )
    if program.kernels.get("nf4") == "pallas" and not settings.training.deterministic:
        assumptions.append("Training times NF4's products. One that is faster unfused holds its matrix in 16 bits.")
    assumptions.append("There is no autotuning here, so a real run may pick matmuls with other workspaces.")
    assumptions.append("The speeds leave out the time of traffic between devices, and to the host.")
    assumptions.append("Each host runs one process, and saves in groups. With memory to spare, it saves all at once.")
    host = plan_host_memory(fitted)
    weights, optimizer = device_bytes((program.state.weights, program.frozen)), device_bytes(program.state.optimizer)
    return {
        "peak_bytes": fitted.peak_bytes,
        "fits": fitted.fits,
        "kernels": program.kernels,
        "collectives": dict(Counter(collective.kind for collective in collectives(fitted.compiled))),
        "weights_bytes": weights,
        "optimizer_bytes": optimizer,
        "other_bytes": fitted.peak_bytes - weights - optimizer,
        "usable_bytes": fitted.workload.budget,
        "card_bytes": GPUS[card].memory_bytes,
        "card": machine.target.kind,
        "devices": devices,
        "hosts": hosts,
        "zero_stage": settings.sharding.zero_stage,
        "precision": program.task.precision,
        "remat": memory.remat,
        "offload": memory.offload,
        "offloaded_bytes": fitted.offloaded_bytes,
        "host_peak_bytes": host.peak,
        "host_bytes": host._asdict(),
        "exposed_collective_share": exposed_collective_share(fitted.compiled),
        "expected": expected(fitted, GPUS[card]),
        "best_case": best_case(fitted, GPUS[card]),
        "advice": None if fitted.fits else advise(fitted),
        "assumptions": assumptions,
    }


# An H100's rates, in TFLOP/s and GB/s. Other cards get the same shares of their data sheets' rates.
_H100 = GPUS["h100"]
_BEST_MATMUL, _BEST_MEMORY = 798, 3000
_MATMUL_BY_SHORTEST_SIDE = {896: 660, 3584: 750}
_ATTENTION, _MEMORY = 330, 2650
_LAUNCH_SECONDS = 2e-6

_KERNELS_SHOWN = 10


def expected(fitted: Fitted, card: Gpu) -> dict[str, Any]:
    share = functools.partial(_expected_share, fitted, card)
    rates = Rates(lambda matmul: share(matmul) * _peak(card, matmul), _bandwidth(card, _MEMORY), _LAUNCH_SECONDS)
    return _estimate(fitted, rates)


def best_case(fitted: Fitted, card: Gpu) -> dict[str, Any]:
    share = _BEST_MATMUL / _H100.matrix_teraflops
    return _estimate(fitted, Rates(lambda matmul: share * _peak(card, matmul), _bandwidth(card, _BEST_MEMORY), 0))


def _expected_share(fitted: Fitted, card: Gpu, matmul: Matmul) -> float:
    operation = matmul.pallas_call.partition("_")[0]
    sides, rates = zip(*_MATMUL_BY_SHORTEST_SIDE.items(), strict=True)
    on_h100 = _ATTENTION if operation == "attention" else float(np.interp(matmul.shortest_side, sides, rates))
    share = on_h100 / _H100.matrix_teraflops
    if not operation:
        return share
    kernel = f"{fitted.program.kernels[operation]} {matmul.pallas_call}"
    return min(share, gpus.ceiling(kernel, card.capability, fitted.workload.arch.head_dim))


def _peak(card: Gpu, matmul: Matmul) -> float:
    return 1e12 * {8: 2 * card.matrix_teraflops, 16: card.matrix_teraflops, 32: card.fp32_teraflops}[matmul.bits]


def _bandwidth(card: Gpu, on_h100: float) -> float:
    return 1e9 * card.gigabytes_per_second * on_h100 / _H100.gigabytes_per_second


def _estimate(fitted: Fitted, rates: Rates) -> dict[str, Any]:
    """For a step whose rows are each one document, all targets."""
    workload = fitted.workload
    settings, width = workload.settings, workload.width
    kernels = kernel_costs(fitted.compiled, rates)
    seconds = sum(kernel.seconds for kernel in kernels)
    tokens = settings.data.batch_size * settings.training.gradient_accumulation * width
    return {
        "step_seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "executed_flops": sum(kernel.flops for kernel in kernels) * len(workload.machine.plan.devices),
        "model_flops": workload.arch.training_flops(tokens, tokens, tokens * (width + 1) // 2, not settings.lora.rank),
        "slowest_kernels": [kernel._asdict() for kernel in kernels[:_KERNELS_SHOWN]],
    }
