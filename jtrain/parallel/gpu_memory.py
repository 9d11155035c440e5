"""How much of its GPUs' memory, and of the host's, XLA may take."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import jax
import psutil
import pynvml

from jtrain.errors import UserError
from jtrain.trackers.gpus import find_gpus

MEMORY_FRACTION = 0.94
"""Of an idle GPU, for XLA's pool. The rest is for the CUDA context, its libraries, CUDA graphs and NCCL."""

_LEAST_RESERVE_BYTES = 768 << 20
_LEAST_FRACTION = 0.01
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")


@contextlib.contextmanager
def starting_xla(preallocate: bool) -> Iterator[None]:
    """Sets the variables that the user has not, only while JAX starts: a child process may need others."""
    # Pinned memory, which offloading uses, would end at 64 GiB.
    ours = {"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": str(math.ceil(psutil.virtual_memory().total / 2**30))}
    if not any(os.environ.get(name) for name in _FRACTION_VARIABLES):  # JAX refuses both at once
        ours[_FRACTION_VARIABLES[1]] = f"{min(map(_free_fraction, visible_gpus()), default=MEMORY_FRACTION):.3g}"
    if not preallocate:
        ours["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    ours = {name: value for name, value in ours.items() if not os.environ.get(name)}
    os.environ.update(ours)
    try:
        yield
    finally:
        for name in ours:
            del os.environ[name]


def idle_fraction() -> float:
    """The share of an idle GPU that XLA would be given."""
    name = next((name for name in _FRACTION_VARIABLES if os.environ.get(name)), None)
    try:
        return float(os.environ[name]) if name else MEMORY_FRACTION
    except ValueError:
        raise UserError(f"{name} must be a number such as 0.9.") from None


def smaller_share() -> str:
    """The assignment that leaves more of the GPU outside XLA's pool. JAX refuses both variables at once."""
    name = next((name for name in _FRACTION_VARIABLES if os.environ.get(name)), _FRACTION_VARIABLES[1])
    return f"{name}={0.9 * idle_fraction():.2f}"


def visible_gpus() -> list[Any]:
    """NVML's handles of those that JAX will take. A MIG instance is not among them."""
    gpus = find_gpus()
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        gpus = _chosen(gpus, visible)
    own = jax.config.values["jax_cuda_visible_devices"]
    return gpus if own == "all" else _chosen(gpus, own)


def _chosen(gpus: list[Any], names: str) -> list[Any]:
    """By their numbers, or by the beginnings of their UUIDs."""
    return [
        gpu
        for name in filter(None, map(str.strip, names.split(",")))
        for number, gpu in enumerate(gpus)
        if name == str(number) or (name.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(gpu).startswith(name))
    ]


def _free_fraction(gpu: Any) -> float:
    """XLA takes its fraction of the total, however much a desktop or another job is using."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:  # as under MIG, or where the GPU shares the host's memory
        return MEMORY_FRACTION
    total = memory.total - memory.reserved
    reserve = max((1 - MEMORY_FRACTION) * total, _LEAST_RESERVE_BYTES)
    return max((memory.free - reserve) / total, _LEAST_FRACTION)
