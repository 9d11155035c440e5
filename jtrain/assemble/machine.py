"""The devices that a config will run on, here or elsewhere."""

import contextlib
import dataclasses
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import psutil

from jtrain.config.schema import ShardingSettings
from jtrain.errors import UserError
from jtrain.kernels.cards import Card
from jtrain.kernels.target import Target
from jtrain.parallel import gpu_memory, processes
from jtrain.parallel.cards import absent_devices
from jtrain.parallel.plan import ShardingPlan

_HOST_SHARE = 0.75  # of a CPU's memory; a checkpoint's copy and the system need the rest


@dataclass(frozen=True)
class Machine:
    plan: ShardingPlan
    hosts: int
    device_bytes: int
    """What XLA may allocate on each."""
    present: bool
    """False when nothing may be run, only compiled."""

    @property
    def target(self) -> Target:
        return Target.of(self.plan.devices[0])

    @classmethod
    def local(cls) -> "Machine":
        """All devices of all processes."""
        hostnames = processes.gather(socket.gethostname())
        devices = sorted(jax.devices(), key=lambda d: (hostnames.index(hostnames[d.process_index]), d.process_index))
        sizes = {sum(hostnames[device.process_index] == name for device in devices) for name in hostnames}
        if len(sizes) > 1 or len(devices) != jax.local_device_count() * jax.process_count():
            raise UserError("The hosts or processes have different numbers of devices. Give each the same number.")
        return cls.of(devices, len(set(hostnames)))

    @classmethod
    def of(cls, devices: Sequence[Any], hosts: int = 1) -> "Machine":
        limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        own = limit or int(_HOST_SHARE * host_memory()) * hosts // len(devices)
        return cls(ShardingPlan(devices), hosts, min(processes.gather(own)), present=True)

    @classmethod
    def absent(cls, card: Card, count: int = 1, hosts: int = 1) -> "Machine":
        limit = int(gpu_memory.idle_fraction() * card.memory_bytes)
        return cls(ShardingPlan(absent_devices(card, hosts, count // hosts)), hosts, limit, present=False)

    def share_of(self, rows: int) -> int:
        """On each device. Empty rows make up the rest."""
        return -(-rows // len(self.plan.devices))

    def sharded(self, settings: ShardingSettings) -> "Machine":
        plan = ShardingPlan(self.plan.devices, settings.zero_stage, self.hosts if settings.within_host else 1)
        return dataclasses.replace(self, plan=plan)


def host_memory() -> int:
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # a container may be allowed less
        return min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total
