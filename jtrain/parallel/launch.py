"""Starting JAX: alone, or as one of several processes that the config, torchrun, Open MPI or SLURM describes."""

import collections
import dataclasses
import math
import os
import re
from collections.abc import Mapping
from typing import NamedTuple

import jax
import pynvml
from jax._src import lib as jax_lib
from jax.experimental.compilation_cache import compilation_cache

from jtrain import messages
from jtrain.config.schema import DistributedSettings
from jtrain.errors import UserError, first_line, how_to_install
from jtrain.files import cache_folder
from jtrain.kernels.gpus import Hardware
from jtrain.parallel import devices, processes

_HEARTBEAT_SECONDS = 30
_SHUTDOWN_SECONDS = 60

_Environment = Mapping[str, str]


class _Launcher(NamedTuple):
    """The names of a launcher's environment variables."""

    world_size: str
    rank: str
    local_rank: str


_TORCHRUN = _Launcher("WORLD_SIZE", "RANK", "LOCAL_RANK")
_OPEN_MPI = _Launcher("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
# A batch script has SLURM_NTASKS and SLURM_PROCID too, but is one process. Only srun sets the step's size.
_SRUN = _Launcher("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID")

_TO_RUN_ALONE = "To run each process alone, set training.distributed.world_size=1 and training.distributed.rank=0."


def start(settings: DistributedSettings | None = None, *, preallocate: bool = True) -> None:
    """Starts JAX, alone if there are no `settings`. It does nothing that the caller has already done.

    Without `preallocate`, it takes a GPU's memory as it needs it, and so can run beside a job.
    """
    resolved = settings and resolve_distributed(settings, os.environ)
    connects = resolved is not None and not jax.distributed.is_initialized()
    if resolved and connects:
        _connect(resolved)
    if not jax.distributed.is_initialized():
        _enable_compilation_cache()
    with devices.starting_xla(preallocate):
        hardware = Hardware.of(jax.devices()[0])
    messages.mute(jax.process_index() != 0)
    if hardware.is_gpu and connects:
        _require_own_gpus()
    if hardware.is_gpu and jax.process_count() > 1:
        _disable_compilation_cache()
    _require_sound_cublas(hardware)


def resolve_distributed(settings: DistributedSettings, environment: _Environment) -> DistributedSettings | None:
    """This process's rank, GPU and coordinator, from the config or else the launcher. None for a lone process."""
    launcher = _launcher(environment)
    if settings.rank is None:
        _require_agreement(environment, launcher, checks_size=settings.world_size is None)
    found = _read_launcher(environment, launcher) if launcher else DistributedSettings()
    given = {name: value for name, value in dataclasses.asdict(settings).items() if value is not None}
    resolved = dataclasses.replace(found, **given)
    if resolved.world_size is None and given:
        raise UserError("training.distributed needs world_size, the number of processes.")
    if resolved.world_size is None or (resolved.world_size == 1 and not resolved.rank):
        return None
    if resolved.rank is None:
        raise UserError(
            f"The world size is {resolved.world_size}, but this process has no rank. Start the processes with srun, "
            f"mpirun or torchrun, or give each its training.distributed.rank. {_TO_RUN_ALONE}"
        )
    if resolved.rank >= resolved.world_size:
        raise UserError(
            f"The rank is {resolved.rank}. Set training.distributed.rank, or the launcher's, to a number below the "
            f"world size of {resolved.world_size}."
        )
    if not re.fullmatch(r".+:\d{1,5}", resolved.coordinator_addr or ""):
        raise UserError("Set training.distributed.coordinator_addr to HOST:PORT, a free port on the host of rank 0.")
    if resolved.local_rank is not None:
        # All processes of the host refuse, so that the first ones do not wait for the last.
        on_host = _processes_on_host(environment, launcher) if launcher and settings.local_rank is None else None
        _require_gpus(environment, max(resolved.local_rank + 1, on_host or 0))
    return resolved


def _require_sound_cublas(hardware: Hardware) -> None:
    """Refuses versions of cuBLAS that go wrong beside another kernel, such as a collective. JAX only logs it."""
    if jax_lib.cuda_versions is None or not (10, 0) <= (hardware.capability or (0, 0)) < (12, 0):
        return
    version = jax_lib.cuda_versions.cublas_get_version()
    if 12_08_00 <= version < 13_02_00:
        raise UserError(
            f"On a {hardware.kind}, cuBLAS {version // 10000}.{version // 100 % 100} can corrupt results in silence. "
            "It takes 13.2 or later, and so driver 580. Uninstall jax-cuda12-plugin and jax-cuda12-pjrt. "
            + how_to_install("cuda13")
        )


def _require_own_gpus() -> None:
    """Refuses processes that share a GPU, before the first collective, in which NCCL would fail or wait."""
    own = [pynvml.nvmlDeviceGetUUID(gpu) for gpu in devices.visible_gpus()]
    taken = collections.Counter(uuid for uuids in processes.gather_by_coordinator(own) for uuid in uuids)
    shared = [uuid for uuid, count in taken.items() if count > 1]
    if shared:
        raise UserError(
            f"Several processes have taken the same GPU, {shared[0]}. Give each its own, with "
            "training.distributed.local_rank or CUDA_VISIBLE_DEVICES, or start one process on each host."
        )


def _disable_compilation_cache() -> None:
    """Processes tune their matmuls together, and would wait for one that hit its cache."""
    if jax.config.values["jax_compilation_cache_dir"] and jax.config.values["jax_enable_compilation_cache"]:
        messages.note("JAX's compilation cache is turned off: on GPUs, it can make several processes hang.")
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def _enable_compilation_cache() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.config.values["jax_enable_compilation_cache"]:
        try:
            jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        except UserError as error:
            messages.warn(f"Compiled code will not be kept. {error}")
        compilation_cache.reset_cache()  # if anything was compiled before, JAX has noted that there is no cache


def _connect(resolved: DistributedSettings) -> None:
    address = str(resolved.coordinator_addr)
    is_loopback = address.startswith(("127.", "localhost:", "[::1]:"))
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from the trainer
    # JAX 0.12 pairs the processes' CPU collectives by a hash of the program that includes its Python call stack.
    # One reached by two routes, as when only rank 0 writes what all gather, would wait forever.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        jax.distributed.initialize(
            address,
            resolved.world_size,
            resolved.rank,
            local_device_ids=resolved.local_rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if is_loopback else None,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
        )
    except RuntimeError as error:
        raise UserError(
            f"Cannot join the {resolved.world_size} processes at {address}: {first_line(error)}\n"
            "Check training.distributed, and call jtrain.start(config) before anything else uses JAX."
        ) from None


def _launcher(environment: _Environment) -> _Launcher | None:
    """The launcher that started this process. Scripts for PyTorch export torchrun's variables under the others too."""
    outer = _cluster_launcher(environment)
    if not environment.get("WORLD_SIZE"):
        return outer
    if outer is None or _is_nested(environment):
        return _TORCHRUN
    if not environment.get("RANK") or _number(environment, "WORLD_SIZE") == _number(environment, outer.world_size):
        return outer
    return _TORCHRUN


def _cluster_launcher(environment: _Environment) -> _Launcher | None:
    """Open MPI comes first: it starts its daemons with srun, whose variables then describe those."""
    return next((launcher for launcher in (_OPEN_MPI, _SRUN) if environment.get(launcher.world_size)), None)


def _is_nested(environment: _Environment) -> bool:
    """Whether torchrun, or a launcher for one host, numbered its processes itself, whatever it runs under."""
    is_one_host = environment.get("LOCAL_WORLD_SIZE") == environment["WORLD_SIZE"]
    return bool(environment.get("RANK")) and (is_one_host or "TORCHELASTIC_RUN_ID" in environment)


def _require_agreement(environment: _Environment, launcher: _Launcher | None, checks_size: bool) -> None:
    """Exported variables that contradict the launcher would start several of rank 0, or wait for absent ranks."""
    size = _number(environment, "WORLD_SIZE")
    if size is None:
        # RANK on its own may be anything, such as LoRA's.
        if launcher is None and checks_size and environment.get("MASTER_ADDR") and _number(environment, "RANK"):
            raise UserError(f"RANK is {environment['RANK']}, but WORLD_SIZE is not set. Set it, or unset RANK.")
        return
    outer = _cluster_launcher(environment)
    if outer is None or _is_nested(environment):
        return
    rank, tasks, task = (_number(environment, name) for name in ("RANK", outer.world_size, outer.rank))
    if rank is None and checks_size and size != tasks:
        raise UserError(
            f"WORLD_SIZE is {size}, but {outer.world_size} is {tasks}. It counts processes, not GPUs: "
            f"unset WORLD_SIZE. {_TO_RUN_ALONE}"
        )
    # Tasks that start several processes each give them consecutive ranks.
    if rank is not None and tasks and task is not None and rank * tasks // size != task:
        raise UserError(
            f"RANK and WORLD_SIZE make this process {rank} of {size}, but {outer.rank} and {outer.world_size} make it "
            f"{task} of {tasks}. Unset RANK and WORLD_SIZE: a batch script exports the same values to every task. "
            + _TO_RUN_ALONE
        )


def _read_launcher(environment: _Environment, launcher: _Launcher) -> DistributedSettings:
    return DistributedSettings(
        world_size=_number(environment, launcher.world_size),
        rank=_number(environment, launcher.rank),
        local_rank=_own_gpu(environment, launcher),
        coordinator_addr=_coordinator(environment, launcher),
    )


def _own_gpu(environment: _Environment, launcher: _Launcher) -> int | None:
    """The process's local rank. None takes all visible GPUs: it is alone on its host, or has been given its own."""
    visible, on_host = _count_visible_gpus(environment), _processes_on_host(environment, launcher)
    if visible == 1 or on_host == 1 or (launcher == _SRUN and _is_bound(environment)):
        return None
    if environment.get("WORLD_SIZE") and environment.get("RANK"):  # a script has placed each process
        if environment.get("LOCAL_RANK"):
            return _number(environment, "LOCAL_RANK")
        if visible and visible < max(on_host or 0, _number(environment, "SLURM_GPUS_ON_NODE") or 0):
            return None
    return _number(environment, launcher.local_rank)


def _processes_on_host(environment: _Environment, launcher: _Launcher) -> int | None:
    if launcher == _SRUN:
        tasks, nodes = _number(environment, launcher.world_size), _number(environment, "SLURM_STEP_NUM_NODES")
        return math.ceil(tasks / nodes) if tasks and nodes else None
    return _number(environment, "OMPI_COMM_WORLD_LOCAL_SIZE" if launcher == _OPEN_MPI else "LOCAL_WORLD_SIZE")


def _is_bound(environment: _Environment) -> bool:
    """Whether srun shows a task only its own GPUs. Those of --gpu-bind=closest may be shared."""
    binding = environment.get("SLURM_GPU_BIND") or environment.get("SLURM_TRES_BIND", "")
    if re.search(r"\b(per_task|single|map_gpu|mask_gpu):", binding):
        return True
    # Such as 2 or a100:2, and cpu=8,gres/gpu:a100=2.
    asked = re.search(r"(\d+)$", environment.get("SLURM_GPUS_PER_TASK", "")) or re.search(
        r"gres[/:]gpu[^,]*[:=](\d+)", environment.get("SLURM_TRES_PER_TASK", "")
    )
    if asked is None:
        return False
    visible = _count_visible_gpus(environment)
    return visible <= int(asked[1]) if visible else "none" not in binding


def _count_visible_gpus(environment: _Environment) -> int | None:
    names = environment.get("CUDA_VISIBLE_DEVICES")
    return None if names is None else names.count(",") + 1


def _require_gpus(environment: _Environment, needed: int) -> None:
    visible = _count_visible_gpus(environment)
    if visible and environment["CUDA_VISIBLE_DEVICES"] and needed > visible:
        raise UserError(
            f"The local ranks of this host go up to {needed - 1}, but only the GPUs "
            f"{environment['CUDA_VISIBLE_DEVICES']} are visible. Start fewer processes, or give each GPUs of its own, "
            "as srun's --gpus-per-task does."
        )


def _coordinator(environment: _Environment, launcher: _Launcher) -> str | None:
    port = _number(environment, "MASTER_PORT") if environment.get("MASTER_ADDR") else None
    if port is not None:
        if environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun itself listens there
            port += 1
        return f"{environment['MASTER_ADDR']}:{port}"
    if environment.get("JAX_COORDINATOR_ADDRESS"):
        return environment["JAX_COORDINATOR_ADDRESS"]
    nodes, job = environment.get("SLURM_STEP_NODELIST"), _number(environment, "SLURM_JOB_ID")
    if launcher == _OPEN_MPI:  # the step of its daemons leaves out mpirun's own node, which has rank 0
        nodes = environment.get("SLURM_JOB_NODELIST") or nodes
    if not nodes or job is None:
        return None
    # The first of a list such as gpu[03-05,09],other.
    host = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]
    return f"{host}:{20000 + job % 10000}"


def _number(environment: _Environment, name: str) -> int | None:
    text = environment.get(name)
    if not text:
        return None
    if not text.isdecimal():
        raise UserError(f"The variable {name} must be a whole number, not {text!r}.")
    if name == "WORLD_SIZE" and int(text) == 0:  # the product of two variables, one of which is not set
        raise UserError("The variable WORLD_SIZE is 0. Set it to the number of processes, or unset it.")
    return int(text)
