"""Setting XLA up for GPUs: its share of their memory, overlapping collectives, and compiling for absent ones."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any

import jax
import psutil
import pynvml
from jax.experimental import topologies

from jtrain.errors import UserError, first_line, how_to_install
from jtrain.kernels.gpus import Gpu, name_when_absent
from jtrain.tracking.status import find_gpus

_MEMORY_FRACTION = 0.94
"""Of an idle GPU, for XLA's pool. The rest is for the CUDA context, its libraries, CUDA graphs and NCCL."""
_LEAST_RESERVE_BYTES = 768 << 20
_LEAST_FRACTION = 0.01
_FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_PROFILED_COLLECTIVES = 64  # of each kind


@contextlib.contextmanager
def starting_xla(preallocate: bool) -> Iterator[None]:
    """Sets the memory variables that the user has not, only while JAX starts: a child process may need others."""
    # Pinned memory, which offloading uses, would end at 64 GiB.
    ours = {"XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": str(math.ceil(psutil.virtual_memory().total / 2**30))}
    if not any(os.environ.get(name) for name in _FRACTION_VARIABLES):  # JAX refuses both at once
        ours[_FRACTION_VARIABLES[1]] = f"{min(map(_free_fraction, visible_gpus()), default=_MEMORY_FRACTION):.3g}"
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
        return float(os.environ[name]) if name else _MEMORY_FRACTION
    except ValueError:
        raise UserError(f"{name} must be a number such as 0.9.") from None


def smaller_share() -> str:
    """The assignment that leaves more of the GPU outside XLA's pool. JAX refuses both variables at once."""
    name = next((name for name in _FRACTION_VARIABLES if os.environ.get(name)), _FRACTION_VARIABLES[1])
    return f"{name}={0.9 * idle_fraction():.2f}"


def visible_gpus() -> list[Any]:
    """NVML's handles of the GPUs that JAX will take. A MIG instance is not among them."""
    gpus = find_gpus()
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = _chosen(gpus, os.environ["CUDA_VISIBLE_DEVICES"])
    own = jax.config.values["jax_cuda_visible_devices"]
    return gpus if own == "all" else _chosen(gpus, own)


def overlap_options() -> dict[str, Any]:
    """Compiler options that make a GPU run its collectives beside its matmuls."""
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


def absent_devices(gpu: Gpu, hosts: int, per_host: int) -> list[Any]:
    """Devices that a mesh can be compiled for, but not run on. Needs the extra `plan`."""
    major, minor = gpu.capability
    fields = {
        "core_count": gpu.multiprocessors,
        "device_memory_size": gpu.memory_bytes,
        "memory_bandwidth": gpu.gigabytes_per_second * 10**9,
        "shared_memory_per_block_optin": gpu.shared_bytes_per_block,
        "shared_memory_per_core": gpu.shared_bytes_per_block + 1024,
        # Near enough the same on every GPU for the compiler's purposes.
        "shared_memory_per_block": 48 << 10,
        "l2_cache_size": 50 << 20,
        "clock_rate_ghz": 1.9,
        "fpus_per_core": 128,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        "registers_per_block_limit": 1 << 16,
        "registers_per_core_limit": 1 << 16,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    extension = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    description = " ".join(f"{name}: {value}" for name, value in fields.items())
    target = (
        f"gpu_device_info {{ {description} cuda_compute_capability {{ major: {major} minor: {minor} {extension} }} }} "
        f'platform_name: "CUDA" device_description_str: "{name_when_absent(gpu.kind)}" '
        "dnn_version_info { major: 9 minor: 10 } "
        "runtime_version { major: 12 minor: 9 }"  # without it, XLA takes cuBLAS to have no FP8
    )
    jax.devices()  # loads the CUDA plugin
    try:
        return topologies.get_topology_desc(
            platform="cuda", target_config=target, topology=f"1x{hosts}x{per_host}"
        ).devices
    except (RuntimeError, NotImplementedError) as error:
        raise UserError(
            f"Compiling for a GPU needs XLA's CUDA compiler ({first_line(error)}). It runs on Linux with no "
            f"driver, and comes as the extra plan. {how_to_install('plan')}"
        ) from None


def _chosen(gpus: list[Any], names: str) -> list[Any]:
    """The GPUs that a list names, by their numbers or by the beginnings of their UUIDs."""
    return [
        gpu
        for name in filter(None, map(str.strip, names.split(",")))
        for number, gpu in enumerate(gpus)
        if name == str(number) or (name.startswith("GPU-") and pynvml.nvmlDeviceGetUUID(gpu).startswith(name))
    ]


def _free_fraction(gpu: Any) -> float:
    """The share that is free, less a reserve. XLA takes its fraction of the total, whatever others are using."""
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(gpu, pynvml.nvmlMemory_v2)
    except pynvml.NVMLError:  # as under MIG, or where the GPU shares the host's memory
        return _MEMORY_FRACTION
    total = memory.total - memory.reserved
    reserve = max((1 - _MEMORY_FRACTION) * total, _LEAST_RESERVE_BYTES)
    return max((memory.free - reserve) / total, _LEAST_FRACTION)


def _long_latencies() -> bytes:
    """A profile in which collectives take so long that the scheduler starts each as soon as its input exists.

    Left to its own guess, it takes five kernels of any size to hide a collective of any size. It starts a collective
    no sooner than another of the same latency, so those that come first in the program are given the longest.
    """
    entries = []
    for kind, microseconds in (("reduce-scatter", 10**6), ("all-gather", 10**8)):
        for number in range(_PROFILED_COLLECTIVES):
            name = f"{kind}-start.{number}".removesuffix(".0")
            entries.append(f'costs {{ name: "{name}" cost_us: {microseconds * (_PROFILED_COLLECTIVES - number)} }}')
    return "\n".join(entries).encode()
