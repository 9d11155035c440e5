"""Starting JAX on GPUs that NVML and JAX only pretend to have, and under the variables of launchers."""

import os
import types

import jax
import psutil
import pynvml
import pytest
from jax._src import lib as jax_lib

import jtrain
from jtrain.config.schema import DistributedSettings
from jtrain.parallel import devices, launch, processes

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

    monkeypatch.setattr(devices, "find_gpus", lambda: list(GPUS))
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
    resolved = DistributedSettings(world_size=2, rank=0, coordinator_addr="127.0.0.1:1")
    monkeypatch.setattr(launch, "_connect", lambda resolved: None)
    monkeypatch.setattr(jax, "process_count", lambda: 2)

    def start_beside(theirs):
        monkeypatch.setattr(processes, "gather_by_coordinator", lambda own: [own, theirs])
        start({"CUDA_VISIBLE_DEVICES": "0"}, resolved)

    yield start_beside
    jax.config.update("jax_enable_compilation_cache", True)


def test_two_processes_cannot_share_a_gpu(start_beside):
    with pytest.raises(jtrain.UserError, match="the same GPU, GPU-idle"):
        start_beside(list(GPUS))


def test_several_processes_on_gpus_use_no_compilation_cache(start_beside, capsys):
    start_beside(["GPU-small"])
    assert not jax.config.values["jax_enable_compilation_cache"] and "turned off" in capsys.readouterr().err


def variables(text):
    return dict(pair.split("=", 1) for pair in text.split())


def resolve(environment, **keys):
    return launch.resolve_distributed(DistributedSettings(**keys), variables(environment))


BATCH = "SLURM_JOB_ID=42 SLURM_JOB_NODELIST=n[1-3] SLURM_NTASKS=12 SLURM_PROCID=0 SLURM_LOCALID=0"
STEP = f"{BATCH} SLURM_STEP_NODELIST=n[2-3] SLURM_STEP_NUM_NODES=2"
SRUN = f"{STEP} SLURM_STEP_NUM_TASKS=8 SLURM_PROCID=5 SLURM_LOCALID=1"
TASK_PER_NODE = f"{STEP} SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1"
MPI = "OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_RANK=6 OMPI_COMM_WORLD_LOCAL_RANK=2 OMPI_COMM_WORLD_LOCAL_SIZE=4"
MASTER = "MASTER_ADDR=head MASTER_PORT=70"
TORCHRUN = f"{MASTER} TORCHELASTIC_RUN_ID=none"
TWO, FOUR = "CUDA_VISIBLE_DEVICES=0,1", "CUDA_VISIBLE_DEVICES=0,1,2,3"


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        (f"{SRUN} {MASTER} WORLD_SIZE=8", (8, 5, 1, "head:70")),
        (f"{SRUN} WORLD_SIZE=8 RANK=5 {FOUR}", (8, 5, 1, "n2:20042")),
        (f"{SRUN} WORLD_SIZE=8 RANK=5 LOCAL_RANK=3 {FOUR}", (8, 5, 3, "n2:20042")),
        (f"{SRUN} WORLD_SIZE=8 RANK=5 SLURM_GPUS_ON_NODE=16 {FOUR}", (8, 5, None, "n2:20042")),
        (f"{SRUN} RANK=16 JAX_COORDINATOR_ADDRESS=mine:9", (8, 5, 1, "mine:9")),
        (f"{TASK_PER_NODE} {FOUR}", (2, 1, None, "n2:20042")),
        (f"{TASK_PER_NODE} WORLD_SIZE=2 RANK=1 LOCAL_RANK=0 {FOUR}", (2, 1, None, "n2:20042")),
        (
            f"{TASK_PER_NODE} {MASTER} WORLD_SIZE=8 RANK=6 LOCAL_RANK=2 SLURM_GPUS_PER_TASK=4 {FOUR}",
            (8, 6, 2, "head:70"),
        ),
        (f"{TASK_PER_NODE} {TORCHRUN} WORLD_SIZE=8 RANK=2 LOCAL_RANK=2 LOCAL_WORLD_SIZE=4", (8, 2, 2, "head:70")),
        (f"{TASK_PER_NODE} {TORCHRUN} WORLD_SIZE=2 RANK=0 LOCAL_RANK=0 LOCAL_WORLD_SIZE=1", (2, 0, None, "head:70")),
        (f"{SRUN} {MASTER} WORLD_SIZE=4 RANK=3 LOCAL_RANK=3 LOCAL_WORLD_SIZE=4", (4, 3, 3, "head:70")),
        (f"{MPI} {MASTER} WORLD_SIZE=8", (8, 6, 2, "head:70")),
        (f"{MPI} {BATCH}", (8, 6, 2, "n1:20042")),
        (f"{MPI} {TASK_PER_NODE} WORLD_SIZE=8 SLURM_GPUS_PER_TASK=4 {FOUR}", (8, 6, 2, "n1:20042")),
        (f"{BATCH} {MASTER} {FOUR}", None),
        (f"{BATCH} WORLD_SIZE=1", None),
        ("RANK=16", None),
    ],
)
def test_the_rank_comes_from_the_launcher_that_started_the_process(environment, expected):
    assert resolve(environment) == (expected and DistributedSettings(*expected))


@pytest.mark.parametrize(
    ("environment", "gpu"),
    [
        (f"SLURM_GPU_BIND=per_task:2 {TWO}", None),
        (f"SLURM_GPU_BIND=verbose,mask_gpu:0x3,0xc,0x30,0xc0 {TWO}", None),
        (f"SLURM_TRES_BIND=gres/gpu:per_task:2 {TWO}", None),
        (f"SLURM_TRES_PER_TASK=cpu=8,gres/gpu:a100=2 {TWO}", None),
        (f"SLURM_GPUS_PER_TASK=a100:2 WORLD_SIZE=8 RANK=5 LOCAL_RANK=1 {TWO}", None),
        ("SLURM_GPUS_PER_TASK=1 CUDA_VISIBLE_DEVICES=3", None),
        (f"SLURM_GPUS_PER_TASK=1 SLURM_GPU_BIND=none {FOUR}", 1),
        ("SLURM_GPUS_PER_TASK=1 SLURM_GPU_BIND=none", 1),
        (f"SLURM_GPUS_PER_TASK=1 {FOUR}", 1),
        (f"SLURM_GPU_BIND=closest {FOUR}", 1),
        (f"SLURM_TRES_PER_TASK=cpu=8 {FOUR}", 1),
        (FOUR, 1),
    ],
)
def test_a_task_takes_all_gpus_that_are_bound_to_it_and_one_of_those_that_are_shared(environment, gpu):
    assert resolve(f"{SRUN} {environment}").local_rank == gpu


@pytest.mark.parametrize(
    ("environment", "cause"),
    [
        (f"{TASK_PER_NODE} WORLD_SIZE=8", "WORLD_SIZE is 8, but SLURM_STEP_NUM_TASKS is 2"),
        (f"{SRUN} WORLD_SIZE=1", "WORLD_SIZE is 1, but SLURM_STEP_NUM_TASKS is 8"),
        (f"{MPI} {MASTER} WORLD_SIZE=4", "WORLD_SIZE is 4, but OMPI_COMM_WORLD_SIZE is 8"),
        (f"{SRUN} WORLD_SIZE=8 RANK=0 LOCAL_RANK=0", "0 of 8, but SLURM_PROCID .* 5 of 8"),
        (f"{SRUN} WORLD_SIZE=1 RANK=0", "0 of 1, but SLURM_PROCID .* 5 of 8"),
        (f"{TASK_PER_NODE} WORLD_SIZE=8 RANK=1", "1 of 8, but SLURM_PROCID .* 1 of 2"),
        (f"{MPI} {MASTER} WORLD_SIZE=8 RANK=0", "0 of 8, but OMPI_COMM_WORLD_RANK .* 6 of 8"),
        (f"{BATCH} {MASTER} WORLD_SIZE=12", "has no rank. Start the processes with srun"),
        (f"{MASTER} RANK=3", "WORLD_SIZE is not set"),
    ],
)
def test_variables_that_contradict_each_other_are_refused_with_remedies_that_work(environment, cause):
    environment = variables(environment)
    with pytest.raises(jtrain.UserError, match=cause):
        launch.resolve_distributed(DistributedSettings(), environment)
    assert launch.resolve_distributed(DistributedSettings(world_size=1, rank=0), environment) is None
    unset = {name: value for name, value in environment.items() if name not in ("RANK", "WORLD_SIZE")}
    resolved = launch.resolve_distributed(DistributedSettings(), unset) or DistributedSettings(rank=0)
    assert resolved.rank == int(unset.get("OMPI_COMM_WORLD_RANK", unset.get("SLURM_PROCID", 0)))


@pytest.mark.parametrize("size", ["0", "8*2"])
def test_a_world_size_that_counts_nothing_is_refused(size):
    with pytest.raises(jtrain.UserError, match="The variable WORLD_SIZE"):
        resolve(f"{SRUN} WORLD_SIZE={size}")


@pytest.mark.parametrize("local_rank", range(4))
def test_every_task_refuses_a_host_with_too_few_gpus(local_rank):
    with pytest.raises(jtrain.UserError, match="up to 3, but only the GPUs 0,1 are"):
        resolve(f"{SRUN} SLURM_LOCALID={local_rank} {TWO}")


ONE_OF_16 = "WORLD_SIZE=16 RANK=9 LOCAL_RANK=1 MASTER_ADDR=a MASTER_PORT=70"
SLURM = "SLURM_PROCID=3 SLURM_LOCALID=1 SLURM_JOB_ID=12345 SLURM_STEP_NODELIST=gpu[03-05,09],b"
BARE_MPI = "OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_LOCAL_RANK=1"


@pytest.mark.parametrize(
    ("keys", "environment", "expected"),
    [
        ({}, "", None),
        ({}, f"{SLURM} SLURM_NTASKS=8", None),
        ({"world_size": 1}, f"{ONE_OF_16} RANK=0", None),
        ({"world_size": 2, "rank": 1, "coordinator_addr": "c:1"}, "", (2, 1, None, "c:1")),
        ({}, ONE_OF_16, (16, 9, 1, "a:70")),
        ({}, f"{ONE_OF_16} TORCHELASTIC_USE_AGENT_STORE=True CUDA_VISIBLE_DEVICES=5", (16, 9, None, "a:71")),
        ({}, f"{SLURM} SLURM_STEP_NUM_TASKS=10 SLURM_STEP_NUM_NODES=5", (10, 3, 1, "gpu03:22345")),
        ({}, f"{SLURM} SLURM_STEP_NUM_TASKS=5 SLURM_STEP_NUM_NODES=5", (5, 3, None, "gpu03:22345")),
        ({}, f"{SLURM} SLURM_STEP_NUM_TASKS=4 SLURM_GPUS_PER_TASK=2", (4, 3, None, "gpu03:22345")),
        ({"coordinator_addr": "c:1"}, BARE_MPI, (4, 3, 1, "c:1")),
    ],
)
def test_the_config_is_filled_in_from_the_launcher(keys, environment, expected):
    assert resolve(environment, **keys) == (expected and DistributedSettings(*expected))


@pytest.mark.parametrize(
    ("keys", "environment", "cause"),
    [
        ({}, BARE_MPI, "coordinator_addr"),
        ({"rank": 0}, "", "world_size"),
        ({"rank": 16}, ONE_OF_16, "below the world size"),
    ],
)
def test_incomplete_settings_are_refused(keys, environment, cause):
    with pytest.raises(jtrain.UserError, match=cause):
        resolve(environment, **keys)
