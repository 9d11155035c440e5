"""The matrix product inside Triton-lowered kernels.

Pallas' Triton lowering knows GPUs by name, and refuses many that it can compile for, such as the RTX 3090.
"""

import importlib
import importlib.util
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jtrain.kernels.gpus import ABSENT, Target


def dot(a: Array, b: Array) -> Array:
    """Summed in fp32. Left alone, Triton would round fp32 inputs to ten bits."""
    precision = lax.Precision.HIGHEST if a.dtype == jnp.float32 else lax.Precision.DEFAULT
    return jnp.dot(a, b, precision=precision, preferred_element_type=jnp.float32)


_TABLES = ("jax._src.gpu_info", "jax._src.pallas.triton.gpu_info")  # in JAX 0.12 and 0.11; 0.10 asks the device


def register(target: Target) -> None:
    """Tells the lowering the target's compute capability."""
    if target.capability and (table := _table()):
        major, minor = target.capability
        info = table.GpuInfo(gpu_version=None, arch_name=f"{major}.{minor}", compute_capability=10 * major + minor)
        table.registry[target.kind] = table.registry[ABSENT + target.kind] = lambda: info


def name_when_absent(kind: str) -> str:
    """JAX 0.12 looks for an unknown name that starts with NVIDIA only among the GPUs that are present."""
    table = _table()
    return kind if table is None or table.gpu_version_from_device_kind(kind) else ABSENT + kind


def _table() -> Any:
    return next((importlib.import_module(name) for name in _TABLES if importlib.util.find_spec(name)), None)
