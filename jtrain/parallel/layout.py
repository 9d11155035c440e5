"""The devices that a job runs on, here or elsewhere: their mesh, and how each array is sharded over it."""

import contextlib
import dataclasses
import enum
import functools
import math
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jtrain.config.schema import ShardingSettings
from jtrain.errors import UserError
from jtrain.kernels.gpus import Gpu, Hardware
from jtrain.parallel import processes
from jtrain.parallel.devices import absent_devices, idle_fraction
from jtrain.parameters import Kind, Parameters

REPLICA, SHARD = AXES = ("replica", "shard")
_HOST = "pinned_host"
_HOST_SHARE = 0.75  # of a CPU's memory; a checkpoint's copy and the system need the rest


class Role(enum.IntEnum):
    """What an array is for. The value is the ZeRO stage from which it is sharded."""

    OPTIMIZER = 1
    ACCUMULATOR = 2
    WEIGHT = 3


@dataclass(frozen=True, eq=False)
class Layout:
    """Each device has a share of the batch, and from its ZeRO stage on, of each role. One device is a mesh of one."""

    devices: Sequence[Any]
    hosts: int
    device_bytes: int
    """What XLA may allocate on each."""
    present: bool
    """False when nothing may be run, only compiled."""
    stage: int = 0
    replicas: int = 1
    """The devices form so many consecutive groups, each of which holds a whole copy of the model."""
    parameters: Parameters = dataclasses.field(default_factory=dict)

    @classmethod
    def local(cls) -> "Layout":
        """All devices of all processes."""
        hostnames = processes.gather(socket.gethostname())
        devices = sorted(jax.devices(), key=lambda d: (hostnames.index(hostnames[d.process_index]), d.process_index))
        sizes = {sum(hostnames[device.process_index] == name for device in devices) for name in hostnames}
        if len(sizes) > 1 or len(devices) != jax.local_device_count() * jax.process_count():
            raise UserError("The hosts or processes have different numbers of devices. Give each the same number.")
        return cls.of(devices, len(set(hostnames)))

    @classmethod
    def of(cls, devices: Sequence[Any], hosts: int = 1) -> "Layout":
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        own = limit or int(_HOST_SHARE * host_memory()) * hosts // len(devices)
        return cls(list(devices), hosts, min(processes.gather(own)), present=True)

    @classmethod
    def absent(cls, gpu: Gpu, count: int = 1, hosts: int = 1) -> "Layout":
        """GPUs that are not here, to compile for."""
        limit = int(idle_fraction() * gpu.memory_bytes)
        return cls(list(absent_devices(gpu, hosts, count // hosts)), hosts, limit, present=False)

    def sharded(self, settings: ShardingSettings, parameters: Parameters) -> "Layout":
        """The same devices, holding a model with these parameters."""
        replicas = self.hosts if settings.within_host else 1
        return dataclasses.replace(self, stage=settings.zero_stage, replicas=replicas, parameters=parameters)

    @functools.cached_property
    def mesh(self) -> Mesh:
        return Mesh(np.array(self.devices).reshape(self.replicas, -1), AXES)

    @property
    def hardware(self) -> Hardware:
        return Hardware.of(self.devices[0])

    @property
    def platform(self) -> str:
        """To lower a program for, whether or not the devices are here."""
        return "cuda" if self.hardware.is_gpu else self.devices[0].platform

    @property
    def shards(self) -> int:
        """Into how many parts ZeRO splits an array."""
        return self.mesh.shape[SHARD]

    @property
    def data_size(self) -> int:
        """Into how many parts a micro-batch is split."""
        return self.replicas * self.shards

    @property
    def replicated(self) -> NamedSharding:
        return NamedSharding(self.mesh, P())

    @property
    def batch_sharding(self) -> NamedSharding:
        """For arrays of `[micro-batch, sequence, ...]`."""
        return NamedSharding(self.mesh, P(None, AXES))

    def share_of(self, sequences: int) -> int:
        """How many each device takes. Empty sequences make up the rest."""
        return math.ceil(sequences / self.data_size)

    def split_axis(self, name: str, shape: tuple[int, ...], role: Role | None) -> int | None:
        """Counted from the end, so that it holds for one layer too. Vectors are not worth a collective of their own."""
        parameter = self.parameters.get(name)
        is_stacked = parameter is not None and parameter.is_stacked
        if parameter is not None and parameter.kind == Kind.CONVOLUTION:  # a few vectors
            return None
        if role is None or self.stage < role or self.shards == 1 or len(shape) < (3 if is_stacked else 2):
            return None
        return next((axis for axis in (-2, -1) if shape[axis] % self.shards == 0), None)

    def specs(self, tree: Any, role: Role | None) -> Any:
        """For weights, or for any tree that holds dicts of arrays by the weights' names."""

        def spec(path: tuple, array: Any) -> P:
            name = next((key.key for key in reversed(path) if isinstance(key, jax.tree_util.DictKey)), "")
            axis = self.split_axis(str(name), array.shape, role)
            return P() if axis is None else P(*[None] * (len(array.shape) + axis), SHARD)

        return jax.tree.map_with_path(spec, tree)

    def shardings(self, tree: Any, role: Role | None) -> Any:
        return jax.tree.map(lambda spec: NamedSharding(self.mesh, spec), self.specs(tree, role))

    def placed(self, shapes: Any, role: Role | None = Role.WEIGHT) -> Any:
        """The shapes with their shardings. With no `role`, they are whole at every stage."""
        shardings = self.shardings(shapes, role)
        return jax.tree.map(lambda x, where: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=where), shapes, shardings)

    def per_device(self, function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
        """Runs `function` as single-device code on each device's share."""
        return jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)

    def own_devices(self) -> range:
        """This process's places in `devices`."""
        places = [place for place, device in enumerate(self.devices) if device.process_index == jax.process_index()]
        return range(places[0], places[-1] + 1)

    def put_batch(self, batch: Any) -> Any:
        """The whole batch on the mesh, from this process's sequences."""
        return jax.make_array_from_process_local_data(self.batch_sharding, batch)


def in_host_memory(placed: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    sharding = placed.sharding.with_memory_kind(_HOST)
    if sharding.memory_kind != _HOST:  # a GPU that is not there has no memories, but its abstract mesh takes any
        sharding = NamedSharding(sharding.mesh.abstract_mesh, sharding.spec, memory_kind=_HOST)
    return jax.ShapeDtypeStruct(placed.shape, placed.dtype, sharding=sharding)


def is_offloaded(placed: Any) -> bool:
    return placed.sharding.memory_kind == _HOST


def device_bytes(placed: Any) -> int:
    """What one device holds of arrays or shapes that have shardings."""
    leaves = (x for x in jax.tree.leaves(placed) if not is_offloaded(x))
    return sum(int(np.prod(x.sharding.shard_shape(x.shape))) * x.dtype.itemsize for x in leaves)


def put(tensor: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """Sends each device its shard and nothing more."""
    on_host = np.asarray(tensor)
    return jax.make_array_from_callback(on_host.shape, sharding, lambda index: on_host[index])


def short_lived(array: jax.Array) -> jax.Array:
    """Another array on the same buffers. One that is copied to the host keeps that copy for as long as it lives."""
    shards = [shard.data for shard in array.addressable_shards]
    return jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards)


def host_memory() -> int:
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # a container may be allowed less
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
