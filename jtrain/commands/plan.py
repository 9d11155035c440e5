"""The step that a config would run on GPUs that are not here, from its `config.json` alone: its memory and speed."""

import functools
import math
from collections import Counter
from typing import Any

import numpy as np

from jtrain.config.schema import Settings
from jtrain.data.fitting import MOST_SHAPES
from jtrain.data.packing import Work
from jtrain.errors import UserError
from jtrain.jobs.language_step import StepBuilder, fastest_that_fits
from jtrain.jobs.memory_checks import advise, host_memory_needed
from jtrain.jobs.model_files import config_dtype, read_outline, require_positions, require_trainable, settle_lora
from jtrain.jobs.objective import make_objective
from jtrain.jobs.reference import outline_of_other
from jtrain.kernels import gpus
from jtrain.kernels.gpus import GPUS, Gpu
from jtrain.memory.cost import Matmul, Rates, exposed_collective_share, kernel_costs
from jtrain.memory.hlo import collectives
from jtrain.parallel.layout import Layout, device_bytes

_SOME_STEPS = 10_000

# An H100's rates, in TFLOP/s and GB/s. Other GPUs get the same shares of their data sheets' rates.
_H100 = GPUS["h100"]
_BEST_MATMUL, _BEST_MEMORY = 798, 3000
_MATMUL_BY_SHORTEST_SIDE = {896: 660, 3584: 750}
_ATTENTION, _MEMORY = 330, 2650
_LAUNCH_SECONDS = 2e-6

_KERNELS_SHOWN = 10
_SAMPLING_ADVICE = (
    "The step fits, but sampling does not. Unset or lower generation.batch_size, or lower generation.max_new_tokens "
    "and data.seq_len."
)


def make_plan(settings: Settings, gpu: str, devices: int, hosts: int) -> dict[str, Any]:
    if settings.kernels.attention == "cudnn":
        raise UserError("cuDNN compiles only on a real GPU. Plan with --config.kernels.attention=auto.")
    outline = read_outline(settings)
    settings = settle_lora(settings, outline)
    require_trainable(settings, outline)
    require_positions(settings, outline.arch)
    assumptions = [f"Sequences have {settings.data.seq_len:,} tokens; training trims padding that all of them have."]
    if not settings.data.packing and not settings.objective.samples:
        assumptions.append(
            f"This is the padded step. Training may compile it for up to {MOST_SHAPES} smaller shapes that suit the "
            "records' lengths, and uses none that needs more memory."
        )
    own_rows = len(settings.data.add_tokens) + (len(outline.adapter.spec.token_ids) if outline.adapter else 0)
    token_ids = tuple(range(own_rows))  # only their number matters
    if settings.lora.rank:
        assumptions.append("No rows of the template's special tokens train. Training adds them if the base needs it.")
    if not settings.training.max_steps:
        assumptions.append(f"The run has {_SOME_STEPS:,} steps. That of a short one compiles sooner and runs slower.")
    layout, objective = Layout.absent(GPUS[gpu], devices, hosts), make_objective(settings)
    sizes = settings.data.seq_len, settings.training.max_steps or _SOME_STEPS, config_dtype(outline.config)
    built = fastest_that_fits(
        StepBuilder(settings, outline.arch, token_ids, objective, layout, *sizes, other=outline_of_other(settings))
    )
    built.warn_of_whole_matrices()
    step, memory = built.step, built.settings.memory
    if set(step.kernels.values()) != {"xla"}:
        assumptions.append("The kernels pass their start-up check on the GPU.")
        if settings.kernels.attention == "auto" and not settings.training.deterministic:
            assumptions.append(
                f"Attention is {step.kernels['attention']}. Training times the backends, and takes the fastest."
            )
    if settings.kernels.fused == "auto" and step.kernels.keys() & {"cross_entropy", "norm", "swiglu"}:
        assumptions.append("The fused kernels beat XLA's. Training times each, and leaves out one that does not.")
    if step.kernels.get("nf4") == "pallas" and not settings.training.deterministic:
        assumptions.append("Training times NF4's products. One that is faster unfused holds its matrix in 16 bits.")
    if outline.arch.experts:
        assumptions.append("The routing is the one that needs the most padding. Experts run at attention's rate.")
    assumptions.append("There is no autotuning here, so a real run may pick matmuls with other workspaces.")
    assumptions.append("The speeds leave out the time of traffic between devices, and to the host.")
    assumptions.append("Each host runs one process, and saves in groups. With memory to spare, it saves all at once.")
    host, peak, advice = host_memory_needed(built), built.peak_bytes, None if built.fits else advise(built)
    sampling: dict[str, Any] = {}
    if built.rollouts:
        slots, while_sampling = built.sampling
        sampling = {"step_peak_bytes": peak, "sampling": {"peak_bytes": while_sampling, "batch_size": slots * devices}}
        peak = max(peak, while_sampling)
        assumptions[0] = (
            f"Prompts have {built.rollouts.longest_prompt:,} tokens, and every completion reaches its limit. With "
            "shorter ones the sampler may decode more at once, in up to four fifths of the free memory."
        )
        assumptions.append("The speeds are of the training step alone, without sampling.")
        advice = advice or (None if peak <= built.budget else _SAMPLING_ADVICE)
    reference = step.reference.weights if step.reference else {}
    weights, optimizer = device_bytes((step.state.weights, step.frozen, reference)), device_bytes(step.state.optimizer)
    return sampling | {
        "peak_bytes": peak,
        "fits": peak <= built.budget,
        "kernels": step.kernels,
        "collectives": dict(Counter(collective.kind for collective in collectives(built.compiled))),
        "weights_bytes": weights,
        "optimizer_bytes": optimizer,
        "other_bytes": peak - weights - optimizer,
        "usable_bytes": built.budget,
        "card_bytes": GPUS[gpu].memory_bytes,
        "card": layout.hardware.kind,
        "devices": devices,
        "hosts": hosts,
        "zero_stage": settings.sharding.zero_stage,
        "precision": step.forward.precision,
        "remat": memory.remat,
        "offload": memory.offload,
        "offloaded_bytes": built.offloaded_bytes,
        "host_peak_bytes": host.peak,
        "host_bytes": host._asdict(),
        "exposed_collective_share": exposed_collective_share(built.compiled),
        "expected": expected(built, GPUS[gpu]),
        "best_case": best_case(built, GPUS[gpu]),
        "advice": advice,
        "assumptions": assumptions,
    }


def expected(built: StepBuilder, gpu: Gpu) -> dict[str, Any]:
    share = functools.partial(_expected_share, built, gpu)
    rates = Rates(lambda matmul: share(matmul) * _peak(gpu, matmul), _bandwidth(gpu, _MEMORY), _LAUNCH_SECONDS)
    return _estimate(built, rates)


def best_case(built: StepBuilder, gpu: Gpu) -> dict[str, Any]:
    share = _BEST_MATMUL / _H100.matrix_teraflops
    return _estimate(built, Rates(lambda matmul: share * _peak(gpu, matmul), _bandwidth(gpu, _BEST_MEMORY), 0))


def _expected_share(built: StepBuilder, gpu: Gpu, matmul: Matmul) -> float:
    operation = matmul.pallas_call.partition("_")[0]
    sides, rates = zip(*_MATMUL_BY_SHORTEST_SIDE.items(), strict=True)
    on_h100 = (
        _ATTENTION if operation in ("attention", "experts") else float(np.interp(matmul.shortest_side, sides, rates))
    )
    share = on_h100 / _H100.matrix_teraflops
    if not operation:
        return share
    kernel = f"{built.step.kernels[operation]} {matmul.pallas_call}"
    return min(share, gpus.ceiling(kernel, gpu.capability, built.arch.head_dim))


def _peak(gpu: Gpu, matmul: Matmul) -> float:
    return 1e12 * {8: 2 * gpu.matrix_teraflops, 16: gpu.matrix_teraflops, 32: gpu.fp32_teraflops}[matmul.bits]


def _bandwidth(gpu: Gpu, on_h100: float) -> float:
    return 1e9 * gpu.gigabytes_per_second * on_h100 / _H100.gigabytes_per_second


def _estimate(built: StepBuilder, rates: Rates) -> dict[str, Any]:
    """For a step whose sequences are each one document, all targets."""
    settings, seq_len = built.settings, built.batch_shape[2]
    kernels = kernel_costs(built.compiled, rates)
    seconds = sum(kernel.seconds for kernel in kernels)
    tokens = math.prod(built.batch_shape)
    work = Work.of([(seq_len, ())] * (tokens // seq_len))
    return {
        "step_seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "executed_flops": sum(kernel.flops for kernel in kernels) * len(built.layout.devices),
        "model_flops": built.arch.training_flops(tokens, tokens, work.attended_pairs, not settings.lora.rank),
        "slowest_kernels": [kernel._asdict() for kernel in kernels[:_KERNELS_SHOWN]],
    }
