"""The first part of `gpu_check.py`: what a bug report must say about the machine."""

import os
import platform
import shutil
import subprocess

import jax
import psutil
import pynvml

import jtrain
from gpu_parts.part import GIB, ROOT, Results, Setup, require
from jtrain.kernels.gpus import Hardware


def machine(setup: Setup) -> Results:
    yield "jtrain", f"{jtrain.__version__}, {_commit()}"
    yield "Python", f"{platform.python_version()} on {platform.platform()}"
    yield "CPU cores", psutil.cpu_count()
    yield "host memory, GiB", psutil.virtual_memory().total / GIB
    yield "free for temporary files, GiB", shutil.disk_usage(setup.scratch).free / GIB
    for name, value in sorted(os.environ.items()):
        if name.startswith(("XLA_", "JAX_")) or name == "CUDA_VISIBLE_DEVICES":
            yield name, value

    jtrain.start(jtrain.default_config())
    device = jax.devices()[0]  # not NVML's, whose numbers ignore CUDA_VISIBLE_DEVICES
    hardware = Hardware.of(device)
    yield "device", hardware.kind
    if setup.small:
        return
    require(
        hardware.is_gpu, "JAX sees no GPU. Run `pip install 'jax[cuda13]'` (cuda12 before driver 580), or use --small."
    )
    yield "compute capability", device.compute_capability
    yield "GPU memory for XLA, GiB", device.memory_stats()["bytes_limit"] / GIB
    yield "CUDA", device.client.platform_version
    try:
        pynvml.nvmlInit()
        yield "driver", pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:  # some containers have CUDA and no NVML
        yield "driver", f"NVML does not say: {error}"


def _commit() -> str:
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        return "not a git checkout"
    described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True)
    return described.stdout.strip() or "commit unknown"
