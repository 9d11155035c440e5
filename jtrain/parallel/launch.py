"""Starting JAX: alone, or as one of several processes."""

import collections
import os

import jax
import pynvml
from jax._src import lib as jax_lib
from jax.experimental.compilation_cache import compilation_cache

from jtrain import messages
from jtrain.config.schema import DistributedSettings
from jtrain.errors import UserError, first_line, how_to_install
from jtrain.files import cache_folder
from jtrain.kernels.target import Target
from jtrain.parallel import gpu_memory, processes
from jtrain.parallel.place import find_place

_HEARTBEAT_SECONDS = 30
_SHUTDOWN_SECONDS = 60


def start(settings: DistributedSettings | None = None, *, preallocate: bool = True) -> None:
    """Alone without `settings`. It does nothing that the caller has already done.

    Without `preallocate`, it takes a GPU's memory as it needs it, and so can run beside a job.
    """
    place = settings and find_place(settings, os.environ)
    connects = place is not None and not jax.distributed.is_initialized()
    if place and connects:
        _connect(place)
    if not jax.distributed.is_initialized():
        _keep_compiled_code()
    with gpu_memory.starting_xla(preallocate):
        target = Target.of(jax.devices()[0])
    messages.mute(jax.process_index() != 0)
    if target.is_gpu and connects:
        _require_own_gpus()
    if target.is_gpu and jax.process_count() > 1:
        _forgo_compiled_code()
    _require_sound_cublas(target)


def _require_sound_cublas(target: Target) -> None:
    """These versions go wrong beside another kernel, such as a collective. JAX only logs it."""
    if jax_lib.cuda_versions is None or not (10, 0) <= (target.capability or (0, 0)) < (12, 0):
        return
    version = jax_lib.cuda_versions.cublas_get_version()
    if 12_08_00 <= version < 13_02_00:
        raise UserError(
            f"On a {target.kind}, cuBLAS {version // 10000}.{version // 100 % 100} can corrupt results in silence. "
            "It takes 13.2 or later, and so driver 580. Uninstall jax-cuda12-plugin and jax-cuda12-pjrt. "
            + how_to_install("cuda13")
        )


def _require_own_gpus() -> None:
    """Before the first collective, in which NCCL would fail or wait."""
    own = [pynvml.nvmlDeviceGetUUID(gpu) for gpu in gpu_memory.visible_gpus()]
    taken = collections.Counter(uuid for uuids in processes.gather_by_coordinator(own) for uuid in uuids)
    if shared := [uuid for uuid, count in taken.items() if count > 1]:
        raise UserError(
            f"Several processes have taken the same GPU, {shared[0]}. Give each its own, with "
            "training.distributed.local_rank or CUDA_VISIBLE_DEVICES, or start one process on each host."
        )


def _forgo_compiled_code() -> None:
    """Processes tune their matmuls together, and would wait for one that hit its cache."""
    if jax.config.values["jax_compilation_cache_dir"] and jax.config.values["jax_enable_compilation_cache"]:
        messages.note("JAX's compilation cache is turned off: on GPUs, it can make several processes hang.")
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()


def _keep_compiled_code() -> None:
    if jax.config.values["jax_compilation_cache_dir"] is None and jax.config.values["jax_enable_compilation_cache"]:
        try:
            jax.config.update("jax_compilation_cache_dir", str(cache_folder("compiled")))
        except UserError as error:
            messages.warn(f"Compiled code will not be kept. {error}")
        compilation_cache.reset_cache()  # if anything was compiled before, JAX has noted that there is no cache


def _connect(place: DistributedSettings) -> None:
    address = str(place.coordinator_addr)
    is_loopback = address.startswith(("127.", "localhost:", "[::1]:"))
    jax.config.update("jax_enable_preemption_service", False)  # it would take SIGTERM from the trainer
    # JAX 0.12 pairs the processes' CPU collectives by a hash of the program that includes its Python call stack.
    # One reached by two routes, as when only rank 0 writes what all gather, would wait forever.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        jax.distributed.initialize(
            address,
            place.world_size,
            place.rank,
            local_device_ids=place.local_rank,
            cluster_detection_method="deactivate",
            coordinator_bind_address=address if is_loopback else None,
            heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
            shutdown_timeout_seconds=_SHUTDOWN_SECONDS,
        )
    except RuntimeError as error:
        raise UserError(
            f"Cannot join the {place.world_size} processes at {address}: {first_line(error)}\n"
            "Check training.distributed, and call jtrain.start(config) before anything else uses JAX."
        ) from None
