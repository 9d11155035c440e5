"""GPUs that XLA can compile for without having them."""

from typing import Any

import jax
from jax.experimental import topologies

from jtrain.errors import UserError, first_line, how_to_install
from jtrain.kernels.cards import Card
from jtrain.kernels.triton_gpus import name_when_absent


def absent_devices(card: Card, hosts: int, per_host: int) -> list[Any]:
    """Devices that a mesh can be compiled for, but not run on. Needs the extra `plan`."""
    major, minor = card.capability
    fields = {
        "core_count": card.multiprocessors,
        "device_memory_size": card.memory_bytes,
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
        f'platform_name: "CUDA" device_description_str: "{name_when_absent(card.kind)}" '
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
