"""GPUs that XLA can compile for without having them."""

from typing import Any, NamedTuple

import jax
from jax.experimental import topologies


class Card(NamedTuple):
    kind: str
    capability: tuple[int, int]
    multiprocessors: int
    memory_mib: int
    gigabytes_per_second: int
    shared_bytes_per_block: int


CARDS = {
    "t4": Card("Tesla T4", (7, 5), 40, 15360, 320, 65536),
    "l4": Card("NVIDIA L4", (8, 9), 58, 23034, 300, 101376),
    "a100": Card("NVIDIA A100-SXM4-40GB", (8, 0), 108, 40960, 1555, 166912),
    "h100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 81559, 3352, 232448),
}


def absent_devices(card: Card, count: int = 1) -> list[Any]:
    """Devices that a mesh can be compiled for, but not run on. Needs the extra `plan`."""
    major, minor = card.capability
    fields = {
        "core_count": card.multiprocessors,
        "device_memory_size": card.memory_mib << 20,
        "memory_bandwidth": card.gigabytes_per_second * 10**9,
        "shared_memory_per_block_optin": card.shared_bytes_per_block,
        "shared_memory_per_core": card.shared_bytes_per_block + 1024,
        # Near enough the same on every card for the compiler's purposes.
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
        f'platform_name: "CUDA" device_description_str: "{card.kind}" dnn_version_info {{ major: 9 minor: 10 }}'
    )
    jax.devices()  # loads the CUDA plugin
    return topologies.get_topology_desc(platform="cuda", target_config=target, topology=f"1x1x{count}").devices
