"""Compiler options that make a GPU run its collectives beside its matmuls."""

from typing import Any

_MOST_OF_A_KIND = 64


def overlap_options() -> dict[str, Any]:
    return {
        "xla_gpu_enable_latency_hiding_scheduler": True,  # without it, collectives are synchronous before Hopper
        # A layer's weights are all wanted at once. Each gradient should leave as soon as it is made.
        "xla_gpu_all_gather_combine_threshold_bytes": 2 << 30,
        "xla_gpu_reduce_scatter_combine_threshold_bytes": 256 << 10,
        # They queue on one stream. With only one in flight, each would wait for its own stretch of matmuls.
        "xla_gpu_experimental_parallel_collective_overlap_limit": 8,
        "fdo_profile": _long_latencies(),
        "xla_gpu_pgle_accuracy_checker": "PGLE_STRICTNESS_LEVEL_OFF",  # it would log each kernel that is not named
    }


def _long_latencies() -> bytes:
    """A profile in which collectives take so long that the scheduler starts each as soon as its input exists.

    Left to its own guess, it takes five kernels of any size to hide a collective of any size. It starts a collective
    no sooner than another of the same latency, so those that come first in the program are given the longest.
    """
    entries = []
    for kind, microseconds in (("reduce-scatter", 10**6), ("all-gather", 10**8)):
        for number in range(_MOST_OF_A_KIND):
            name = f"{kind}-start.{number}".removesuffix(".0")
            entries.append(f'costs {{ name: "{name}" cost_us: {microseconds * (_MOST_OF_A_KIND - number)} }}')
    return "\n".join(entries).encode()
