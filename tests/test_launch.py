"""Starting JAX on GPUs that NVML and JAX only pretend to have."""

import os
import types

import jax
import psutil
import pynvml
import pytest
from jax._src import lib as jax_lib

import jtrain
from jtrain.config.schema import DistributedSettings
from jtrain.parallel import gpu_memory, launch, processes

GIB = 2**30
FRACTION = "XLA_PYTHON_CLIENT_MEM_FRACTION"
# Total and in use, in GiB.
GPUS = {"GPU-idle": (24, 0), "GPU-desktop": (24, 3), "GPU-small": (6, 0), "GPU-full": (24, 23.5)}


@pytest.fixture
def start(monkeypatch):
    """Returns the variables that JAX started under."""

    def memory(uuid, version):
        total, used = GPUS[uuid]
        return types.SimpleNamespace(total=(total + 0.4) * GIB, reserved=0.4 * GIB, free=(total - used) * GIB)

    monkeypatch.setattr(gpu_memory, "find_gpus", lambda: list(GPUS))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", memory)

    def start(environment, *settings, capability="8.9", **options):
        seen, gpu = {}, types.SimpleNamespace(device_kind="GPU", compute_capability=capability, core_count=100)
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", dict(environment))
            patch.setattr(jax, "devices", lambda: seen.update(os.environ) or [gpu])
            launch.start(*settings, **options)
            assert os.environ == environment
        return seen

    return start


@pytest.mark.parametrize(
    ("visible", "fraction"), [("0", 0.94), ("1", 0.815), ("0,1", 0.815), ("GPU-desk", 0.815), ("2", 0.875), ("3", 0.01)]
)
def test_xla_gets_what_is_free_less_a_reserve(visible, fraction, start):
    assert float(start({"CUDA_VISIBLE_DEVICES": visible})[FRACTION]) == fraction


def test_a_process_looks_only_at_its_own_gpu(start, monkeypatch):
    monkeypatch.setattr(jax.config._value_holders["jax_cuda_visible_devices"], "value", "1")
    assert start({"CUDA_VISIBLE_DEVICES": "3,0"})[FRACTION] == "0.94"


def test_the_users_variables_stand(start):
    own = {
        "XLA_CLIENT_MEM_FRACTION": "0.5",
        "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": "1",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "1",
    }
    assert start(own, preallocate=False) == own


def test_all_of_a_large_host_may_be_pinned(start, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=500 * GIB))
    assert start({})["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"] == "500"


def test_only_training_preallocates(start):
    assert "XLA_PYTHON_CLIENT_PREALLOCATE" not in start({})
    assert start({}, preallocate=False)["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_a_cublas_that_corrupts_results_is_refused_where_it_does(start, monkeypatch):
    def install(version):
        monkeypatch.setattr(jax_lib, "cuda_versions", types.SimpleNamespace(cublas_get_version=lambda: version))

    install(120901)
    start({}, capability="9.0")
    start({}, capability="12.0")
    with pytest.raises(jtrain.UserError, match=r"cuBLAS 12\.9 .*cuda13"):
        start({}, capability="10.0")
    install(130200)
    start({}, capability="10.0")


@pytest.fixture
def start_beside(start, monkeypatch):
    """As one of two processes, the other of which has these GPUs."""
    place = DistributedSettings(world_size=2, rank=0, coordinator_addr="127.0.0.1:1")
    monkeypatch.setattr(launch, "_connect", lambda place: None)
    monkeypatch.setattr(jax, "process_count", lambda: 2)

    def start_beside(theirs):
        monkeypatch.setattr(processes, "gather_by_coordinator", lambda own: [own, theirs])
        start({"CUDA_VISIBLE_DEVICES": "0"}, place)

    yield start_beside
    jax.config.update("jax_enable_compilation_cache", True)


def test_two_processes_cannot_share_a_gpu(start_beside):
    with pytest.raises(jtrain.UserError, match="the same GPU, GPU-idle"):
        start_beside(list(GPUS))


def test_several_processes_on_gpus_use_no_compilation_cache(start_beside, capsys):
    start_beside(["GPU-small"])
    assert not jax.config.values["jax_enable_compilation_cache"] and "turned off" in capsys.readouterr().err
