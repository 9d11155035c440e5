"""How fast a compiled step should run on a card: at the rates that real kernels reach, and at best."""

import functools
from typing import Any

import numpy as np

from jtrain.assemble.fitting import Fitted
from jtrain.executable.cost import Matmul, Rates, kernel_costs
from jtrain.kernels import instruction_mix
from jtrain.kernels.cards import CARDS, Card

# An H100's rates, in TFLOP/s and GB/s. Other cards get the same shares of their data sheets' rates.
_H100 = CARDS["h100"]
_BEST_MATMUL, _BEST_MEMORY = 798, 3000
_MATMUL_BY_SHORTEST_SIDE = {896: 660, 3584: 750}
_ATTENTION, _MEMORY = 330, 2650
_LAUNCH_SECONDS = 2e-6

_KERNELS_SHOWN = 10


def expected(fitted: Fitted, card: Card) -> dict[str, Any]:
    share = functools.partial(_expected_share, fitted, card)
    rates = Rates(lambda matmul: share(matmul) * _peak(card, matmul), _bandwidth(card, _MEMORY), _LAUNCH_SECONDS)
    return _estimate(fitted, rates)


def best_case(fitted: Fitted, card: Card) -> dict[str, Any]:
    share = _BEST_MATMUL / _H100.matrix_teraflops
    return _estimate(fitted, Rates(lambda matmul: share * _peak(card, matmul), _bandwidth(card, _BEST_MEMORY), 0))


def _expected_share(fitted: Fitted, card: Card, matmul: Matmul) -> float:
    operation = matmul.pallas_call.partition("_")[0]
    sides, rates = zip(*_MATMUL_BY_SHORTEST_SIDE.items(), strict=True)
    on_h100 = _ATTENTION if operation == "attention" else float(np.interp(matmul.shortest_side, sides, rates))
    share = on_h100 / _H100.matrix_teraflops
    if not operation:
        return share
    kernel = f"{fitted.program.kernels[operation]} {matmul.pallas_call}"
    return min(share, instruction_mix.ceiling(kernel, card.capability, fitted.workload.arch.head_dim))


def _peak(card: Card, matmul: Matmul) -> float:
    return 1e12 * {8: 2 * card.matrix_teraflops, 16: card.matrix_teraflops, 32: card.fp32_teraflops}[matmul.bits]


def _bandwidth(card: Card, on_h100: float) -> float:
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
