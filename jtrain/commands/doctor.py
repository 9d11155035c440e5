"""What is installed, what JAX sees, and which kernels work on it."""

import importlib.metadata
import platform
from typing import Any

import jax

from jtrain.config.schema import Settings
from jtrain.errors import UserError, first_line, how_to_install
from jtrain.jobs.forward_pass import compute_dtype
from jtrain.kernels.attention.dispatch import NAMES, AttentionShape, attention_backends
from jtrain.kernels.decode.dispatch import Heads, decode_backends
from jtrain.kernels.dispatch import Backends, obstacle
from jtrain.kernels.experts.dispatch import ExpertsShape, experts_backends
from jtrain.kernels.fused.dispatch import FusedShape, fused_backends
from jtrain.kernels.gpus import Hardware
from jtrain.kernels.nf4.dispatch import nf4_backends
from jtrain.parallel import launch
from jtrain.tracking.status import find_gpus, read_gpu
from jtrain.train.job import versions

PASSED = "passed"
_OPTIONAL = ("jax-cuda12-plugin", "jax-cuda13-plugin", "gguf", "wandb")


def diagnose() -> dict[str, Any]:
    found = versions() | {"python": platform.python_version()} | {name: _version(name) for name in _OPTIONAL}
    try:
        launch.start(preallocate=False)
    except (RuntimeError, AssertionError, UserError) as error:  # JAX asserts if it knows no platform that is asked for
        return {"versions": found, "devices": [], "kernels": {}, "problem": f"JAX cannot start: {first_line(error)}"}
    hardware = Hardware.of(jax.devices()[0])
    dtype = compute_dtype(Settings(), hardware)
    # Qwen2.5-0.5B's heads, and one of its matrices.
    shape = AttentionShape(1, 256, 14, 2, 64, dtype, documents=4)
    attention, nf4 = attention_backends(hardware, shape), nf4_backends(hardware, [(128, 896)], dtype)
    decode = decode_backends(hardware, Heads(shape.heads, shape.kv_heads, shape.head_dim, dtype))
    experts = experts_backends(hardware, ExpertsShape(((128, 256),), (16,), dtype, is_quantised=True))
    kernels = {
        "attention": {name: _outcome(attention, name) for name in NAMES},
        "decode": {name: _outcome(decode, name) for name in decode.names},
        "nf4": {name: _outcome(nf4, name) for name in nf4.names},
        "experts": {name: _outcome(experts, name) for name in experts.names},
    }
    if hardware.has_bf16:
        for operation, size in {"cross_entropy": 151_936, "norm": 0, "swiglu": 4864}.items():
            fused = fused_backends(hardware, FusedShape(operation, 256, 896, size))
            kernels[operation] = {name: _outcome(fused, name) for name in fused.names}
    problem, unused = None, [] if hardware.is_gpu else find_gpus()
    if unused:
        problem = f"JAX does not see the {read_gpu(unused[0])['name']}. Check JAX_PLATFORMS. {how_to_install('cuda12')}"
    elif any(outcomes["xla"] != PASSED for outcomes in kernels.values()):
        problem = "Even XLA's own kernels fail. Check the driver and the JAX install."
    devices = [device.device_kind for device in jax.devices()]
    return {"versions": found, "devices": devices, "precision": dtype.name, "kernels": kernels, "problem": problem}


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _outcome(backends: Backends, name: str) -> str:
    reason = obstacle(name, backends.hardware)
    if reason:
        return reason
    try:
        kernel = backends.verified(name)
        if backends.check and not backends.hardware.is_gpu:  # training takes XLA on a CPU on trust
            backends.check(kernel)
    except Exception as error:  # a compiler or a driver can raise anything
        return f"failed: {first_line(error)}"
    return PASSED
