"""What a run needs of each host's memory, estimated from shapes."""

import math
from typing import NamedTuple

import jax

from jtrain import messages
from jtrain.assemble.fitting import Fitted
from jtrain.assemble.machine import Machine, host_memory
from jtrain.assemble.recipe import Prepared
from jtrain.errors import UserError
from jtrain.hf.tensors import SHARD_BYTES
from jtrain.hf.weights import file_shapes
from jtrain.messages import gib
from jtrain.models.blueprint import size_in_bytes
from jtrain.nn.names import Weights
from jtrain.parallel import processes
from jtrain.parallel.plan import is_offloaded
from jtrain.train import array_files
from jtrain.train.step import TrainState

_RUNTIME_BYTES = 3 << 30
"""Of a process: Python, JAX, CUDA's libraries and what compiling leaves behind."""


class HostMemory(NamedTuple):
    """Bytes on one host."""

    runtime: int
    """With the unused end of the pinned pools, and on a CPU with the step itself."""
    offloaded: int
    loading: int
    saving: int
    """A checkpoint, in groups. Reading one takes as much."""
    exporting: int

    @property
    def arrays(self) -> int:
        """Loading, saving and exporting take turns."""
        return self.offloaded + max(self.loading, self.saving, self.exporting)

    @property
    def peak(self) -> int:
        return self.runtime + self.arrays


def plan_host_memory(fitted: Fitted) -> HostMemory:
    workload, program, machine = fitted.workload, fitted.program, fitted.workload.machine
    blueprint, devices = workload.blueprint, len(machine.plan.devices) // machine.hosts
    process_count = jax.process_count() // machine.hosts if machine.present else 1

    pinned = fitted.offloaded_bytes - program.host_table_bytes
    pool = 1 << (pinned - 1).bit_length() if pinned else 0  # each GPU's grows by doubling
    step = 0 if machine.target.is_gpu else fitted.peak_bytes
    # A tensor at a time: the file's pages, the tensor, and a copy in fp32.
    loading = _largest_tensor(blueprint.base) * (2 * workload.base_dtype.itemsize + 4)
    # A file's tensors are held twice while it is written, and rounding one takes three copies in fp32.
    exported = size_in_bytes(blueprint.trainable) * (4 if blueprint.lora else workload.base_dtype.itemsize) // 4
    exporting = 2 * min(exported, SHARD_BYTES) + 12 * _largest_tensor(blueprint.trainable)
    return HostMemory(
        runtime=process_count * _RUNTIME_BYTES + devices * (pool - pinned + step),
        offloaded=devices * pinned + process_count * program.host_table_bytes,
        loading=0 if workload.settings.model.init == "random" else process_count * loading,
        saving=_saving_bytes(program.state, machine),
        exporting=exporting,
    )


def fits_this_host(fitted: Fitted) -> bool:
    return plan_host_memory(fitted).arrays <= host_memory()


def require_host_memory(fitted: Fitted) -> None:
    """Refuses a run whose arrays alone are too many. The runtime's share is less certain, and gets a warning."""
    need, machine, settings = plan_host_memory(fitted), fitted.workload.machine, fitted.workload.settings
    room = min(processes.gather(host_memory())) if machine.present else host_memory()
    if need.peak <= room:
        return
    problem = f"The run needs about {gib(need.peak)} of the host's memory, and the host has {gib(room)}."
    if need.offloaded:
        problem += f" The step fits by offloading {gib(need.offloaded)}."
        remedy = "Set memory.offload=none, to be told what fits without it."
    elif settings.lora.rank or settings.model.init == "random":
        remedy = "Use a larger host."
    else:
        remedy = "Use a larger host, or train only adapters, with lora.rank."
    if machine.target.is_gpu and need.arrays > room:  # a CPU run is often on a laptop, which can swap
        raise UserError(f"{problem} {remedy}")
    messages.warn(f"{problem} It may be killed at its first checkpoint. {remedy}")


def saves_in_background(prepared: Prepared, machine: Machine) -> bool:
    """Whether every host has room to spare for a copy of its share of the state."""
    state, host_peak_bytes = prepared.shapes, prepared.facts.get("host_peak_bytes", _RUNTIME_BYTES)
    if any(map(is_offloaded, jax.tree.leaves(state))):
        return False
    size = size_in_bytes(state)
    # A CPU's memory already holds the state and the step.
    is_roomy = machine.target.is_gpu and host_peak_bytes + size // machine.hosts <= host_memory() // 2
    return all(processes.gather(is_roomy or size <= array_files.SMALLEST_GROUP_BYTES))


def _saving_bytes(state: TrainState, machine: Machine) -> int:
    """A group is copied from the devices, and once more by the writer."""
    return 2 * min(array_files.group_bytes(state), size_in_bytes(state)) // machine.hosts


def _largest_tensor(weights: Weights) -> int:
    """Elements."""
    return max(map(math.prod, file_shapes(weights).values()))
